"""The GEMM nodes that one kernel multiplies, and the operands that it is given."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from cutlass_backend.inductor.aten.gemms import part_of, product_of
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.ir.fusion import Levels
from cutlass_backend.ir.operands import Part, flatten
from cutlass_backend.ir.product import Product


class Factor(NamedTuple):
    """A vector that a prologue multiplies an operand by, and that the epilogue multiplies the product by instead."""

    vector: Argument
    axes: tuple[Levels, ...]


@dataclass(frozen=True)
class GemmGroup:
    product: Product
    gemms: tuple[Node, ...]  # in the graph's order
    parts: tuple[Part[Argument], ...]
    sums: frozenset[Node] = frozenset()  # the nodes that add summed products together
    # The casts, the gather, the norm or the `cat` that the kernel does itself, and the way from each to its operand.
    prologue: tuple[Node, ...] = ()
    without_prologue: "GemmGroup | None" = None  # the group that leaves its prologue to Inductor
    factors: tuple[Factor, ...] = ()  # none, or one for each accumulator
    adapters: frozenset[Node] = frozenset()  # of a sum: thin GEMMs, with their scalings, whose parts hold that scale

    @staticmethod
    def of(gemm: Node) -> "GemmGroup":
        return GemmGroup(product_of(gemm), (gemm,), (part_of(gemm),))

    @property
    def is_chunked(self) -> bool:
        """Whether a gate's two products are the left and the right half of one GEMM's result."""
        return len(self.gemms) < self.product.accumulators

    @property
    def concatenates(self) -> bool:
        """Whether its prologue is a `cat`, whose pieces are its parts."""
        return bool(self.prologue) and self.product.form.sums_products

    @property
    def nodes(self) -> frozenset[Node]:
        """Those that every region of this group must contain."""
        return self.sums.union(self.gemms)

    @property
    def tensors(self) -> list[Argument]:
        """Those of all parts, in a call's order."""
        return flatten(self.parts)
