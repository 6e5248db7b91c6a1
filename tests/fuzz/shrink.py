"""Makes a failing program smaller, for as long as it still fails."""

import re
import time
from dataclasses import fields, replace

from tests.fuzz import ops
from tests.fuzz.data import Maker, making
from tests.fuzz.program import Line, Settings


def _pruned(program):
    """Without the assignments and inputs that nothing needs."""
    needed, kept = set(program.outputs), set()
    for line in reversed(program.inputs + program.body):
        if line.name is None or line.name in needed:
            needed.update(line.reads)
            kept.add(line)
    inputs, body = (tuple(line for line in lines if line in kept) for lines in (program.inputs, program.body))
    return replace(program, inputs=inputs, body=body)


def _renamed(program, old, new):
    """With `new` read wherever `old` was."""
    body = tuple(replace(line, code=re.sub(rf"\b{old}\b", new, line.code)) for line in program.body)
    outputs = tuple(dict.fromkeys(new if name == old else name for name in program.outputs))
    return replace(program, body=body, outputs=outputs)


def _as_input(program, name):
    """With a new input in place of a value."""
    module = replace(program, outputs=(name,)).load()
    with ops.recording():
        first, later = (module.function(*module.inputs(Maker(call=call)))[0] for call in (0, 1))
    code = making(int(name[1:]), zip(first.shape, later.shape, strict=True), first.dtype, grad=first.requires_grad)
    new = Line(f"x{name[1:]}", code)
    return _renamed(replace(program, inputs=(*program.inputs, new)), name, new.name)


def _smaller(program):
    """Programs that are simpler by one change. Some of them are not valid."""
    for name in program.outputs:
        yield replace(program, outputs=tuple(other for other in program.outputs if other != name))
    for line in reversed(program.body):
        if line.name is None:
            yield replace(program, body=tuple(other for other in program.body if other is not line))
            continue
        for source in dict.fromkeys(line.reads):
            yield _renamed(program, line.name, source)
        yield _as_input(program, line.name)
    for line in program.inputs:
        for option in re.findall(r", \w+=[^,)]+", line.code):
            plainer = replace(line, code=line.code.replace(option, ""))
            yield replace(program, inputs=tuple(plainer if other is line else other for other in program.inputs))
    for setting in fields(Settings):
        if getattr(program.settings, setting.name) != setting.default:
            yield replace(program, settings=replace(program.settings, **{setting.name: setting.default}))


def shrink(program, fails, seconds):
    """`fails` takes a program, and must be false for one that eager cannot run."""
    deadline, tried = time.monotonic() + seconds, {program}
    while True:
        for candidate in map(_pruned, _smaller(program)):
            if time.monotonic() > deadline:
                return program
            if candidate not in tried:
                tried.add(candidate)
                if fails(candidate):
                    program = candidate
                    break
        else:
            return program
