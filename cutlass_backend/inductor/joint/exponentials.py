"""Has a head store the exponentials of its logits, so that no kernel passes over them, forward or backward.

With `e = exp(logit - the target's logit)`, a token's gradient is a multiple of its row of e, but for the target's own
element. So both backward GEMMs read e as it is, with zero at the targets. The multiples scale the narrow tensors on
either side, and the target's element is added from one row of the other operand.

ops/settle.py deals with any row that overflows. Soft-capped logits cannot, and e then includes the cap's derivative.
"""

import contextlib
import functools
import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import views_to
from cutlass_backend.inductor.aten.symbolic import bytes_of, shape_of, value_of
from cutlass_backend.inductor.graph import savings, shared
from cutlass_backend.inductor.graph.edits import add_call, recompute
from cutlass_backend.inductor.joint.columns import Call, Target, as_column
from cutlass_backend.inductor.joint.logits import HEADS, Logits
from cutlass_backend.inductor.joint.softmax import PickedSoftmax, Reader
from cutlass_backend.inductor.ops import add_rows, after, settle

aten, prims = torch.ops.aten, torch.ops.prims

_IN_PLACE = torch.ops.higher_order.auto_functionalized  # Inductor turns it into a call that overwrites its arguments

_LEAST_BYTES = 2**28  # of the logits. A pass over them then takes several times as long as the new launches.
_NARROW_PASSES = 10  # over a tensor of the size of the head's input, which the new kernels make together
_UNIT = 64  # columns, so that every row starts on a cache line
_MAX_VOCABULARY = 2**24  # fp32 holds the columns' numbers exactly
_MAX_CAP = 50  # bf16 has room for its exponential, and for the inverse of a row's sum


def _cast(call: Call, node: Node, dtype: torch.dtype = torch.float32) -> Node:
    return call(prims.convert_element_type.default, node, dtype)


def _transposed(call: Call, matrix: Node) -> Node:
    return call(aten.permute.default, matrix, [1, 0])


def _padded(call: Call, node: Node, value: float = 0) -> Node:
    """Along its first dimension, which is the vocabulary."""
    missing = -shape_of(value_of(node))[0] % _UNIT
    padding = [0, 0] * (value_of(node).dim() - 1) + [0, missing]
    return call(aten.constant_pad_nd.default, node, padding, value) if missing else node


def _times(call: Call, node: Node, *factors: object) -> Node:
    """In fp32."""
    factors = tuple(x for x in factors if x != 1)
    return functools.reduce(functools.partial(call, aten.mul.Tensor), factors, _cast(call, node))


@dataclass(frozen=True)
class _Stored:
    """What the forward pass leaves. All but the first two are columns."""

    exponentials: Node  # with zero for each target, and for the padding
    targets: Node
    own: Node  # the target's exponential
    others: Node  # the sum of the others'
    slope: Node | None  # the cap's derivative at the target


class _Forward:
    def __init__(self, call: Call, found: PickedSoftmax) -> None:
        self._call, self._found, self._vocabulary = call, found, shape_of(value_of(found.head))[1]
        self._targets = call(aten.reshape.default, found.gather.args[2], [-1])
        self._like = {"dtype": torch.float32, "device": value_of(found.head).device}

    def _head(self) -> Node:
        call, head = self._call, self._found.head
        if not self._vocabulary % _UNIT:
            return head
        *biases, x, w = head.all_input_nodes
        assert callable(head.target)
        w = _transposed(call, _padded(call, _transposed(call, w)))
        return call(head.target, *(_padded(call, bias) for bias in biases), x, w)

    def _logits(self, head: Node) -> tuple[Node, Node | None]:
        """With the derivative of any cap's tanh."""
        call, scaled = self._call, _times(self._call, head, self._found.factor)
        if not self._found.cap:
            return scaled, None
        tanh = call(aten.tanh.default, scaled)
        slope = call(aten.add.Tensor, call(aten.neg.default, call(aten.mul.Tensor, tanh, tanh)), 1)
        return _times(call, tanh, self._found.cap), slope

    def _without_targets(self, values: Node) -> Node:
        """The padding's columns have NaN for a number, which is not far from any target either."""
        call, options = self._call, self._like | {"dtype": torch.int32, "requires_grad": False}
        columns = _padded(
            call, _cast(call, call(prims.iota.default, self._vocabulary, start=0, step=1, **options)), math.nan
        )
        distance = call(aten.abs.default, call(aten.sub.Tensor, columns, as_column(call, _cast(call, self._targets))))
        return call(
            aten.where.self, call(aten.gt.Scalar, distance, 0), values, call(aten.full.default, [], 0, **self._like)
        )

    def _sum_of_logits(self) -> Node:
        call, (*biases, x, w) = self._call, self._found.head.all_input_nodes
        total = call(aten.sum.dim_IntList, _times(call, x, call(aten.sum.dim_IntList, _cast(call, w), [1])), [1], True)
        for bias in biases:
            total = call(aten.add.Tensor, total, call(aten.sum.dim_IntList, _cast(call, bias), [0]))
        return _times(call, total, self._found.factor)

    def rewrite(self) -> _Stored:
        call, found, zero = self._call, self._found, self._call(aten.full.default, [], 0, **self._like)
        target, own_slope = self._logits(
            Target(Logits(found.head, frozenset([found.head]), ()), self._targets).of(found.head)
        )
        is_finite = call(aten.lt.Scalar, call(aten.abs.default, target), math.inf)
        offsets = zero if found.cap else call(aten.where.self, is_finite, target, zero)

        logits, slope = self._logits(self._head())
        values = self._without_targets(
            call(aten.exp.default, logits if slope else call(aten.sub.Tensor, logits, offsets))
        )
        values = _cast(call, values, torch.bfloat16)  # a variant that leaves the sum to Inductor must store them
        # If the head stays with Inductor, it overwrites the logits only when it computes these values once.
        shared.require(values)
        others = call(aten.sum.dim_IntList, _cast(call, values), [1], True)
        if slope:
            stored = _cast(call, call(aten.mul.Tensor, values, slope), torch.bfloat16)
        else:
            codes = _cast(call, settle.encoded(call, logits, values), torch.bfloat16)
            settled = call(_IN_PLACE, settle.OP, codes=codes, totals=others, offsets=offsets)
            stored, others, offsets = (call(operator.getitem, settled, index) for index in (1, 2, 3))

        shifted = call(aten.sub.Tensor, target, offsets)
        own = call(aten.exp.default, shifted)
        log_total = call(aten.log.default, call(aten.add.Tensor, own, others))
        self._replace(found.gather, call(aten.sub.Tensor, shifted, log_total))
        if found.row_sum:
            everywhere = _times(call, call(aten.add.Tensor, offsets, log_total), self._vocabulary)
            self._replace(found.row_sum, call(aten.sub.Tensor, self._sum_of_logits(), everywhere))
        return _Stored(stored, self._targets, own, others, own_slope)

    def _replace(self, node: Node, column: Node) -> None:
        value = _cast(self._call, column, value_of(node).dtype)
        node.replace_all_uses_with(self._call(aten.reshape.default, value, [*shape_of(value_of(node))]))


class _Backward:
    """The gradient is `exponentials * scales`, plus `hits` at the targets, plus any `smoothing` everywhere."""

    def __init__(self, call: Call, found: PickedSoftmax, stored: _Stored) -> None:
        self._call, self._stored, self._vocabulary = call, stored, shape_of(value_of(found.head))[1]
        self._sums_over_tokens: list[Node] = []
        weights = [
            as_column(call, _cast(call, x)) if isinstance(x, Node) else x
            for x in (found.one_hot.args[3], *found.weights)
        ]
        total = call(aten.clamp_min.default, call(aten.add.Tensor, stored.own, stored.others), 2.0**-100)
        inverse = call(aten.reciprocal.default, total)
        self._scales = _times(call, inverse, *weights, -1)
        self._hits = _times(call, stored.others, inverse, *weights, stored.slope or 1)
        self._smoothing = found.smoothing and as_column(call, _cast(call, found.smoothing))
        if self._smoothing:
            more = _times(call, inverse, self._smoothing, -self._vocabulary)
            self._scales = call(aten.add.Tensor, self._scales, more)
            self._hits = call(aten.add.Tensor, self._hits, _times(call, more, stored.own))

    def over_vocabulary(self, reader: Reader) -> Node:
        """It runs after the sums over tokens, so that their scaled inputs are freed before this gradient is made."""
        call, stored, scales = self._call, self._stored, self._scales
        assert reader.other
        # Inductor would scale those inputs in the kernel that scales this product.
        for earlier in self._sums_over_tokens:
            scales = call(after.OP, scales, earlier)
        # Inductor takes a saved view of the weights for memory that it can free, and would run this GEMM first.
        recompute(views_to(reader.other)[1:])
        product = call(aten.mm.default, stored.exponentials, _padded(call, reader.other))
        recompute([rows := call(aten.index.Tensor, reader.other, [stored.targets])])
        total = call(aten.add.Tensor, _times(call, product, scales), _times(call, rows, self._hits))
        if self._smoothing:
            all_rows = call(aten.sum.dim_IntList, _cast(call, reader.other), [0])
            total = call(aten.add.Tensor, total, _times(call, self._smoothing, all_rows))
        return _cast(call, _times(call, total, reader.factor), torch.bfloat16)

    def _by_token(self, reader: Reader) -> Node:
        """The other operand, with a row for each token. For a sum, it is ones."""
        if reader.other:
            return reader.other if reader.is_a else _transposed(self._call, reader.other)
        column = value_of(self._hits)
        return self._call(aten.full.default, [*shape_of(column)], 1, dtype=torch.bfloat16, device=column.device)

    def over_tokens(self, reader: Reader) -> Node:
        call, exponentials, rows = self._call, self._stored.exponentials, self._by_token(reader)

        def by_word(matrix: Node) -> Node:
            """Between the reader's own layout, and a row for each word of the vocabulary."""
            return matrix if reader.is_a else _transposed(call, matrix)

        scaled = _cast(call, _times(call, rows, self._scales, reader.factor), torch.bfloat16)
        left, right = (exponentials, scaled) if reader.is_a else (scaled, exponentials)
        product = by_word(call(aten.mm.default, _transposed(call, left), right))
        if self._smoothing:
            all_rows = call(aten.sum.dim_IntList, _times(call, rows, self._smoothing, reader.factor), [0])
            product = _cast(call, call(aten.add.Tensor, product, all_rows), torch.bfloat16)
        arguments = {"index": self._stored.targets, "rows": rows, "scales": _times(call, self._hits, reader.factor)}
        whole = call(operator.getitem, call(_IN_PLACE, add_rows.OP, matrix=product, **arguments), 1)
        self._sums_over_tokens += [whole] if reader.other else []
        whole = by_word(call(aten.slice.Tensor, whole, 0, 0, self._vocabulary) if self._vocabulary % _UNIT else whole)
        dense = call(aten.clone.default, whole, memory_format=torch.contiguous_format)
        return call(aten.reshape.default, dense, [*shape_of(value_of(reader.node))])


def _rewrite(found: PickedSoftmax, saved: Overhead) -> None:
    graph = found.head.graph
    with graph.inserting_before(found.gather):
        stored = _Forward(functools.partial(add_call, graph, found.head), found).rewrite()
    savings.note(stored.others, "A head stores exponentials, which its backward GEMMs read as they are", saved)

    last = next(node for node in reversed(graph.nodes) if any(node is reader.node for reader in found.readers))
    with graph.inserting_before(last):
        backward = _Backward(functools.partial(add_call, graph, last), found, stored)
        # The sums over tokens come first, because the others wait for them.
        for reader in sorted(found.readers, key=lambda reader: not reader.is_over_tokens):
            result = backward.over_tokens(reader) if reader.is_over_tokens else backward.over_vocabulary(reader)
            reader.node.replace_all_uses_with(result)


def store_exponentials(graph: Graph) -> None:
    """It leaves the graph out of order, and with unused nodes. fp16 has too little range."""
    for head in [node for node in graph.nodes if node.target in HEADS and not node.kwargs]:
        logits, vocabulary = value_of(head), shape_of(value_of(head))[1]
        is_known = logits.dtype is torch.bfloat16 and isinstance(vocabulary, int) and vocabulary <= _MAX_VOCABULARY
        if not is_known or "recompute" in head.meta or len(head.all_input_nodes) < len(head.args):
            continue
        with contextlib.suppress(UnsupportedError):
            saved = 2 * bytes_of(logits) - _NARROW_PASSES * bytes_of(value_of(operands(head)[0]))
            if bytes_of(logits) < _LEAST_BYTES or 2 * saved < bytes_of(logits):
                continue
            found = PickedSoftmax.of(head)
            if (found.cap or 0) <= _MAX_CAP and not (found.is_returned and vocabulary % _UNIT):
                _rewrite(found, Overhead(saved))
