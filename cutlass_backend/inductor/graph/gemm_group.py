"""The group of a region: the GEMM nodes that one kernel multiplies, and the operands that it is given."""

from dataclasses import dataclass

from torch.fx import Node

from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import MATMULS, operands, product_of
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.graph.graph_info import GraphInfo, readers
from cutlass_backend.inductor.graph.pending_view import Argument, PendingView
from cutlass_backend.inductor.graph.strides import is_indexing_view
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.product import Form, Product

_NARROW = {dtype.native: dtype for dtype in (DType.I8, DType.E4M3, DType.E5M2)}


@dataclass(frozen=True)
class GemmGroup:
    product: Product
    gemms: tuple[Node, ...]  # in the graph's order
    operands: tuple[Argument, ...]
    sums: frozenset[Node] = frozenset()  # the nodes that add summed products together
    prologue: tuple[Node, ...] = ()  # a cast that the kernel does itself, and the views from it to the operand

    @staticmethod
    def of(gemm: Node) -> "GemmGroup":
        return GemmGroup(product_of(gemm), (gemm,), operands(gemm))

    @property
    def is_chunked(self) -> bool:
        """Whether one node's left and right halves are the two products."""
        return self.product.form is Form.GATED and len(self.gemms) == 1

    @property
    def nodes(self) -> frozenset[Node]:
        return self.sums.union(self.gemms)


def with_cast(gemm: Node, info: GraphInfo) -> GemmGroup | None:
    """The GEMM with an 8-bit operand in place of its 16-bit copy, if that copy is made for it alone."""
    wide, (a, b) = product_of(gemm).a, operands(gemm)
    if gemm.target not in MATMULS or not wide.is_half:
        return None
    for operand in (b, a):
        chain = [operand]
        while is_indexing_view(chain[-1]) and not chain[-1].kwargs:
            chain.append(chain[-1].all_input_nodes[0])
        chain.reverse()
        cast, *views = chain
        if not pointwise.is_cast(cast) or list(readers(cast)) != [gemm] or info.segment[cast] != info.segment[gemm]:
            continue
        source = cast.all_input_nodes[0]
        narrow = _NARROW.get(value_of(source).dtype)
        if narrow and value_of(source).device == value_of(gemm).device and info.is_stored(source):
            direct = PendingView(source, tuple((view.target, view.args[1:]) for view in views))
            if operand is b:
                return GemmGroup(Product(wide, narrow), (gemm,), (a, direct), prologue=tuple(chain))
            return GemmGroup(Product(narrow, wide), (gemm,), (direct, b), prologue=tuple(chain))
    return None
