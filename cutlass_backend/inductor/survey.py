"""What Inductor would do with each node of a graph, worked out once, in linear time."""

import itertools
import operator
from collections.abc import Container, Iterator

import torch
from torch._inductor import lowering
from torch.fx import Graph, Node

from cutlass_backend.inductor.gemm import GEMMS
from cutlass_backend.inductor.symbolic import bytes_of, value_of

aten = torch.ops.aten

_LIBRARY_CALLS = (*GEMMS, aten.convolution.default, aten.convolution_backward.default)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:  # of a split, say
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def base(node: Node) -> Node:
    """The node whose memory `node` is a view of."""
    while is_view(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read `node`, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        else:
            yield user


def is_generated(node: Node) -> bool:
    """Whether Inductor writes the node's code itself, and so can fuse pointwise work into it."""
    target = node.target
    if target is operator.getitem:
        return isinstance(node.args[0], Node) and is_generated(node.args[0])
    return (
        isinstance(target, torch._ops.OpOverload)
        and target.namespace in ("aten", "prims")
        and target in lowering.lowerings
        and target not in lowering.fallbacks
        and target not in _LIBRARY_CALLS
    )


def _mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable or node.target.namespace == "streams"
    return node.op == "call_function" and node.is_impure() and isinstance(node.target, torch._ops.HigherOrderOperator)


class Survey:
    """`claimed` grows as regions are matched. Work can move neither across a mutation nor out of a claimed node."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(nodes)}
        self.epoch = dict(zip(nodes, itertools.accumulate(map(_mutates, nodes)), strict=True))
        self.claimed: set[Node] = set()
        # A fused call may run sooner or later than the nodes that it replaces. These bound both cases.
        self.earliest, self.latest = dict(self.position), dict(self.position)
        owners = (node for node in nodes if not is_view(node) and node.target is not operator.getitem)
        self._stored = {node for node in owners if self.is_stored(node)}
        self._needed_until: dict[Node, int] = {}
        self.live_bytes = self._live_bytes(nodes)
        self.peak_bytes = max(self.live_bytes)

    def takes_riders(self, node: Node) -> bool:
        """Whether the node is part of a kernel that could do pointwise work on its inputs at no cost."""
        return is_generated(node) and node not in self.claimed

    def is_stored(self, node: Node, apart_from: Container[Node] = ()) -> bool:
        """Whether the node's value will be in memory whatever we do for the readers in `apart_from`."""
        source = base(node)
        if not is_generated(source):
            return True
        return not all(reader in apart_from or self.takes_riders(reader) for reader in readers(source))

    def is_live(self, node: Node, now: int) -> bool:
        """Whether `live_bytes` counts the node at this position."""
        node = node.all_input_nodes[0] if node.target is operator.getitem else node
        return node.op == "placeholder" or (
            node in self._stored and self.position[node] <= now <= self._needed_until[node]
        )

    def _live_bytes(self, nodes: list[Node]) -> list[int]:
        """An estimate of the memory in use at each position. The graph's inputs stay for the whole of it."""
        change = [0] * (len(nodes) + 1)
        needed_until, stored = self._needed_until, self._stored
        for node in reversed(nodes):
            ends = (self.position[user] if user in stored else needed_until[user] for user in node.users)
            needed_until[node] = max(ends, default=self.position[node])
            if node in stored and node.op != "output":
                size = bytes_of(value_of(node))
                change[self.position[node]] += size
                change[len(nodes) if node.op == "placeholder" else needed_until[node] + 1] -= size
        return list(itertools.accumulate(change))
