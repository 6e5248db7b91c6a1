"""Repeats one call of a graph, as we compiled it and as Inductor did."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.measuring.inputs import Inputs, SavedInputs
from cutlass_backend.measuring.turns import take_turns
from cutlass_backend.report_data import Timing

Compiled = Callable[..., Sequence[Any]]


class _Step:
    """One run of a compiled graph: forward, and backward if an output has a gradient."""

    def __init__(self, compiled: Compiled, inputs: Inputs) -> None:
        self._compiled, self._inputs = compiled, inputs
        self.gradients: list[Tensor] = []  # of the outputs

    def __call__(self) -> None:
        self._inputs.undo_writes(floats=False)
        torch.compiler.cudagraph_mark_step_begin()  # CUDA graphs may now reuse the memory of the last run's outputs
        results = self._compiled(*self._inputs.arguments())
        outputs = [x for x in results if isinstance(x, Tensor) and x.grad_fn is not None]
        if outputs and torch.is_grad_enabled():
            self.gradients = self.gradients or [torch.randn_like(x) for x in outputs]
            torch.autograd.grad(outputs, self._inputs.differentiable, self.gradients, allow_unused=True)


class Call:
    """A call that the script made. It is repeated on copies, so the script's own tensors are never written."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._saved = SavedInputs(arguments)
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._precision = torch.backends.cuda.matmul.fp32_precision

    def time(self, ours: Compiled, inductor: Compiled) -> Timing:
        if torch.backends.cuda.matmul.fp32_precision != self._precision:
            raise UnsupportedError("the script changed the precision of fp32 matmuls after it ran this graph")
        inputs = Inputs(self._saved)
        our_step, their_step = _Step(ours, inputs), _Step(inductor, inputs)
        device = contextlib.nullcontext() if inputs.gpu is None else torch.cuda.device(inputs.gpu)
        with device, torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad):
            their_step()
            inputs.find_writes()
            our_time, their_time, savings = take_turns(
                our_step, their_step, lambda: inputs.undo_writes(floats=True), on_gpu=inputs.gpu is not None
            )
        least, greatest = round(min(savings), 2), round(max(savings), 2)
        return Timing(round(our_time, 2), round(their_time, 2), least, greatest, bool(our_step.gradients))
