"""What Inductor would do with each node of a graph, worked out once, in linear time."""

import itertools
import operator
from collections.abc import Container, Iterator

import torch
from torch._inductor import lowering
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.gemms import GEMMS
from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.graph.strides import StrideFreedom

aten = torch.ops.aten

_LIBRARY_CALLS = (*GEMMS, aten.convolution.default, aten.convolution_backward.default)
_PURE_CALLS = {
    *("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional", "invoke_subgraph"),
    *("flex_attention", "flex_attention_backward", "cond", "while_loop", "scan", "associative_scan"),
    *("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"),
}
_PLACEMENT_KEYS = ("stream", "mempool", "mempool_device")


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
    stack = [iter(node.users)]
    while stack:
        if (user := next(stack[-1], None)) is None:
            stack.pop()
        elif is_view(user):
            stack.append(iter(user.users))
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


def _is_barrier(node: Node) -> bool:
    """Whether the node may write to existing memory, synchronise streams, or change how memory is allocated."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable or target.namespace in ("streams", "mempool")
    return isinstance(target, torch._ops.HigherOrderOperator) and (node.is_impure() or target.name() not in _PURE_CALLS)


def _placement(node: Node) -> tuple[object, ...]:
    """The stream and the memory pool that the user's code chose for the node, and whether it must run eagerly."""
    custom = node.meta.get("custom") or {}
    return (*map(custom.get, _PLACEMENT_KEYS), wants_eager(node))


def wants_eager(node: Node) -> bool:
    """Whether the node has been marked to run as ATen's own kernel."""
    return bool(node.meta.get("should_fallback") or (node.meta.get("custom") or {}).get("fallback_to_eager"))


class GraphInfo:
    """`claimed` grows as regions are matched. Work can move neither to another segment nor out of a claimed node.

    Two nodes are in the same segment if no barrier lies between them, and they use the same stream and memory pool.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(nodes)}
        barriers = itertools.accumulate(map(_is_barrier, nodes))
        self.segment = {node: (count, _placement(node)) for node, count in zip(nodes, barriers, strict=True)}
        self.strides = StrideFreedom(nodes)
        self.claimed: set[Node] = set()
        # A fused call may run sooner or later than the nodes that it replaces. These bound both cases.
        self.earliest, self.latest = dict(self.position), dict(self.position)
        owners = (node for node in nodes if not is_view(node) and node.target is not operator.getitem)
        self._stored = {node for node in owners if self.is_stored(node)}
        self._needed_until: dict[Node, int] = {}
        self.live_bytes = self._live_bytes(nodes)
        self.peak_bytes = max(self.live_bytes)

    def can_fuse_producers(self, node: Node) -> bool:
        """Whether the node is part of a kernel that could do pointwise work on its inputs at no cost."""
        return is_generated(node) and node not in self.claimed

    def is_stored(self, node: Node, apart_from: Container[Node] = ()) -> bool:
        """Whether the node's value will be in memory whatever we do for the readers in `apart_from`."""
        source = base(node)
        if not is_generated(source):
            return True
        return not all(reader in apart_from or self.can_fuse_producers(reader) for reader in readers(source))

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
