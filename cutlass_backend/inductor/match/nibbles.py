"""Finds int4 weights that the graph unpacks and scales itself, only for their GEMM:

q = torch.stack((packed & 15, packed >> 4), -1).view(n, -1, group)    # or with the high nibble first
w = (q - zero) * scale                                                # or (q - 8) * scale + zero, or less
linear(x, w.view(n, k))
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import heads, pointwise
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView
from cutlass_backend.inductor.aten.symbolic import is_static, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, is_transpose
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.ir import int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.product import Product, Scales

aten, prims = torch.ops.aten, torch.ops.prims

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64, torch.bfloat16)  # each holds -15 to 15 exactly
_SHIFTS = (aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)


class _PerGroup(NamedTuple):
    """A scale or a zero, and the shape against which it is broadcast. The last dimension is a group."""

    tensor: Node
    shape: tuple[int, ...]


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError("it is not an unpacking of nibbles")


class _Unpacking:
    """Walks from the (N, K) weights back to their bytes. Raises UnsupportedError at anything that it does not know."""

    def __init__(self, weights: Node) -> None:
        self.nodes: set[Node] = set()
        self.zero: _PerGroup | None = None
        self._count, offset, zero_first = value_of(weights).numel(), 0, False

        node = self._enter(weights)
        if node.target is aten.add.Tensor:
            node, self.zero = self._with_groups(node)
        _require(node.target is aten.mul.Tensor)
        node, self.scale = self._with_groups(node)
        if node.target is aten.sub.Tensor and isinstance(node.args[1], Node):
            _require(not self.zero)
            (node, self.zero), zero_first = self._with_groups(node, commutes=False), True
        elif node.target is aten.sub.Tensor:
            _require(node.args[1] in range(16) and value_of(node).dtype in _SIGNED and not node.kwargs)
            offset, node = int(value_of(node.args[1])), self._enter(node.all_input_nodes[0])

        pieces = heads.pieces_of(node)
        _require(len(pieces) == 2 and all(shape_of(value_of(piece))[-1] == 1 for piece in pieces))
        (self.packed, high_first), (other, high_second) = (self._nibble(self._enter(piece)) for piece in pieces)
        _require(self.packed is other and high_first != high_second)
        self.nibbles = int4.Nibbles(high_first, offset, zero_first)

    def _enter(self, node: Node) -> Node:
        """The node behind any reshapes, and behind casts that change no value."""
        while True:
            self.nodes.add(node)
            is_reshape = node.target in PLAIN_RESHAPES
            widens = pointwise.is_cast(node) and value_of(node).dtype in _SIGNED
            if not (is_reshape or (widens and not value_of(node.args[0]).is_floating_point())):
                return node
            node = node.all_input_nodes[0]

    def _with_groups(self, node: Node, commutes: bool = True) -> tuple[Node, _PerGroup]:
        """The two operands of an op in bf16: the weights so far, and a tensor that is alike within each group."""
        value, sources = value_of(node), node.all_input_nodes
        _require(len(sources) == 2 and not node.kwargs and value.dtype is torch.bfloat16)
        _require(
            all(isinstance(x, Tensor) and is_static(x) and x.device == value.device for x in map(value_of, sources))
        )
        weights, other = sources[::-1] if commutes and value_of(sources[0]).numel() != self._count else sources
        _require(value_of(weights).numel() == self._count and shape_of(value_of(other))[-1:] in ((), (1,)))
        _require(value_of(other).dtype in (torch.bfloat16, torch.uint8, torch.int8))
        return self._enter(weights), _PerGroup(other, tuple(value.shape))

    def _nibble(self, node: Node) -> tuple[Node, bool]:
        """The bytes that the node has one nibble of, and whether that is the high one."""
        is_masked = node.target is aten.bitwise_and.Scalar and node.args[1] == 15
        source = node.all_input_nodes[0] if is_masked else node
        is_shifted = source.target in _SHIFTS and source.args[1:] == (4,)
        packed = source.all_input_nodes[0] if is_shifted else source
        _require((is_masked or is_shifted) and value_of(packed).dtype is torch.uint8)
        self.nodes.update([source] * is_shifted)
        return packed, is_shifted


def _side_by_side(call: Callable[..., Any], scale: Any, zero: Any, shapes: Any, n: int, block: int) -> Any:
    """A step that makes the scales and zeros of ir/int4.py."""

    def column(tensor: Any, shape: tuple[int, ...]) -> Any:
        blocks = call(aten.expand.default, tensor, [*shape[:-1], shape[-1] // block])
        matrix = call(prims.convert_element_type.default, call(aten.reshape.default, blocks, [n, -1]), torch.bfloat16)
        return call(aten.unsqueeze.default, call(aten.permute.default, matrix, [1, 0]), 2)

    if zero is None:
        zero = call(aten.full.default, [], -0.0, dtype=torch.bfloat16, device=value_of(scale).device)
    return call(aten.cat.default, [*map(column, (scale, zero), shapes)], 2)


def _unpacked(gemm: Node, info: GraphInfo) -> GemmGroup:
    a, b = operands(gemm)
    _require(is_transpose(b) and is_static(value_of(b)))
    found, (k, n) = _Unpacking(b.all_input_nodes[0]), value_of(b).shape
    prologue = sorted({*found.nodes, b}, key=info.position.__getitem__)
    inside = {*prologue, gemm}
    _require(all(inside.issuperset(x.users) and info.segment[x] == info.segment[gemm] for x in prologue))
    _require(a not in inside and value_of(found.packed).is_contiguous() and info.is_stored(found.packed))

    shapes = (found.scale.shape, (found.zero or found.scale).shape)
    block = math.gcd(max(int4.GROUPS), k, *(shape[-1] for shape in shapes))
    _require(block in int4.GROUPS and k % int4.TILE_TERMS == 0)
    data = PendingView(found.packed, ((aten.reshape.default, ((n, k // int4.TILE_TERMS, *int4.ROW_SHAPE),)),))
    scales = PendingView(found.scale.tensor, ((_side_by_side, (found.zero and found.zero.tensor, shapes, n, block)),))
    product = Product(DType.BF16, DType.U4, b_scales=Scales(DType.BF16, 1, block, found.nibbles))
    part = Part[Argument](Operand(a), Operand(data, scales))
    return GemmGroup(product, (gemm,), (part,), prologue=tuple(prologue), without_prologue=GemmGroup.of(gemm))


def with_unpacking(gemm: Node, info: GraphInfo) -> GemmGroup | None:
    if gemm.target in (aten.mm.default, aten.addmm.default) and value_of(gemm).dtype is torch.bfloat16:
        with contextlib.suppress(UnsupportedError):
            return _unpacked(gemm, info)
    return None
