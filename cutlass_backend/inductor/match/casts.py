"""Finds an operand that is cast from 8 bits only for its GEMM. A kernel can read the 8-bit tensor instead."""

from torch.fx import Node

from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import describe_op, operands, product_of
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.aten.views import readers
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.pending_view import Argument, PendingView, views_to
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.product import Product

_NARROW = {dtype.native: dtype for dtype in (DType.I8, DType.E4M3, DType.E5M2)}


def with_cast(gemm: Node, info: GraphInfo) -> GemmGroup | None:
    wide, (a, b) = product_of(gemm).a, operands(gemm)
    if not describe_op(gemm).takes_any_strides or not wide.is_half:
        return None
    for operand in (b, a):
        cast, *views = chain = views_to(operand)
        if not pointwise.is_cast(cast) or list(readers(cast)) != [gemm] or info.segment[cast] != info.segment[gemm]:
            continue
        source = cast.all_input_nodes[0]
        narrow = _NARROW.get(value_of(source).dtype)
        if narrow and value_of(source).device == value_of(gemm).device and info.is_stored(source):
            direct = PendingView(source, tuple((view.target, view.args[1:]) for view in views))
            product = Product(wide, narrow) if operand is b else Product(narrow, wide)
            part: Part[Argument] = Part.of(a, direct) if operand is b else Part.of(direct, b)
            return GemmGroup(product, (gemm,), (part,), prologue=tuple(chain), without_prologue=GemmGroup.of(gemm))
    return None
