"""All that the fuzzer knows of the package's internals: how to force a variant, and how to watch our op run."""

import contextlib
import copy
import itertools
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

import cutlass_backend
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.aten import amax_scaling
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.inductor.joint import exponentials, norms, thin
from cutlass_backend.inductor.lower import quantising
from cutlass_backend.ir import interpreter
from cutlass_backend.runtime.dispatch import FusedGemm, check_arguments
from tests.support import cpu

without_codegen = cpu._without_codegen

_real_route = FusedGemm._route
_launches = []


@dataclass(frozen=True)
class _Forced(cpu.CpuPass):
    """Gives each GEMM the variant that the settings choose. On the CPU nothing is tuned."""

    choices: tuple = (0,)
    tunes: bool = False
    offered: list = field(default_factory=list)  # the number of variants of each GEMM

    def plan(self, graph, options):
        return FusionPass.plan(self, graph, options) if self.tunes else super().plan(graph, options)

    def decide(self, plans, options):
        choices = itertools.cycle(self.choices)
        return [
            self._one(plan, next(choices), options) if plan.task else Decision(reason=plan.reason) for plan in plans
        ]

    def _one(self, plan, choice, options):
        count = len(plan.task.variants)
        self.offered.append(count)
        if choice is None:
            return Decision(reason="it was made to lose")
        if not self.tunes:
            return Decision(choice % count)
        for index in [(choice + shift) % count for shift in range(count)]:  # until one has a kernel
            alone = copy.copy(plan)
            alone.task = replace(plan.task, variants=(replace(plan.task.variants[index], backup=False),), rival=None)
            (decision,) = FusionPass.decide(self, [alone], replace(options, max_autotune=False))
            if decision.variant is not None:
                return replace(decision, variant=index)
            if not decision.cacheable or decision.trials:
                raise RuntimeError(f"tuning failed: {decision.reason}")
        return decision


def forced_pass(settings, device):
    contenders = [*settings.families, *["inductor"] * settings.raced]
    options = cutlass_backend.config.current(
        min_gemm_size=0, max_candidates=1, compile_threads=1, contenders=contenders, max_autotune=settings.max_autotune
    )
    return _Forced(options, choices=settings.choices, tunes=device == "cuda")


def joint_pass(fusion_pass, low_memory):
    """Only a vocabulary of several hundred is cut into chunks, and only one step has such a size."""
    return cpu.CpuJointPass(replace(fusion_pass.options, loss_memory="low" if low_memory else "default"))


def _route(gemm, arguments):
    """Counts launches. On the CPU the interpreter is the kernel, and like a kernel it does not round the product."""
    fusion = gemm.program.fusion

    def interpret(arguments, _):
        _launches.append(fusion)
        results = iter(interpreter.run(fusion, arguments, torch.float32))
        for part, flat in fusion.apart(arguments):
            named = part.arguments(flat)
            for output, tensor in zip(part.outputs, named.outputs, strict=True):
                interpreter.store(output, tensor, next(results), named.inputs)

    def counted(data):
        _launches.append(fusion)
        launch(data)

    if not arguments[0].is_cuda:
        check_arguments(fusion, arguments)
        return None, interpret
    launch, runner = _real_route(gemm, arguments)
    return launch and counted, runner


@contextlib.contextmanager
def watching():
    """Yields a list that grows with each launch of a kernel of ours."""
    _launches.clear()
    cutlass_backend.report(clear=True)
    with (
        mock.patch.object(FusedGemm, "_route", _route),
        mock.patch.object(amax_scaling, "_LEAST_BYTES", 0),  # our programs are too small for these rewrites
        mock.patch.multiple(exponentials, _LEAST_BYTES=0, _NARROW_PASSES=0),
        mock.patch.object(norms, "_LEAST_BYTES", 0),
        mock.patch.multiple(thin, _LEAST_BYTES=0, _BEYOND_L2=0),
        mock.patch.multiple(quantising, _MANY_COLUMNS=32, _PIECE_ROWS=16),
    ):
        yield _launches


def taken():
    """The variants of the GEMMs that we took since `watching` began."""
    return [entry.variant for entry in cutlass_backend.report() if entry.reason is None]


def failed_candidates():
    return [trial.failure for entry in cutlass_backend.report() for trial in entry.trials if trial.failure]
