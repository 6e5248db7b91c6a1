"""ATen's views: nodes that show another node's memory."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import named_arguments
from cutlass_backend.inductor.compat import OpOverload

aten = torch.ops.aten

# Views that keep the order of elements. An expand is one only if it keeps their number too.
RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.expand.default,
    aten.alias.default,
)
PLAIN_RESHAPES = tuple(op for op in RESHAPES if op is not aten.expand.default)

_INDEXING_VIEWS = {
    *(aten.reshape, aten.permute, aten.t, aten.transpose, aten.expand, aten.squeeze, aten.unsqueeze, aten.alias),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
}


def _op(node: Node) -> object:
    """The node's op, or for one piece of a split, the split's."""
    while node.target is operator.getitem and isinstance(node.args[0], Node):
        node = node.args[0]
    return node.target


def is_given(node: Node) -> bool:
    """Whether its memory outlives a call: it is an input, or a constant, as a weight is under AOTInductor."""
    return node.op in ("placeholder", "get_attr")


def is_view(node: Node) -> bool:
    return isinstance(op := _op(node), OpOverload) and op.is_view


def is_indexing_view(node: Node) -> bool:
    """Whether the view picks elements by their indices, and so means the same for any strides of its source."""
    return getattr(_op(node), "overloadpacket", None) in _INDEXING_VIEWS


def is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and list(named_arguments(node)["dims"]) == [1, 0]


def base(node: Node) -> Node:
    """The node whose memory `node` is a view of."""
    while is_view(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def with_views(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and every view of them, direct or not."""
    found = list(nodes)
    for each in found:  # it grows as it is walked
        found += filter(is_view, each.users)
    return found


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read `node`, directly or through views."""
    stack = [iter(node.users)]
    while stack:
        if (user := next(stack[-1], None)) is None:
            stack.pop()
        elif is_view(user):
            stack.append(iter(user.users))
        else:
            yield user
