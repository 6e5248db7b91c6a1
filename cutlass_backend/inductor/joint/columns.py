"""Repeats the work on a head's logits for only some of their columns."""

import abc
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import operands, side_inputs
from cutlass_backend.inductor.aten.pointwise import constant_of
from cutlass_backend.inductor.aten.symbolic import same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_transpose
from cutlass_backend.inductor.graph import ordering
from cutlass_backend.inductor.graph.edits import add_call, recompute
from cutlass_backend.inductor.joint.logits import Logits, is_one_hot

aten, prims = torch.ops.aten, torch.ops.prims

Call = Callable[..., Node]  # adds a node to the graph


def as_column(call: Call, node: Node) -> Node:
    return call(aten.reshape.default, node, [-1, 1])


class Columns(abc.ABC):
    """The wide tensors at some of their columns, each as a matrix that broadcasts against the others."""

    def __init__(self, logits: Logits) -> None:
        self.logits, self._made = logits, dict[Node, Node]()

    def of(self, node: Node) -> Node:
        wide, graph = self.logits.wide, node.graph
        for each in ordering.inputs_first([node], follow=lambda x: x in wide and x not in self._made):
            if each not in self._made:
                self._made[each] = self._make(each, functools.partial(add_call, graph, each))
        return self._made[node]

    def _make(self, node: Node, call: Call) -> Node:
        if node is self.logits.head:
            return self._of_head(call)
        if is_one_hot(node):
            hit = call(aten.eq.Tensor, self.indices(call), as_column(call, node.all_input_nodes[1]))
            value = node.args[3]
            like = {"dtype": value_of(node).dtype, "device": value_of(node).device}
            hot = as_column(call, value) if isinstance(value, Node) else call(aten.full.default, [], value, **like)
            return call(aten.where.self, hit, hot, call(aten.full.default, [], 0, **like))
        if node.target in RESHAPES or is_transpose(node):
            source = self._made[node.all_input_nodes[0]]
            return call(aten.permute.default, source, [1, 0]) if is_transpose(node) else source
        args = torch.fx.map_arg(node.args, lambda x: self._made.get(x) or self._beside(x, node, call))
        assert callable(node.target)
        return call(node.target, *args, **node.kwargs)

    def _beside(self, node: Node, reader: Node, call: Call) -> Node:
        """An input of a wide op that is not among the wide tensors itself."""
        value = value_of(node)
        if not isinstance(value, Tensor) or not value.dim():
            return node
        if (number := constant_of(node)) is not None:
            return call(aten.full.default, [1, 1], number, dtype=value.dtype, device=value.device)
        if node.target is aten.expand.default and value_of(node.args[0]).dim() == value.dim():
            return self._beside(node.all_input_nodes[0], reader, call)
        *rows, width = shape_of(value)
        if math.prod(rows) != 1 and not same_shape(rows, shape_of(value_of(reader))[:-1]):
            raise UnsupportedError("a tensor is broadcast along some of its rows")
        matrix = call(aten.reshape.default, node, [-1, width])
        return matrix if width == 1 else self._selected(matrix, call)

    @abc.abstractmethod
    def _of_head(self, call: Call) -> Node: ...

    @abc.abstractmethod
    def indices(self, call: Call) -> Node:
        """The numbers of the columns."""

    @abc.abstractmethod
    def _selected(self, matrix: Node, call: Call) -> Node:
        """The columns of a matrix that is as wide as the vocabulary."""


class Chunk(Columns):
    def __init__(self, logits: Logits, start: int, stop: int) -> None:
        super().__init__(logits)
        self.start, self.stop = start, stop

    def _make(self, node: Node, call: Call) -> Node:
        recompute([made := super()._make(node, call)])
        return made

    def _of_head(self, call: Call) -> Node:
        (x, w), head = operands(self.logits.head), self.logits.head
        biases = [self._beside(bias, head, call) for bias in side_inputs(head)]
        assert callable(head.target)
        return call(head.target, *biases, x, self._selected(w, call), **head.kwargs)

    def indices(self, call: Call) -> Node:
        options = {"dtype": torch.int64, "device": value_of(self.logits.head).device, "requires_grad": False}
        return call(prims.iota.default, self.stop - self.start, start=self.start, step=1, **options)

    def _selected(self, matrix: Node, call: Call) -> Node:
        return call(aten.slice.Tensor, matrix, 1, self.start, self.stop)


class Target(Columns):
    """One column for each row."""

    def __init__(self, logits: Logits, index: Node) -> None:
        super().__init__(logits)
        self._index = index

    def _of_head(self, call: Call) -> Node:
        (x, w), head = operands(self.logits.head), self.logits.head
        picked = call(
            aten.index.Tensor, call(aten.permute.default, w, [1, 0]), [call(aten.reshape.default, self._index, [-1])]
        )
        x, picked = (call(prims.convert_element_type.default, each, torch.float32) for each in (x, picked))
        logit = call(aten.sum.dim_IntList, call(aten.mul.Tensor, x, picked), [1], True)
        for bias in side_inputs(head):
            logit = call(aten.add.Tensor, logit, self._beside(bias, head, call))
        # Inductor would skip a plain cast. But the logit must be the one that the chunk's statistics have.
        return _rounded(call, logit, value_of(head).dtype)

    def indices(self, call: Call) -> Node:
        return as_column(call, self._index)

    def _selected(self, matrix: Node, call: Call) -> Node:
        if shape_of(value_of(matrix))[0] == 1:
            return call(aten.index.Tensor, call(aten.reshape.default, matrix, [-1]), [self.indices(call)])
        return call(aten.gather.default, matrix, 1, self.indices(call))


class Elsewhere(Columns):
    """Any column that no one-hot picks. It raises UnsupportedError for a tensor that differs among those."""

    def _of_head(self, call: Call) -> Node:
        raise UnsupportedError("it differs from column to column")

    def indices(self, call: Call) -> Node:
        return call(aten.full.default, [1, 1], -1, dtype=torch.int64, device=value_of(self.logits.head).device)

    def _selected(self, matrix: Node, call: Call) -> Node:
        return self._of_head(call)


def _rounded(call: Call, value: Node, dtype: torch.dtype) -> Node:
    if dtype is torch.float32:
        return value
    bits = call(aten.view.dtype, call(prims.convert_element_type.default, value, dtype), torch.int16)
    return call(aten.view.dtype, call(aten.bitwise_or.Scalar, bits, 0), dtype)
