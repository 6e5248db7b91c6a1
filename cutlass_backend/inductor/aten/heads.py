"""The ops that combine the elements of a last dimension, which may be a head."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import named_arguments, value_of
from cutlass_backend.inductor.compat import tree_leaves
from cutlass_backend.ir.reduction import Combine

aten = torch.ops.aten

_COMBINES: dict[object, Combine] = {
    aten.sum.dim_IntList: Combine.SUM,
    aten.mean.dim: Combine.SUM,
    aten.var_mean.correction: Combine.SUM,
    aten.amax.default: Combine.MAX,
    aten.amin.default: Combine.MIN,
}


def result_of(reduction: Node) -> Tensor:
    """If it gives several tensors, they are all alike."""
    result: Tensor = tree_leaves(value_of(reduction))[0]
    return result


def combine_of(node: Node) -> Combine | None:
    """If the node reduces floats over their last dimension, and keeps their type."""
    if node.target not in _COMBINES:
        return None
    source, dims = value_of(node.args[0]), named_arguments(node)["dim"]
    is_alike = source.is_floating_point() and result_of(node).dtype is source.dtype
    return _COMBINES[node.target] if is_alike and list(dims or ()) in ([-1], [source.dim() - 1]) else None


def is_mean(node: Node) -> bool:
    return node.target is aten.mean.dim


def is_moments(node: Node) -> bool:
    """Whether it gives a variance and a mean, which its users then pick."""
    return node.target is aten.var_mean.correction


def moments_of(node: Node) -> Node | None:
    """The node that this one picks a variance or a mean from."""
    is_pick = node.target is operator.getitem and is_moments(node.all_input_nodes[0])
    return node.all_input_nodes[0] if is_pick else None


def correction_of(moments: Node) -> float:
    """A variance is divided by so much less than the number of its values."""
    correction = named_arguments(moments)["correction"]
    return 1 if correction is None else float(correction)


def pieces_of(node: Node) -> list[Node]:
    """What the node concatenates along the last dimension, or nothing."""
    if node.target is not aten.cat.default or named_arguments(node)["dim"] not in (-1, value_of(node).dim() - 1):
        return []
    pieces: list[Node] = list(named_arguments(node)["tensors"])
    return pieces if all(value_of(piece).dtype is value_of(node).dtype for piece in pieces) else []


class Insertion(NamedTuple):
    """`into[..., places] = piece`. It is the gradient of a slice, if `into` is zeros."""

    into: Node
    piece: Node
    places: range


def insertion_of(node: Node) -> Insertion | None:
    if node.target is not aten.slice_scatter.default or len(node.all_input_nodes) != 2:
        return None
    given, (into, piece), length = named_arguments(node), node.all_input_nodes, value_of(node).shape[-1]
    is_alike = value_of(piece).dtype is value_of(node).dtype and isinstance(length, int)
    if not is_alike or given["dim"] not in (-1, value_of(node).dim() - 1):
        return None
    return Insertion(into, piece, range(length)[given["start"] : given["end"] : given["step"]])
