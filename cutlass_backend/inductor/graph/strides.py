"""Which tensors of a graph may be given other strides than eager's, without anything being able to tell.

Only the ops that are listed here are trusted. Any other may look at memory, as `as_strided` and `view(dtype)` do, or
write to it, or hand it on to the caller.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import MATMULS
from cutlass_backend.inductor.aten.symbolic import bytes_of, layout_at, value_of

aten, prims = torch.ops.aten, torch.ops.prims

# Views that pick elements by their indices.
_VIEWS = {
    *(aten.reshape, aten.permute, aten.t, aten.transpose, aten.expand, aten.squeeze, aten.unsqueeze, aten.alias),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
}
# Ops that read elements by their indices, and write new memory in an order of their own...
_ORDER_ENDS = {
    *(gemm.overloadpacket for gemm in MATMULS),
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


def is_indexing_view(node: Node) -> bool:
    """Whether the node is a view that means the same for any strides of its source."""
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, Node) and _packet(source) in _VIEWS


def makes_new_tensor(node: Node) -> bool:
    """Whether the node is known to read by index, and to leave its result in memory of its own."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    is_pointwise = is_aten and torch.Tag.pointwise in node.target.tags and not node.target._schema.is_mutable  # type: ignore[union-attr]
    return is_pointwise or _packet(node) in _ORDER_FOLLOWS or _packet(node) in _ORDER_ENDS


def _long_strides(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and the size of each dimension that is longer than 1."""
    layout = layout_at(tensor)
    return [(stride, size) for stride, size in zip(layout.strides, layout.shape, strict=True) if size > 1]


def _is_row_major(tensor: Tensor) -> bool:
    strides = [stride for stride, _ in _long_strides(tensor) if stride]
    return strides == sorted(strides, reverse=True)


def _is_dense(tensor: Tensor) -> bool:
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

    def _takes_any_order(self, user: Node) -> bool:
        passes_it_on = user.target is operator.getitem or is_indexing_view(user) or makes_new_tensor(user)
        return _packet(user) in _ORDER_ENDS or (passes_it_on and user in self.reorderable)

    def _takes_padding(self, user: Node, node: Node) -> bool:
        value = value_of(node)
        if user.op == "output":  # `restore_saved` can undo the padding only if all of the memory is saved
            return node in self._saved and isinstance(value, Tensor) and _is_dense(value) and _shows_all(node)
        if _packet(user) is aten.reshape and not _is_row_major(value):  # padding may turn it into a row-major copy
            return user in self.reorderable
        return user in self.paddable if is_indexing_view(user) else makes_new_tensor(user)


def _shows_all(view: Node) -> bool:
    source = view
    while is_indexing_view(source):
        source = source.all_input_nodes[0]
    return bytes_of(value_of(source)) == bytes_of(value_of(view))


def padded_inputs(nodes: Sequence[Node]) -> list[Node]:
    """The inputs of a backward graph that the forward graph saved with padding, and whose readers could tell."""
    padded = []
    for node in (node for node in nodes if node.op == "placeholder"):
        value, traced = value_of(node), node.meta.get("tensor_meta")
        if isinstance(value, Tensor) and traced and value.layout is torch.strided:
            try:
                if not _is_dense(value) and _is_dense(as_traced(node)):
                    padded.append(node)
            except UnsupportedError:
                continue
    paddable = StrideFreedom(nodes).paddable if padded else set()
    return [node for node in padded if node not in paddable]


def as_traced(placeholder: Node) -> Tensor:
    """A fake tensor with the strides that a graph's input had in eager."""
    value = value_of(placeholder)
    with value.fake_mode:
        traced: Tensor = value.new_empty_strided(value.shape, placeholder.meta["tensor_meta"].stride)
    return traced
