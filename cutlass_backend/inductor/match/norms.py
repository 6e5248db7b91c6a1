"""Finds an RMSNorm of few rows that only GEMMs read. Their kernel can apply it as it loads, which saves a launch."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import pointwise, rms_norm
from cutlass_backend.inductor.aten.gemms import op_of, operands
from cutlass_backend.inductor.aten.pending_view import PendingView, views_to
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


def _is_foldable(result: Node, norm: RmsNorm, info: GraphInfo) -> bool:
    x, gemms = value_of(norm.x), set(readers(result))
    if not (is_static(x) and is_contiguous(x)) or math.prod(x.shape[:-1]) > MAX_NORM_ROWS or len(gemms) > MAX_PARTS:
        return False
    inner = (node for node in norm.nodes - {result} if not (pointwise.is_cast(node) and norm.x in node.args))
    is_private = all(norm.nodes.issuperset(node.users) for node in inner)
    in_one_segment = len({info.segment[node] for node in (*norm.nodes, *gemms)}) == 1
    is_safe = in_one_segment and info.outlive_their_sources.isdisjoint({*norm.nodes, base(norm.x)})
    return is_private and is_safe and all(_reads_only_as_a(gemm, result) for gemm in gemms)


def foldable(gemms: Iterable[Node], info: GraphInfo) -> dict[Node, RmsNorm]:
    """By their results."""
    results = dict.fromkeys(base(operands(gemm)[0]) for gemm in gemms if op_of(gemm))
    found = ((result, rms_norm.ending_in(result)) for result in results)
    return {result: norm for result, norm in found if norm and _is_foldable(result, norm, info)}


def with_norm(region: Region, norms: dict[Node, RmsNorm]) -> Region:
    """Raises UnsupportedError unless the region's GEMMs are all the readers of one of these norms."""
    group, a = region.group, operands(region.gemm)[0]
    norm = norms.get(base(a))
    if not norm or set(readers(base(a))) != set(group.gemms):
        raise UnsupportedError("it is not the only reader of a norm")
    if (
        any(part.a.by_role() != Operand(part.a.data).by_role() for part in group.parts)
        or group.product.form.sums_products
    ):
        raise UnsupportedError("its A is not one plain matrix")
    x = PendingView(norm.x, ((torch.ops.aten.reshape.default, (shape_of(value_of(a)),)),))
    parts = tuple(replace(part, a=Operand(x, norm=norm.weights)) for part in group.parts)
    product = replace(group.product, a_norm=norm.norm)
    return region.with_group(replace(group, product=product, parts=parts, prologue=(*group.prologue, *norm.nodes)))
