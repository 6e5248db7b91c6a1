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
        raise UnsupportedError("it is not a log-softmax with one target for each token")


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


def _gradients_readers(gradient: Node, scale: float) -> Iterator[Reader]:
    for node, read, factor in _forwards(gradient, scale):
        _require(value_of(read).dtype is torch.bfloat16)
        if is_column_sum(node):
            yield Reader(node, factor)
            continue
        for gemm, operand in [(x, node) for x in node.users] if is_transpose(node) else [(node, read)]:
            _require(gemm.target is aten.mm.default and len(gemm.all_input_nodes) == 2)
            is_a = gemm.args[0] is operand
            _require(is_a or operand is read)
            yield Reader(gemm, factor, gemm.all_input_nodes[is_a], is_a == (operand is not read), is_a)


def _is_column(node: Node) -> bool:
    """Whether it reduces each row, and keeps the dimension."""
    return is_row_reduction(node) and value_of(node).dim() == value_of(node.args[0]).dim()


def _log_softmax(largest: Node, shifted: Node) -> Node:
    """`shifted - log(sum(exp(shifted)))`, where `shifted` is `logits - largest`, and nothing else reads any of them."""
    is_shift = not shifted.kwargs and shifted.args == (largest.args[0], largest)
    _require(_is_column(largest) and [*largest.users] == [shifted] and is_shift)
    exp, result = _readers(shifted, aten.exp.default, aten.sub.Tensor)
    (total,) = _readers(exp, aten.sum.dim_IntList)
    (log,) = _readers(total, aten.log.default)
    _require(_is_column(total) and [*log.users] == [result] and _is_difference(result, shifted, log))
    return result


def _gradient(softmax: Node) -> tuple[Node, Node]:
    """`incoming - softmax * sum(incoming)`, and `incoming`."""
    (scaled,) = _readers(softmax, aten.mul.Tensor)
    (gradient,) = _readers(scaled, aten.sub.Tensor)
    incoming, total = gradient.all_input_nodes[0], scaled.all_input_nodes[-1]
    _require(_is_difference(gradient, incoming, scaled) and _is_column(total) and total.args[0] is incoming)
    return gradient, incoming


def _smoothing(incoming: Node) -> tuple[Node, Node]:
    """Of a sum: the column that is spread over each row, and the other term."""
    total = _source(incoming)
    _require(total.target is aten.add.Tensor and len(total.all_input_nodes) == 2 and not total.kwargs)
    spread, other = sorted(map(_source, total.all_input_nodes), key=lambda x: x.target is not aten.expand.default)
    _require(spread.target is aten.expand.default)
    column = spread.all_input_nodes[0]
    _require(shape_of(value_of(column)) == (*shape_of(value_of(total))[:-1], 1))
    return column, other


def _through_tanh(gradient: Node, square: Node, tanh: Node) -> tuple[Node, float]:
    """`gradient * factor * (1 - square)`, and the factor."""
    (slope,), found = _readers(square, aten.sub.Tensor), [*_forwards(gradient)]
    is_slope = [*map(_source, square.args)] == [tanh, tanh] and slope.args == (1, square) and not slope.kwargs
    _require(is_slope and [reader for reader, _, _ in found] == _readers(slope, aten.mul.Tensor))
    return found[0][0], found[0][2]


@dataclass(frozen=True)
class PickedSoftmax:
    """`gather(log_softmax(logits))`, where the logits are `factor * head`, or `cap * tanh(factor * head)`.

    The gradient of the log-softmax is the one-hot times `weights`, plus any `smoothing`.
    """

    head: Node
    factor: float
    cap: float | None
    gather: Node
    row_sum: Node | None  # of the log-softmax, under label smoothing
    one_hot: Node
    weights: tuple[Node, ...]
    smoothing: Node | None  # a column
    readers: tuple[Reader, ...]
    is_returned: bool  # the head's result is, with no gradient

    @staticmethod
    def of(head: Node) -> "PickedSoftmax":
        """Raises UnsupportedError if anything else reads the logits, their log-softmax, or their gradient."""
        _require(all(value_of(bias).dim() == 1 and shape_of(value_of(bias)) != (1,) for bias in side_inputs(head)))
        every = [*_forwards(head)]
        found = [each for each in every if each[0].op != "output"]
        _require(found)
        is_returned, (tanh, _, factor) = len(found) < len(every), found[0]
        is_capped = len(found) == 1 and tanh.target is aten.tanh.default
        found = [*_forwards(tanh)] if is_capped else found
        by_op = {reader.target: (reader, multiple) for reader, _, multiple in found}
        ops = {aten.amax.default, aten.sub.Tensor, *[aten.mul.Tensor] * is_capped}
        _require(len(found) == len(ops) and by_op.keys() == ops)
        log_softmax = _log_softmax(by_op[aten.amax.default][0], by_op[aten.sub.Tensor][0])

        is_smoothed = len([*_forwards(log_softmax)]) == 3 and not is_capped
        gather, softmax, *sums = _readers(
            log_softmax, aten.gather.default, aten.exp.default, *[aten.sum.dim_IntList] * is_smoothed
        )
        gradient, incoming = _gradient(softmax)
        smoothing, incoming = _smoothing(incoming) if sums else (None, incoming)
        one_hot, weights = _one_hot_behind(incoming)
        _require(is_gather(gather) and _formula(gather.args[2]) == _formula(one_hot.args[2]))
        _require(all(map(is_row_reduction, sums)))

        gradient, scale = _through_tanh(gradient, by_op[aten.mul.Tensor][0], tanh) if is_capped else (gradient, 1)
        cap, readers = by_op[aten.amax.default][1] if is_capped else None, tuple(_gradients_readers(gradient, scale))
        row_sum = sums[0] if sums else None
        return PickedSoftmax(
            head, factor, cap, gather, row_sum, one_hot, tuple(weights), smoothing, readers, is_returned
        )
