"""Has a head store the exponentials of its logits, so that no kernel passes over them, forward or backward.

With `e = exp(logit - the target's logit)`, a token's gradient is a multiple of its row of e, but for the target's own
element. So both backward GEMMs read e as it is. The multiples scale the narrow tensors on either side, and the target's
element is added from one row of the other operand. ops/settle.py deals with any row that overflows.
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
from cutlass_backend.inductor.aten.gemms import operands, side_inputs
from cutlass_backend.inductor.aten.symbolic import bytes_of, shape_of, value_of
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call, recompute
from cutlass_backend.inductor.joint.columns import Call, Target, as_column
from cutlass_backend.inductor.joint.logits import HEADS, Logits
from cutlass_backend.inductor.joint.softmax import PickedSoftmax, Reader
from cutlass_backend.inductor.ops import add_rows, settle

aten, prims = torch.ops.aten, torch.ops.prims

_IN_PLACE = torch.ops.higher_order.auto_functionalized  # Inductor turns it into a call that overwrites its arguments

_LEAST_BYTES = 2**28  # of the logits. A pass over them then takes several times as long as the new launches.
_NARROW_PASSES = 10  # over a tensor of the size of the head's input, which the new kernels make together
_UNIT = 64  # columns, so that every row starts on a cache line


def _cast(call: Call, node: Node, dtype: torch.dtype = torch.float32) -> Node:
    return call(prims.convert_element_type.default, node, dtype)


def _transposed(call: Call, matrix: Node) -> Node:
    return call(aten.permute.default, matrix, [1, 0])


def _padded(call: Call, node: Node, value: float = 0) -> Node:
    """Along its first dimension, which is the vocabulary."""
    missing = -shape_of(value_of(node))[0] % _UNIT
    padding = [0, 0] * (value_of(node).dim() - 1) + [0, missing]
    return call(aten.constant_pad_nd.default, node, padding, value) if missing else node


@dataclass(frozen=True)
class _Stored:
    """What the forward pass leaves."""

    exponentials: Node  # with zero for each target, and for the padding
    totals: Node  # a column
    log_probabilities: Node  # likewise
    targets: Node  # a vector


def _logits(call: Call, found: PickedSoftmax) -> Node:
    (x, w), biases, vocabulary = operands(found.head), side_inputs(found.head), shape_of(value_of(found.head))[1]
    if vocabulary % _UNIT:
        w = _transposed(call, _padded(call, _transposed(call, w)))
        zeros = biases or [call(aten.full.default, [vocabulary], 0, dtype=torch.bfloat16, device=value_of(x).device)]
        biases = [_padded(call, *zeros, -math.inf)]
    return call(aten.addmm.default, *biases, x, w) if biases else call(aten.mm.default, x, w)


def _forward(call: Call, found: PickedSoftmax) -> _Stored:
    def scaled(node: Node) -> Node:
        return _cast(call, node) if found.factor == 1 else call(aten.mul.Tensor, _cast(call, node), found.factor)

    targets = call(aten.reshape.default, found.gather.args[2], [-1])
    own = scaled(Target(Logits(found.head, frozenset([found.head]), ()), targets).of(found.head))
    zero = call(aten.full.default, [], 0, dtype=torch.float32, device=value_of(own).device)
    offsets = call(aten.where.self, call(aten.lt.Scalar, call(aten.abs.default, own), math.inf), own, zero)

    logits = scaled(_logits(call, found))
    plain = _cast(call, call(aten.exp.default, call(aten.sub.Tensor, logits, offsets)), torch.bfloat16)
    totals = call(aten.sum.dim_IntList, _cast(call, plain), [1], True)
    codes = settle.encoded(call, logits, plain)
    settled = call(
        _IN_PLACE,
        settle.OP,
        codes=codes,
        totals=totals,
        offsets=offsets,
        targets=targets,
    )
    exponentials, totals, log_probabilities = (call(operator.getitem, settled, index) for index in (1, 2, 3))
    return _Stored(exponentials, totals, log_probabilities, targets)


class _Backward:
    """The gradient is `exponentials * scales`, with `hits` at the targets."""

    def __init__(self, call: Call, found: PickedSoftmax, stored: _Stored) -> None:
        self._call, self._stored, self._vocabulary = call, stored, shape_of(value_of(found.head))[1]
        factors = [found.one_hot.args[3], *found.weights]
        weights = [as_column(call, _cast(call, x)) if isinstance(x, Node) else x for x in factors]
        times = functools.partial(call, aten.mul.Tensor)
        inverse = call(aten.reciprocal.default, call(aten.clamp_min.default, stored.totals, 2.0**-100))
        self._scales = functools.reduce(times, weights, call(aten.neg.default, inverse))
        self._hits = functools.reduce(
            times, weights, call(aten.neg.default, call(aten.expm1.default, stored.log_probabilities))
        )

    def _times(self, matrix: Node, column: Node, factor: float) -> Node:
        return self._call(aten.mul.Tensor, _cast(self._call, matrix), self._call(aten.mul.Tensor, column, factor))

    def over_vocabulary(self, reader: Reader) -> Node:
        call, stored = self._call, self._stored
        assert reader.other
        product = call(aten.mm.default, stored.exponentials, _padded(call, reader.other))
        recompute([rows := call(aten.index.Tensor, reader.other, [stored.targets])])
        terms = self._times(product, self._scales, reader.factor), self._times(rows, self._hits, reader.factor)
        return _cast(call, call(aten.add.Tensor, *terms), torch.bfloat16)

    def _by_token(self, reader: Reader) -> Node:
        """The other operand, with a row for each token. For a sum, it is ones."""
        if not reader.other:
            return self._call(
                aten.full.default,
                [shape_of(value_of(self._hits))[0], 1],
                1,
                dtype=torch.bfloat16,
                device=value_of(self._hits).device,
            )
        return reader.other if reader.is_a else _transposed(self._call, reader.other)

    def over_tokens(self, reader: Reader) -> Node:
        """Without the targets' elements."""
        call, exponentials = self._call, self._stored.exponentials
        scaled = _cast(call, self._times(self._by_token(reader), self._scales, reader.factor), torch.bfloat16)
        left, right = (exponentials, scaled) if reader.is_a else (scaled, exponentials)
        return call(aten.mm.default, _transposed(call, left), right)

    def with_targets(self, reader: Reader, product: Node) -> Node:
        call, dim = self._call, int(not reader.is_a)
        arguments = {"index": self._stored.targets, "rows": self._by_token(reader)}
        arguments["scales"] = call(aten.mul.Tensor, self._hits, reader.factor)
        matrix = _transposed(call, product) if dim else product
        whole = call(operator.getitem, call(_IN_PLACE, add_rows.OP, matrix=matrix, **arguments), 1)
        whole = _transposed(call, whole) if dim else whole
        if self._vocabulary % _UNIT:
            whole = call(aten.slice.Tensor, whole, dim, 0, self._vocabulary)
            whole = call(aten.clone.default, whole, memory_format=torch.contiguous_format)
        return call(aten.reshape.default, whole, [*shape_of(value_of(reader.node))])


def _rewrite(found: PickedSoftmax, saved: Overhead) -> None:
    graph, gather = found.head.graph, found.gather
    with graph.inserting_before(gather):
        call = functools.partial(add_call, graph, found.head)
        stored = _forward(call, found)
        picked = _cast(call, stored.log_probabilities, value_of(gather).dtype)
        gather.replace_all_uses_with(call(aten.reshape.default, picked, [*shape_of(value_of(gather))]))
    savings.note(stored.totals, "A head stores exponentials, which its backward GEMMs read as they are", saved)

    # In this order, the scaled input is freed before the input's gradient is made.
    last = next(node for node in reversed(graph.nodes) if any(node is reader.node for reader in found.readers))
    with graph.inserting_before(last):
        backward = _Backward(functools.partial(add_call, graph, last), found, stored)
        products = {reader: backward.over_tokens(reader) for reader in found.readers if reader.is_over_tokens}
        results = {reader: backward.over_vocabulary(reader) for reader in found.readers if not reader.is_over_tokens}
        results |= {reader: backward.with_targets(reader, product) for reader, product in products.items()}
    for reader, result in results.items():
        reader.node.replace_all_uses_with(result)


def store_exponentials(graph: Graph) -> None:
    """It leaves the graph out of order, and with unused nodes. fp16 has too little range."""
    for head in [node for node in graph.nodes if node.target in HEADS and not node.kwargs]:
        logits = value_of(head)
        if logits.dtype is not torch.bfloat16 or not isinstance(shape_of(logits)[1], int) or "recompute" in head.meta:
            continue
        with contextlib.suppress(UnsupportedError):
            saved = 2 * bytes_of(logits) - _NARROW_PASSES * bytes_of(value_of(operands(head)[0]))
            if bytes_of(logits) >= _LEAST_BYTES and 2 * saved >= bytes_of(logits):
                _rewrite(PickedSoftmax.of(head), Overhead(saved))
