"""Finds an RMSNorm that only GEMMs read. If it has few rows, their kernel can apply it as it loads."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import pointwise, rms_norm
from cutlass_backend.inductor.aten.gemms import op_of, operands
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, views_to
from cutlass_backend.inductor.aten.rms_norm import RmsNorm
from cutlass_backend.inductor.aten.symbolic import is_static, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, base, readers
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.index_map import is_contiguous
from cutlass_backend.inductor.graph.region import Region
from cutlass_backend.ir.operands import Operand
from cutlass_backend.ir.product import MAX_NORM_ROWS, MAX_PARTS


def _reads_only_as_a(gemm: Node, result: Node) -> bool:
    if not op_of(gemm) or sum(base(x) is result for x in gemm.args if isinstance(x, Node)) != 1:
        return False
    source, *views = views_to(a := operands(gemm)[0])
    keeps_rows = all(view.target in PLAIN_RESHAPES for view in views)
    return source is result and keeps_rows and shape_of(value_of(a))[1:] == shape_of(value_of(result))[-1:]


def _is_private(result: Node, norm: RmsNorm, info: GraphInfo) -> bool:
    gemms = set(readers(result))
    if not is_contiguous(value_of(norm.x)) or len(gemms) > MAX_PARTS:
        return False
    # A cast of x may have other readers, because Inductor can widen x again for them.
    inner = (x for x in norm.nodes - {result, norm.factor} if not (pointwise.is_cast(x) and norm.x in x.args))
    is_private = all(norm.nodes.issuperset(node.users) for node in inner)
    in_one_segment = len({info.segment[node] for node in (*norm.nodes, *gemms)}) == 1
    is_safe = in_one_segment and info.outlive_their_sources.isdisjoint({*norm.nodes, base(norm.x)})
    return is_private and is_safe and all(_reads_only_as_a(gemm, result) for gemm in gemms)


def read_only_by(gemms: Iterable[Node], info: GraphInfo) -> dict[Node, RmsNorm]:
    """By their results. A norm's factors may have other readers, as in training."""
    results = dict.fromkeys(base(operands(gemm)[0]) for gemm in gemms if op_of(gemm))
    found = ((result, rms_norm.ending_in(result)) for result in results)
    return {result: norm for result, norm in found if norm and _is_private(result, norm, info)}


def fits_in_a_block(norm: RmsNorm) -> bool:
    """Whether each of a kernel's blocks could compute all of it, and nothing else needs any of it."""
    x = value_of(norm.x)
    return is_static(x) and math.prod(x.shape[:-1]) <= MAX_NORM_ROWS and norm.nodes.issuperset(norm.factor.users)


def with_operand(region: Region, result: Node, norm: RmsNorm, a: Operand[Argument]) -> Region:
    """Reads `a` in place of the norm's result. Raises UnsupportedError unless its GEMMs are all the readers of that."""
    group = region.group
    if set(readers(result)) != set(group.gemms):
        raise UnsupportedError("it is not the only reader of a norm")
    if any(part.a != Operand(part.a.data) for part in group.parts) or group.product.form.sums_products:
        raise UnsupportedError("its A is not one plain matrix")
    parts = tuple(replace(part, a=a) for part in group.parts)
    product = replace(group.product, a_norm=norm.norm)
    return region.with_group(replace(group, product=product, parts=parts, prologue=(*group.prologue, *norm.nodes)))


def with_norm(region: Region, result: Node, norm: RmsNorm) -> Region:
    """The kernel applies the whole norm as it loads."""
    x = PendingView(norm.x, ((torch.ops.aten.reshape.default, ((-1, shape_of(value_of(result))[-1]),)),))
    return with_operand(region, result, norm, Operand(x, norm=norm.weights))
