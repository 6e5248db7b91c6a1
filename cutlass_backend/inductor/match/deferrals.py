"""Shares an RMSNorm between the GEMM that makes its input and the GEMMs that read its result, at any number of rows.

The first also stores `x * weights`, and partial sums of `x * x`. The others multiply the former, and scale their
product by the factor that the sums give.

The squares are those of the x that the *rounded* `x * weights` stands for. So the result is the exact norm of a rounded
x, as eager's is, and the rounding of an outlier cancels out of its own normalised value.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import PendingView, dense_copy, views_to
from cutlass_backend.inductor.aten.rms_norm import RmsNorm
from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, base, is_given
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Deferral, Region
from cutlass_backend.inductor.match import norms
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OUTPUTS, Builder
from cutlass_backend.ir.fusion import COLUMNS, Fusion, Input, Output
from cutlass_backend.ir.operands import Operand
from cutlass_backend.ir.reduction import GROUP_COLUMNS, Combine, Reduction

aten, prims = torch.ops.aten, torch.ops.prims

_NEGLIGIBLE = 2.0**-60  # x cannot be recovered from its product with a smaller weight, and hardly shows in the result


def _weighted(call: Callable[..., Any], x: Any, weights: Any, adds_one: bool) -> Any:
    gain = call(aten.add.Tensor, call(prims.convert_element_type.default, weights, torch.float32), int(adds_one))
    return call(prims.convert_element_type.default, call(aten.mul.Tensor, x, gain), torch.bfloat16)


def _squares(call: Callable[..., Any], x: Any, groups: int) -> Any:
    """Column-major, so that a kernel's threads read neighbouring rows."""
    wide = call(prims.convert_element_type.default, x, torch.float32)
    squares = call(aten.reshape.default, call(aten.mul.Tensor, wide, wide), [-1, groups, GROUP_COLUMNS])
    return dense_copy(call, call(aten.sum.dim_IntList, squares, [2]), is_row_major=False)


def _deferral(norm: RmsNorm) -> Deferral:
    k = shape_of(value_of(norm.x))[-1]
    matrix = (aten.reshape.default, ((-1, k),))
    weighted = PendingView(norm.x, (matrix, (_weighted, (norm.weights, norm.norm.adds_one))))
    return Deferral(weighted, PendingView(norm.x, (matrix, (_squares, (k // GROUP_COLUMNS,)))), norm.mean)


def can_defer(norm: RmsNorm) -> bool:
    """fp16 has too little range for values that are not yet normalised."""
    x, k = value_of(norm.x), shape_of(value_of(norm.x))[-1]
    has_whole_groups = isinstance(k, int) and k % GROUP_COLUMNS == 0
    is_reshaped = all(view.target in PLAIN_RESHAPES for view in views_to(norm.x)[1:])
    return x.dtype is torch.bfloat16 and has_whole_groups and is_reshaped and is_given(base(norm.weights))


def _with_further_outputs(fusion: Fusion, position: int, adds_one: bool) -> Fusion:
    """`position` is that of x among its outputs."""
    builder, count = Builder(), len(fusion.inputs)
    results = builder.include(fusion.epilogue, range(count))
    x, gain = results[position], builder.input(count, DType.BF16)
    gain = builder.apply("add", gain, builder.constant(1)) if adds_one else gain
    weighted = builder.apply("mul", x, gain)
    recovered = builder.apply("mul", builder.cast(weighted, DType.BF16), builder.apply("reciprocal", gain))
    can_recover = builder.apply("gt", builder.apply("abs", gain), builder.constant(_NEGLIGIBLE))
    x = builder.apply("where", can_recover, recovered, x)
    squares = Output(DType.F32, column_major=True, reduction=Reduction(Combine.SUM, over_rows=False))
    return replace(
        fusion,
        inputs=(*fusion.inputs, Input(DType.BF16, COLUMNS)),
        outputs=(*fusion.outputs, Output(DType.BF16), squares),
        epilogue=builder.finish([*results, weighted, builder.apply("mul", x, x)]),
    )


def starting(region: Region, result: Node, norm: RmsNorm, info: GraphInfo) -> Region:
    """Raises UnsupportedError unless the norm's input is one of the region's results, with the same rows."""
    fusion, x = region.fusion, views_to(norm.x)[0]
    is_plain = all(output == Output(output.dtype) for output in fusion.outputs) and not fusion.has_heads
    has_room = len(fusion.inputs) < MAX_INPUTS and len(fusion.outputs) + 2 <= MAX_OUTPUTS
    if x not in region.results or not (is_plain and has_room) or fusion.copies > 1 or fusion.product.groups:
        raise UnsupportedError("the norm's input is not an ordinary result")
    (batch, _, n), now = region.members[x].extents, info.position[region.gemm]
    if batch != 1 or n != shape_of(value_of(norm.x))[-1] or not region.members[x].is_in_order:
        raise UnsupportedError("the norm has other rows than the product")
    sooner = info.memory.with_lifetime(result, range(now, info.memory.lifetime(result).stop))
    sooner += (
        change for gemm in region.group.gemms if gemm is not x for change in info.memory.with_lifetime(gemm, range(0))
    )
    if info.segment[x] != info.segment[result] or any(info.memory.positions_over_limit(sooner)):
        raise UnsupportedError("the norm lies beyond a mutation, or its result would raise peak memory")
    fusion = _with_further_outputs(fusion, region.results.index(x), norm.norm.adds_one)
    return replace(region, inputs=(*region.inputs, norm.weights), fusion=fusion, deferral=_deferral(norm))


def finishing(region: Region, result: Node, norm: RmsNorm) -> Region:
    """Raises UnsupportedError unless the region's GEMMs are all the readers of the norm's result."""
    deferral, deferred = _deferral(norm), replace(norm.norm, adds_one=False, is_deferred=True)
    return norms.with_operand(
        region, result, replace(norm, norm=deferred), Operand(deferral.weighted, norm=deferral.squares)
    )
