"""Which tensors of a graph may be given other strides than eager's, without anything being able to tell.

Only the ops that are listed here are trusted. Any other may look at memory, as `as_strided` and `view(dtype)` do, or
write to it, or hand it on to the caller.
"""

import operator
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import op_of
from cutlass_backend.inductor.aten.symbolic import bytes_of, layout_at, value_of
from cutlass_backend.inductor.aten.views import base, is_indexing_view
from cutlass_backend.inductor.compat import OpOverload, inductor_prims, schema_of

aten, prims = torch.ops.aten, torch.ops.prims

# Ops that read elements by their indices, and write new memory in an order of their own...
_ORDER_ENDS = {
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin),
    *(aten.var, aten.var_mean, aten.any, aten.gather, aten.embedding, aten.sym_size, aten.sym_numel),
    inductor_prims.prepare_softmax_online.overloadpacket,
}
# ...or in the order of what they read. Every op that is tagged as pointwise does so too.
_ORDER_FOLLOWS = {
    *(prims.convert_element_type, aten._to_copy, aten.clone, prims.fma, aten.glu, aten.cat, aten.constant_pad_nd),
    *(aten.index, aten.cumsum, prims.rev, aten.sort, aten.topk, aten.convolution, aten.convolution_backward),
}


def _packet(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _ends_order(node: Node) -> bool:
    return _packet(node) in _ORDER_ENDS or bool((op := op_of(node)) and op.takes_any_strides)


def makes_new_tensor(node: Node) -> bool:
    """Whether the node is known to read by index, and to leave its result in memory of its own."""
    schema, tags = schema_of(node), node.target.tags if isinstance(node.target, OpOverload) else ()
    is_pointwise = schema and schema.name.startswith("aten::") and torch.Tag.pointwise in tags and not schema.is_mutable
    return bool(is_pointwise) or _packet(node) in _ORDER_FOLLOWS or _ends_order(node)


def _long_strides(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and the size of each dimension that is longer than 1."""
    layout = layout_at(tensor)
    return [(stride, size) for stride, size in zip(layout.strides, layout.shape, strict=True) if size > 1]


def _is_row_major(tensor: Tensor) -> bool:
    strides = [stride for stride, _ in _long_strides(tensor) if stride]
    return strides == sorted(strides, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(_long_strides(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


def _only_saved(output: Node) -> set[Node]:
    """The graph's outputs that the caller never sees, because they are saved for the backward graph."""
    results, visible = output.args[0], output.meta.get("user_visible_output_idxs")
    if visible is None or not isinstance(results, list | tuple):
        return set()
    return set(output.all_input_nodes).difference(results[index] for index in visible)


class StrideFreedom:
    """`paddable` tensors may have gaps after their rows, and `reorderable` ones may have any strides at all.

    An op's result often takes its order from the op's inputs, so a new order concerns everything downstream.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.paddable: set[Node] = set()
        self.reorderable: set[Node] = set()
        self._saved = _only_saved(nodes[-1])
        visible = Counter(base(node) for node in nodes[-1].all_input_nodes if node not in self._saved)
        self._aliased_outputs = {node for node, views in visible.items() if views > 1}
        for node in reversed(nodes):
            if all(map(self._takes_any_order, node.users)):
                self.reorderable.add(node)
            try:
                if all(self._takes_padding(user, node) for user in node.users):
                    self.paddable.add(node)
            except UnsupportedError:  # a size depends on the data
                continue

    def allows(self, node: Node, transposed: bool) -> bool:
        return node in (self.reorderable if transposed else self.paddable)

    def holds_aliases_together(self, operand: Node) -> bool:
        """Whether several outputs share the operand's memory only because `mm` makes Inductor keep eager's strides.

        Without it Inductor would make the tensor contiguous, and copy it for each of those outputs.
        """
        source = base(operand)
        return source in self._aliased_outputs and makes_new_tensor(source) and not _is_row_major(value_of(source))

    def _takes_any_order(self, user: Node) -> bool:
        passes_it_on = user.target is operator.getitem or is_indexing_view(user) or makes_new_tensor(user)
        return _ends_order(user) or (passes_it_on and user in self.reorderable)

    def _takes_padding(self, user: Node, node: Node) -> bool:
        value = value_of(node)
        if user.op == "output":  # the backward graph can undo the padding only if all of the memory is saved
            return node in self._saved and isinstance(value, Tensor) and is_dense(value) and is_whole(node)
        if _packet(user) is aten.reshape and not _is_row_major(value):  # padding may turn it into a row-major copy
            return user in self.reorderable
        return user in self.paddable if is_indexing_view(user) else makes_new_tensor(user)


def is_whole(view: Node) -> bool:
    """Whether the view shows as much memory as the tensor that it is a view of."""
    return bytes_of(value_of(base(view))) == bytes_of(value_of(view))
