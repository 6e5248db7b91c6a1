"""The ops that move whole rows of a matrix by an index."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.pointwise import constant_of
from cutlass_backend.inductor.aten.symbolic import named_arguments, same_shape, shape_of, strides_of, value_of

aten = torch.ops.aten


@dataclass(frozen=True)
class RowMove:
    matrix: Node
    index: Node


@dataclass(frozen=True)
class Masked:
    matrix: Node
    mask: Node


def has_plain_rows(node: Node) -> bool:
    """Whether the node is a matrix whose rows are contiguous, and follow one another."""
    value = value_of(node)
    return value.dim() == 2 and same_shape(strides_of(value), (shape_of(value)[1], 1))


def only_index(node: Node) -> Node | None:
    """For an op whose second argument lists indices: the one for the first dimension, if it is alone and a vector."""
    index, *others = named_arguments(node)["indices"]
    if index is None or others:
        return None
    value = value_of(index)
    is_vector = value.dim() == 1 and value.dtype in (torch.int32, torch.int64)
    return index if is_vector and value.device == value_of(node).device else None


def gather_of(node: Node) -> RowMove | None:
    """If the node is `matrix[index]`."""
    if node.target is not aten.index.Tensor or not (index := only_index(node)) or not has_plain_rows(node):
        return None
    matrix = node.all_input_nodes[0]
    return RowMove(matrix, index) if strides_of(value_of(matrix))[1] == 1 else None


def mask_of(node: Node) -> Masked | None:
    """If the node is `matrix.masked_fill(mask, 0)`, with one bool for each row."""
    if node.target is not aten.where.self or len(node.all_input_nodes) != 3 or not has_plain_rows(node):
        return None
    (mask, fill, matrix), value = node.all_input_nodes, value_of(node)
    is_alike = value_of(matrix).dtype is value.dtype and same_shape(shape_of(value_of(matrix)), shape_of(value))
    by_row = same_shape(shape_of(value_of(mask)), (shape_of(value)[0], 1))
    return Masked(matrix, mask) if is_alike and by_row and constant_of(fill) == 0 else None


def is_empty(node: Node) -> bool:
    return node.target in (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)


def inverted_by(index: Node) -> Node | None:
    """`order`, if the node is its inverse: `new[order] = arange(len(order))`."""
    if index.target is not aten.index_put.default or not (order := only_index(index)):
        return None
    given = named_arguments(index)
    places, shape = given["values"], shape_of(value_of(index))
    counts = places.target is torch.ops.prims.iota.default and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    fits = all(same_shape(shape_of(value_of(each)), shape) for each in (order, places))
    return order if counts and fits and not given["accumulate"] and _is_order(order) else None


def _is_order(index: Node) -> bool:
    is_second = index.target is operator.getitem and bool(index.args[1] == 1)
    return is_second and index.all_input_nodes[0].target in (aten.sort.default, aten.sort.stable)


def is_permutation(index: Node) -> bool:
    return _is_order(index) or inverted_by(index) is not None


def scatter_of(node: Node) -> RowMove | None:
    """If the node is `new[index] = matrix`, and is sure to write each row of `new` exactly once."""
    if node.target is not aten.index_put.default or not (index := only_index(node)) or not has_plain_rows(node):
        return None
    given, value = named_arguments(node), value_of(node)
    new, matrix = given["self"], given["values"]
    if given["accumulate"] or not is_permutation(index) or not (is_empty(new) or constant_of(new) is not None):
        return None
    is_alike = value_of(matrix).dtype is value.dtype and same_shape(shape_of(value_of(matrix)), shape_of(value))
    return RowMove(matrix, index) if is_alike and same_shape(shape_of(value_of(index)), shape_of(value)[:1]) else None
