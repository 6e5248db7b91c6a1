"""Finds an operand that is concatenated only for its GEMM. `cat([a, b], -1) @ w` is a sum of two products."""

import itertools
from dataclasses import replace

import torch

from cutlass_backend.inductor.aten import heads
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import PendingView, views_to
from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, readers
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.product import MAX_PARTS, Form

aten = torch.ops.aten


def with_cat(group: GemmGroup, info: GraphInfo) -> GemmGroup | None:
    gemm = group.gemms[0]
    if len(group.parts) > 1 or group.prologue or gemm.target not in (aten.mm.default, aten.addmm.default):
        return None
    a, b = operands(gemm)
    cat, *views = chain = views_to(a)
    pieces = heads.pieces_of(cat)
    if not 2 <= len(pieces) <= MAX_PARTS or list(readers(cat)) != [gemm] or info.segment[cat] != info.segment[gemm]:
        return None
    widths = [shape_of(value_of(piece))[-1] for piece in pieces]
    if not all(isinstance(width, int) and width > 0 for width in widths) or cat in info.claimed:
        return None
    keeps_rows = all(view.target in PLAIN_RESHAPES for view in views)
    if not keeps_rows or shape_of(value_of(a))[-1] != sum(widths):
        return None
    parts = tuple(
        Part.of(
            PendingView(piece, ((aten.reshape.default, ((-1, stop - start),)),)),
            PendingView(b, ((aten.slice.Tensor, (0, start, stop)),)),
        )
        for piece, (start, stop) in zip(
            pieces, itertools.pairwise(itertools.accumulate(widths, initial=0)), strict=True
        )
    )
    product = replace(group.product, form=Form.SUMMED, parts=len(parts))
    return replace(group, product=product, parts=parts, prologue=tuple(chain), without_prologue=group)
