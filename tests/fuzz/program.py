"""A program as data, and as the Python source that is both run and printed."""

import re
import sys
import types
from dataclasses import dataclass

HEADER = """\
import torch
import torch.nn.functional as F

from tests.fuzz import ops
from tests.fuzz.program import Settings
"""


@dataclass(frozen=True)
class Settings:
    """How a program is compiled."""

    choices: tuple[int | None, ...] = (0,)  # a variant for each GEMM in turn; None makes it lose its race
    families: tuple[str, ...] = ("lean", "sm80")
    raced: bool = False  # whether Inductor is a contender, which brings more variants
    max_autotune: bool = False  # more layouts
    emulate_casts: bool = False
    reorder: bool = False  # whether Inductor may reorder ops for speed, which it does to random ops too
    dynamic: str | None = None  # "marked" sizes or "all" are symbolic, and there is a second call at other sizes
    low_memory: bool = False  # for a loss


@dataclass(frozen=True)
class Line:
    """An assignment, or a statement if it has no name. Inputs are named x0, x1, ..., and other values v0, v1, ..."""

    name: str | None
    code: str

    @property
    def reads(self):
        return re.findall(r"\b[xv]\d+\b", self.code)

    def __str__(self):
        return f"{self.name} = {self.code}" if self.name else self.code


@dataclass(frozen=True)
class Program:
    inputs: tuple[Line, ...]
    body: tuple[Line, ...]
    outputs: tuple[str, ...]
    settings: Settings

    def source(self):
        names = ", ".join(line.name for line in self.inputs)
        inputs = _definition("inputs(make)", self.inputs, names)
        function = _definition(f"function({names})", self.body, ", ".join(self.outputs))
        return f"{HEADER}\n\n{inputs}\n\n{function}\n\nsettings = {self.settings}\n"

    def load(self):
        """A module with `inputs`, `function` and `settings`."""
        module = sys.modules["fuzzed"] = types.ModuleType("fuzzed")  # Dynamo imports a function's module by its name
        exec(compile(self.source(), "<fuzzed>", "exec"), vars(module))
        return module

    def reproducer(self, tier):
        """A script that prints the faults, and fails if any is ours."""
        ending = f'if __name__ == "__main__":\n    from tests.fuzz.judge import replay\n\n    replay("{tier}")\n'
        return f"{self.source()}\n{ending}"


def _definition(signature, lines, results):
    return "\n    ".join([f"def {signature}:", *map(str, lines), f"return [{results}]\n"])
