"""Computes a head and its loss in chunks of the vocabulary, so that the logits never exist whole.

The forward graph keeps only each chunk's statistics, and takes the target's logit from one row of the weights. The
backward graph computes each chunk again.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.errors import UnsupportedError, warn_once
from cutlass_backend.inductor.aten.symbolic import same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import is_transpose
from cutlass_backend.inductor.graph import at_once, ordering
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.joint.columns import Call, Chunk, Elsewhere, Target, as_column
from cutlass_backend.inductor.joint.logits import HEADS, Logits, is_gather, is_one_hot, is_row_reduction
from cutlass_backend.inductor.ops import wide_mm

aten, prims = torch.ops.aten, torch.ops.prims

_CHUNKS, _UNIT = 12, 256  # a chunk is a multiple of a tile's columns


def _sizes(node: Node) -> list[int]:
    """For a reshape. At most one is dynamic."""
    return [size if isinstance(size, int) else -1 for size in shape_of(value_of(node))]


def _less_a_column(node: Node, logits: Logits) -> tuple[Node, Node] | None:
    """The wide tensor and the other one, if the node is their difference, and the other has a value for each row."""
    if node.target is not aten.sub.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    wide, column = node.all_input_nodes
    is_column = isinstance(value_of(column), Tensor) and same_shape(
        shape_of(value_of(column)), (*shape_of(value_of(node))[:-1], 1)
    )
    is_alike = is_column and {value_of(x).dtype for x in (wide, column)} == {torch.float32}
    return (wide, column) if is_alike and wide in logits.wide else None


class _End:
    """One reader of the wide tensors. `take` does its work for a chunk, and `finish` combines that."""

    def __init__(self, node: Node, logits: Logits) -> None:
        self.node, self._logits, self._parts = node, logits, list[Any]()
        self._call: Call = functools.partial(add_call, node.graph, node)
        self._source = next(x for x in node.all_input_nodes if x in logits.wide)
        # A sum must not wait for the whole row's statistics, or each chunk would have to wait in memory too.
        self._subtracted: list[Node] = []
        self._shift: Node | None = None
        if node.target is aten.sum.dim_IntList and is_row_reduction(node):
            if self._source.target is aten.exp.default and (
                both := _less_a_column(self._source.all_input_nodes[0], logits)
            ):
                self._source, self._shift = both
            while not self._shift and (both := _less_a_column(self._source, logits)):
                self._source, self._subtracted = both[0], [*self._subtracted, both[1]]

    def take(self, chunk: Chunk) -> None:
        node, call, values = self.node, self._call, chunk.of(self._source)
        if self._shift:
            largest = call(aten.amax.default, values, [1], True)
            weights = call(aten.exp.default, call(aten.sub.Tensor, values, largest))
            self._parts.append((largest, call(aten.sum.dim_IntList, weights, [1], True)))
        elif node.target is not aten.mm.default:
            assert callable(node.target)
            self._parts.append(call(node.target, values, [1 if is_row_reduction(node) else 0], True))
        elif self._sums_over_vocabulary:
            weights = call(aten.slice.Tensor, node.args[1], 0, chunk.start, chunk.stop)
            # Rounding each term to 16 bits would add as much error as rounding the sum does.
            product = wide_mm.OP if value_of(node).element_size() == 2 else aten.mm.default
            self._parts = [self._accumulated(call(product, values, weights))]
        else:
            block = call(aten.mm.default, *(values if x is self._source else x for x in node.args))
            self._parts = [self._with_block(block, chunk)]

    def _accumulated(self, term: Node) -> Node:
        """At once: Inductor would keep all the terms, to add them in one pass."""
        if not self._parts:
            return term
        total = self._call(aten.add.Tensor, self._parts[0], term)
        at_once.require(total)
        return total

    def _with_block(self, block: Node, chunk: Chunk) -> Node:
        """Inductor does this in place, where for a `cat` it would keep all the blocks until the end."""
        call, value = self._call, value_of(self.node)
        whole = self._parts or [
            call(aten.empty.memory_format, _sizes(self.node), dtype=value.dtype, device=value.device)
        ]
        indices = [None] * (self.node.args[1] is self._source) + [chunk.indices(call)]
        return call(aten.index_put.default, *whole, indices, block)

    @property
    def _sums_over_vocabulary(self) -> bool:
        return self.node.args[0] is self._source and not is_transpose(self._source)

    def finish(self) -> Node:
        node, call = self.node, self._call
        if node.target is aten.mm.default:
            return call(prims.convert_element_type.default, self._parts[0], value_of(node).dtype)
        if not is_row_reduction(node):
            return call(aten.reshape.default, call(aten.cat.default, self._parts, 1), _sizes(node))
        combine = aten.maximum.default if node.target is aten.amax.default else aten.add.Tensor
        total = functools.reduce(functools.partial(call, combine), map(self._rescaled, self._parts))
        for column in self._subtracted:
            total = call(
                aten.sub.Tensor,
                total,
                call(aten.mul.Tensor, as_column(call, column), shape_of(value_of(self._source))[-1]),
            )
        return call(aten.reshape.default, total, _sizes(node))

    def _rescaled(self, part: Any) -> Node:
        """A chunk that is all -inf has NaN for a sum, and adds nothing unless the whole row is so."""
        if not self._shift:
            return part  # type: ignore[no-any-return]
        call, (largest, total) = self._call, part
        factor = call(aten.exp.default, call(aten.sub.Tensor, largest, as_column(call, self._shift)))
        return call(
            aten.where.self, call(aten.eq.Scalar, largest, -math.inf), factor, call(aten.mul.Tensor, total, factor)
        )


def _without_chunks(node: Node, logits: Logits) -> Node | None:
    """The value of a gather, or of a row sum in which only the target's term differs from the others."""
    source, call = node.all_input_nodes[0], functools.partial(add_call, node.graph, node)
    if is_gather(node):
        return call(aten.reshape.default, Target(logits, node.all_input_nodes[1]).of(source), _sizes(node))
    if node.target is aten.sum.dim_IntList and is_row_reduction(node):
        sources = set(ordering.inputs_first([source], follow=logits.wide.__contains__))
        indices = {each.all_input_nodes[1] for each in sources if is_one_hot(each)}
        if len(indices) == 1 and logits.head not in sources:
            with contextlib.suppress(UnsupportedError):
                others = call(aten.mul.Tensor, Elsewhere(logits).of(source), shape_of(value_of(source))[-1] - 1)
                total = call(aten.add.Tensor, Target(logits, *indices).of(source), others)
                return call(aten.reshape.default, total, _sizes(node))
    return None


def _replacements(logits: Logits, chunks: Sequence[Chunk]) -> dict[Node, Node]:
    """The forward pass's readers take each chunk in turn, and then so do those of the backward pass."""
    graph, replaced = logits.head.graph, dict[Node, Node]()
    for node in logits.ends:
        with graph.inserting_before(node):
            replaced |= {node: value} if (value := _without_chunks(node, logits)) else {}
    others = [node for node in logits.ends if node not in replaced]
    for _, phase in itertools.groupby(others, lambda node: node.meta.get("partitioner_tag")):
        ends = [_End(node, logits) for node in phase]
        with graph.inserting_before(ends[-1].node):
            for chunk, end in itertools.product(chunks, ends):
                end.take(chunk)
            replaced |= {end.node: end.finish() for end in ends}
    return replaced


def compute_losses_in_chunks(graph: Graph) -> None:
    """It leaves the graph out of order, and with unused nodes."""
    for head in [node for node in graph.nodes if node.target in HEADS and not node.kwargs]:
        try:
            if not (logits := Logits.of(head)) or (vocabulary := shape_of(value_of(head))[1]) <= _UNIT:
                continue
            width = _UNIT * math.ceil(vocabulary / _CHUNKS / _UNIT)
            chunks = [Chunk(logits, start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
            for node, replacement in _replacements(logits, chunks).items():
                node.replace_all_uses_with(replacement)
        except UnsupportedError as error:
            warn_once(f'loss_memory="low" has no effect on a loss, because {error}')
