"""Calls a program, and notes all that its caller could see."""

from dataclasses import dataclass

import torch

from tests.fuzz import ops
from tests.fuzz.data import Maker


@dataclass
class Observation:
    tensors: dict[str, torch.Tensor]  # outputs, inputs and gradients, by name
    facts: dict[str, object]  # what must be equal: types, shapes, strides, aliasing and order


def _whole_storage(x):
    return x.new_empty(0).set_(x.untyped_storage())


def _aliases(named):
    """For each tensor, the first one in the same storage, and how many bytes after that one it starts."""
    firsts, found = {}, {}
    for name, x in named.items():
        first, start = firsts.setdefault(x.untyped_storage().data_ptr(), (name, x.data_ptr()))
        found[f"aliasing of {name}"] = (first, x.data_ptr() - start)
    return found


def _gradients(inputs, outputs, make):
    leaves = {name: x for name, x in inputs.items() if x.requires_grad and x.is_leaf}
    ends = [(seed, y) for seed, y in enumerate(outputs.values()) if y.requires_grad]
    if not leaves or not ends:
        return {}
    seeds = [make(seed, y.shape, y.dtype) for seed, y in ends]
    gradients = torch.autograd.grad([y for _, y in ends], list(leaves.values()), seeds, materialize_grads=True)
    return {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def observe(module, function, device, call):
    """`function` is the module's own, or a compiled form of it."""
    make = Maker(device, call, mark=module.settings.dynamic == "marked")
    inputs = {f"input {index}": x for index, x in enumerate(module.inputs(make))}
    torch.default_generator.manual_seed(0)
    if device == "cuda":
        torch.cuda.manual_seed(0)
    with ops.recording() as events:
        outputs = {f"output {index}": y for index, y in enumerate(function(*inputs.values()))}
        gradients = _gradients(inputs, outputs, make)

    facts = _aliases(inputs | outputs)
    for name, x in (outputs | gradients).items():
        facts[f"type of {name}"] = (x.dtype, tuple(x.shape))
    for name, x in outputs.items():
        facts[f"strides of {name}"] = ops.strides_that_matter(x)
    for kind in ("collectives", "effects"):
        facts[f"order of {kind}"] = [tag for each, tag in events if each == kind]
    # A write beside an input's own elements is a fault too.
    memory = {name: _whole_storage(x.detach()) for name, x in inputs.items()}
    return Observation({name: x.detach().cpu().double() for name, x in (outputs | gradients | memory).items()}, facts)
