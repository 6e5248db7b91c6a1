"""Which winners go into C++. In a package the rest stay with Inductor; under `cpp_wrapper` they run from Python."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from cutlass_backend.autotune.task import INDUCTOR, Decision
from cutlass_backend.compat import sm_carveout
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.native import source
from cutlass_backend.inductor.native.signature import Signature, problems
from cutlass_backend.inductor.native.table import Table, can_embed, tabulate
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.options import Options
from cutlass_backend.runtime import dispatch
from cutlass_backend.runtime.program import Program

_STAYS = "it cannot go into an AOTInductor package: "


def contenders_for_a_package(options: Options) -> Options:
    """Without the contenders whose wins would be of no use, unless we have no others."""
    ours = tuple(filter(can_embed, options.contenders))
    kept = tuple(name for name in options.contenders if name in ours or name == INDUCTOR)
    return replace(options, contenders=kept) if ours else options


def _table(program: Program, values: Sequence[Any]) -> tuple[Signature, Table]:
    fusion = program.fusion
    if not any(choice.winner for choice in program.choices):
        raise UnsupportedError("it has no kernel")
    inputs = zip(fusion.inputs, fusion.arguments(values).inputs, strict=True)
    if any(read.by_value and isinstance(value, Tensor) for read, value in inputs):
        raise UnsupportedError("one of its inputs is a tensor on the CPU")
    signature = Signature.of(fusion, values)
    return signature, tabulate(program, signature, dispatch.describe_device(values[0].device.index))


def for_a_package(plan: GemmPlan, decision: Decision, options: Options) -> Decision:
    """The decision, or one that leaves the GEMM to Inductor and says why."""
    if decision.variant is None:
        return decision
    layout = plan.layouts[decision.variant]
    program, values = Program(layout.fusion, decision.choices, None, options), layout.wanted_values()
    try:
        signature, _ = _table(program, values)
        example, problem = geometry_of(signature.at(dict(signature.example))).sizes, next(iter(problems(signature)))
        device = dispatch.describe_device(values[0].device.index)
        if not options.tune_sizes and not program.choose(problem, example, device):
            raise UnsupportedError(
                f"its kernel may be slower than Inductor at the example's size, {example}; "
                "tune_sizes can name the sizes that matter"
            )
    except UnsupportedError as error:
        return replace(decision, variant=None, choices=(), pointwise=None, reason=_STAYS + str(error))
    return replace(decision, pointwise=None)


def native_call(program: Program, values: Sequence[Any], is_packaged: bool) -> source.Function | None:
    """None if Python is to make the call. It does wherever it could send a size to cuBLAS, except in a package."""
    with contextlib.nullcontext() if is_packaged else contextlib.suppress(UnsupportedError):
        signature, table = _table(program, values)
        if is_packaged or not table.declined:
            return source.function(signature, table, program.options, sm_carveout() or 0)
    return None
