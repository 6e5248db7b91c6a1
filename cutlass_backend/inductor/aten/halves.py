"""The ops that cut a tensor into a left and a right half along its last dimension, or join two such halves."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import named_arguments, shape_of, value_of
from cutlass_backend.ir.fusion import ALIGNMENT, Half

aten = torch.ops.aten


def _along_last(node: Node) -> bool:
    value = value_of(node)
    rank = (value if isinstance(value, Tensor) else value[0]).dim()
    return named_arguments(node)["dim"] in (-1, rank - 1)


def width_of_half(tensor: Tensor) -> int | None:
    """None unless each half is a whole number of 16-byte stores, or one into the left would spill into the right."""
    width = shape_of(tensor)[-1]
    fits = isinstance(width, int) and width > 2 and width * tensor.element_size() % (2 * ALIGNMENT) == 0
    return width // 2 if fits else None


def is_split(node: Node) -> bool:
    if node.target not in (aten.split.Tensor, aten.split_with_sizes.default) or not _along_last(node):
        return False
    widths = [shape_of(piece)[-1] for piece in value_of(node)]
    return len(widths) == 2 and widths[0] == widths[1]


def half_of(node: Node) -> Half | None:
    """Which half of its source the node is, if it is one."""
    if node.target is operator.getitem and is_split(node.all_input_nodes[0]):
        return Half.RIGHT if value_of(node.args[1]) % 2 else Half.LEFT
    if node.target is aten.slice.Tensor and _along_last(node):
        given, width = named_arguments(node), shape_of(value_of(node))[-1]
        if isinstance(width, int) and given["step"] == 1 and shape_of(value_of(node.args[0]))[-1] == 2 * width:
            return {None: Half.LEFT, 0: Half.LEFT, width: Half.RIGHT, -width: Half.RIGHT}.get(given["start"])
    return None


def is_glu(node: Node) -> bool:
    return node.target is aten.glu.default and _along_last(node)


def joined_by(node: Node) -> dict[Half, Node]:
    """The halves that the node concatenates, or nothing."""
    if node.target is not aten.cat.default or not _along_last(node) or not width_of_half(value_of(node)):
        return {}
    pieces: list[Node] = list(named_arguments(node)["tensors"])
    fits = len(pieces) == 2 and all(value_of(piece).dtype is value_of(node).dtype for piece in pieces)
    return dict(zip(Half, pieces, strict=True)) if fits else {}
