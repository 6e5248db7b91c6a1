"""The GEMM nodes that one kernel multiplies, and the operands that it is given."""

from dataclasses import dataclass

from torch.fx import Node

from cutlass_backend.inductor.aten.gemms import operands, product_of
from cutlass_backend.inductor.graph.pending_view import Argument
from cutlass_backend.ir.product import Form, Product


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
        """Whether a gate's two products are the left and the right half of one GEMM's result."""
        return self.product.form is Form.GATED and len(self.gemms) == 1

    @property
    def nodes(self) -> frozenset[Node]:
        """Those that every region of this group must contain."""
        return self.sums.union(self.gemms)
