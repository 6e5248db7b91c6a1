"""What the pass needs to know about a GEMM op. gemms.py and quantised.py describe the ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.pending_view import Argument, PendingView
from cutlass_backend.inductor.aten.symbolic import concrete, value_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Levels
from cutlass_backend.ir.product import Scales

# Gives the epilogue's value for a tensor or a symbolic number that the op reads.
Read = Callable[[Node], int]


class BlockScales(NamedTuple):
    tensor: Argument  # it lies as its operand does: (M, K) or (K, N), counted in blocks
    blocks: Scales


@dataclass(frozen=True)
class GemmOp:
    """A new op gets a subclass, and a line in GEMM_OPS."""

    operands: tuple[int, int] = (0, 1)  # the positions of A and B among the op's arguments
    takes_b_transposed: bool = False  # as (N, K)
    takes_any_strides: bool = False  # and so Inductor copies no operand for it

    def multiplies(self, a: DType, b: DType) -> bool:
        """Whether we take the op with operands of these types."""
        raise NotImplementedError

    def type_of_b(self, stored: DType) -> DType:
        return stored

    def block_scales(self, node: Node) -> tuple[BlockScales | None, BlockScales | None]:
        """Those of A and of B. Raises UnsupportedError if it has some that we do not take."""
        return None, None

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        """Adds what the op does with its product to an epilogue, and returns the op's result."""
        return product

    def adds_product(self, node: Node) -> bool:
        """Whether the product reaches the result by addition alone, so that it can be one term of a longer sum."""
        return False

    def addends(self, node: Node) -> list[Node]:
        """The other tensors that reach the result by addition alone."""
        return []

    def offsets(self, node: Node) -> Node | None:
        """Where its groups end, if it has any."""
        return None

    def placed_inputs(self, node: Node) -> dict[Node, tuple[Levels, ...]]:
        """The tensors that it reads without broadcasting them against its result, with their axes."""
        return {}


def transposed(matrix: Node) -> PendingView:
    return PendingView(matrix, ((torch.ops.aten.permute.default, ((1, 0),)),))


def traced_shape(argument: Argument) -> tuple[int, ...]:
    """The shape in the first call. A scale's length may have its own symbol, but the op requires it to fit anyway."""
    return tuple(concrete(size) for size in value_of(argument).shape)
