"""The direct API: one tuned kernel from one Python function, without torch.compile."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.autotune.task import INDUCTOR
from cutlass_backend.codegen.render import render
from cutlass_backend.errors import LaunchError, OptionError, UnsupportedError
from cutlass_backend.inductor.single import fuse_whole
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Program


def _signature(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return {"dtype": argument.dtype, "shape": (*argument.shape,), "strides": argument.stride(), "on": argument.device}


class TunedKernel:
    """Call it like the function that it was made from, with tensors like the examples. It computes no gradients."""

    def __init__(self, run: Callable[..., Any], program: Program, examples: Sequence[Any]) -> None:
        choice = program.choices[0]
        assert choice.winner
        self.program = program
        self.name: str = choice.winner
        self.source: str | None = render(choice.binary.spec) if choice.binary else None  # cuBLASLt has none
        self._run = run
        self._signatures = [_signature(example) for example in examples]

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self._signatures):
            raise LaunchError(f"expected {len(self._signatures)} arguments, got {len(arguments)}")
        for index, (argument, expected) in enumerate(zip(arguments, self._signatures, strict=True)):
            if _signature(argument) != expected:
                raise LaunchError(f"argument {index} is {_signature(argument)}; it was tuned for {expected}")
        with torch.no_grad():
            return self._run(*arguments)

    def __repr__(self) -> str:
        return f"TunedKernel({self.name})"


def tune(function: Callable[..., Any], examples: Sequence[Any], options: Options) -> TunedKernel:
    families = tuple(name for name in options.contenders if name != INDUCTOR)
    if not families:
        raise OptionError("tune() needs a kernel family or cublaslt among the contenders")
    if not all(isinstance(example, Tensor | int | float) for example in examples):
        raise UnsupportedError("the examples must be tensors or numbers")
    module, program = fuse_whole(function, examples, replace(options, contenders=families, min_gemm_size=0))
    return TunedKernel(module.forward, program, examples)
