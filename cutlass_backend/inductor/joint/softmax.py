"""Finds a head whose logits only give one log-probability for each token, with the backward pass of that."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import side_inputs
from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, is_transpose
from cutlass_backend.inductor.joint.logits import is_column_sum, is_gather, is_one_hot, is_row_reduction

aten = torch.ops.aten

_MAX_DEPTH = 6  # of the ops that make the targets


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError("it is not a plain log-softmax with one target for each token")


def _factor(node: Node) -> float | None:
    """What the node multiplies its only input by, if it otherwise just casts it, or reshapes its rows."""
    if node.target in PLAIN_RESHAPES:
        return 1 if shape_of(value_of(node))[-1:] == shape_of(value_of(node.args[0]))[-1:] else None
    if pointwise.is_cast(node):
        return 1 if value_of(node).dtype in (torch.float32, torch.bfloat16) else None
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not isinstance(number := node.args[1], int | float):
        return None
    is_plain = number > 0 and pointwise.is_moderate(number)
    return (number if node.target is aten.mul.Tensor else 1 / number) if is_plain else None


def _forwards(node: Node, factor: float = 1) -> Iterator[tuple[Node, Node, float]]:
    """Each reader of a multiple of the node, with the node that it reads, and the multiple."""
    for user in node.users:
        step = _factor(user)
        yield from _forwards(user, factor * step) if step else [(user, node, factor)]


def _readers(node: Node, *ops: object) -> list[Node]:
    """Its readers, which must be just these ops, and read it unscaled."""
    found = {reader.target: reader for reader, _, factor in _forwards(node) if factor == 1}
    _require(len([*_forwards(node)]) == len(ops) and found.keys() == set(ops))
    return [found[op] for op in ops]  # type: ignore[index]


def _source(node: object) -> Node:
    """The first node that has the same values."""
    assert isinstance(node, Node)
    return _source(node.args[0]) if _factor(node) == 1 else node


def _is_difference(node: Node, left: Node, right: Node) -> bool:
    return not node.kwargs and [_source(x) if isinstance(x, Node) else x for x in node.args] == [_source(left), right]


def _formula(node: object, depth: int = 0) -> Hashable:
    """Equal for two tensors that the same elementwise ops make of one tensor, whatever their shapes."""
    if not isinstance(node, Node) or depth == _MAX_DEPTH:
        return node
    if node.target in PLAIN_RESHAPES:
        return _formula(node.args[0], depth)
    if (number := pointwise.constant_of(node)) is not None:
        return number
    sizes = {math.prod(shape_of(x)) for x in map(value_of, (node, *node.all_input_nodes)) if isinstance(x, Tensor)}
    if not pointwise.is_pointwise(node) or node.kwargs or len(sizes - {1}) > 1:
        return node
    return (node.target, *(_formula(x, depth + 1) for x in node.args))


def _one_hot_behind(node: Node) -> tuple[Node, list[Node]]:
    """The one-hot that the node is, and the factors for each row or for all that scale it."""
    node = _source(node)
    if is_one_hot(node):
        return node, []
    _require(node.target is aten.mul.Tensor and len(node.all_input_nodes) == 2)
    wide, column = node.all_input_nodes
    rows = shape_of(value_of(node))[:-1]
    _require(isinstance(value_of(column), Tensor) and shape_of(value_of(column)) in ((), (*rows, 1)))
    one_hot, factors = _one_hot_behind(wide)
    return one_hot, [*factors, column]


@dataclass(frozen=True)
class Reader:
    """Of the logits' gradient, times `factor`: a GEMM, or the sum that gives a bias's gradient."""

    node: Node
    factor: float
    other: Node | None = None  # the GEMM's other operand
    is_over_tokens: bool = True  # if not, it sums over the vocabulary
    is_a: bool = False


def _gradients_readers(gradient: Node) -> Iterator[Reader]:
    for node, read, factor in _forwards(gradient):
        _require(value_of(read).dtype is torch.bfloat16)
        if is_column_sum(node):
            yield Reader(node, factor)
            continue
        for gemm, operand in [(x, node) for x in node.users] if is_transpose(node) else [(node, read)]:
            _require(gemm.target is aten.mm.default and len(gemm.all_input_nodes) == 2)
            is_a = gemm.args[0] is operand
            _require(is_a or operand is read)
            yield Reader(gemm, factor, gemm.all_input_nodes[is_a], is_a == (operand is not read), is_a)


@dataclass(frozen=True)
class PickedSoftmax:
    """`gather(log_softmax(factor * head))`. The gradient of the gather's result is the one-hot's, times `weights`."""

    head: Node
    factor: float
    gather: Node
    one_hot: Node
    weights: tuple[Node, ...]
    readers: tuple[Reader, ...]

    @staticmethod
    def of(head: Node) -> "PickedSoftmax":
        """Raises UnsupportedError if anything else reads the logits, their log-softmax, or their gradient."""
        found = {reader.target: (reader, read, factor) for reader, read, factor in _forwards(head)}
        _require(len([*_forwards(head)]) == 2 and found.keys() == {aten.amax.default, aten.sub.Tensor})
        (largest, logits, factor), (shifted, _, _) = found[aten.amax.default], found[aten.sub.Tensor]
        _require(is_row_reduction(largest) and [*largest.users] == [shifted] and shifted.args == (logits, largest))
        exp, log_softmax = _readers(shifted, aten.exp.default, aten.sub.Tensor)
        (total,) = _readers(exp, aten.sum.dim_IntList)
        (log,) = _readers(total, aten.log.default)
        _require(
            is_row_reduction(total) and [*log.users] == [log_softmax] and _is_difference(log_softmax, shifted, log)
        )
        gather, softmax = _readers(log_softmax, aten.gather.default, aten.exp.default)

        # The backward pass: incoming - softmax * sum(incoming).
        (scaled,) = _readers(softmax, aten.mul.Tensor)
        (gradient,) = _readers(scaled, aten.sub.Tensor)
        incoming, row_sum = gradient.all_input_nodes[0], scaled.all_input_nodes[-1]
        _require(
            _is_difference(gradient, incoming, scaled) and is_row_reduction(row_sum) and row_sum.args[0] is incoming
        )
        one_hot, weights = _one_hot_behind(incoming)
        columns = (
            shape_of(value_of(x))[-1:] == (1,) and value_of(x).dim() == value_of(x.args[0]).dim()
            for x in (largest, total, row_sum)
        )
        _require(
            all(columns)
            and not shifted.kwargs
            and is_gather(gather)
            and _formula(gather.args[2]) == _formula(one_hot.args[2])
        )
        _require(all(value_of(bias).dim() == 1 and shape_of(value_of(bias)) != (1,) for bias in side_inputs(head)))
        return PickedSoftmax(head, factor, gather, one_hot, tuple(weights), tuple(_gradients_readers(gradient)))
