"""What Inductor would do with each node of a graph. It is worked out once, in linear time."""

import itertools
import operator
from collections.abc import Container, Hashable, Sequence

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.amax_scaling import scaled_both_ways, scalings_in
from cutlass_backend.inductor.aten.gemms import GEMM_OPS
from cutlass_backend.inductor.aten.views import base, is_view, readers
from cutlass_backend.inductor.compat import HigherOrderOperator, OpOverload, lowering, schema_of
from cutlass_backend.inductor.graph import at_once
from cutlass_backend.inductor.graph.memory import MemoryProfile
from cutlass_backend.inductor.graph.strides import StrideFreedom

aten = torch.ops.aten

_LIBRARY_CALLS = (*GEMM_OPS, aten.convolution.default, aten.convolution_backward.default)
# Inductor adds these to its set of fallbacks when it first meets an odd case of one. A plan must not depend on that.
_SELDOM_FALL_BACK = (
    *(aten.cat.default, aten.embedding.default, aten.view.dtype),
    *(aten.select_scatter.default, aten.slice_scatter.default),
)
_WRITING_CALLS = ("auto_functionalized", "triton_kernel_wrapper")
_PURE_CALLS = {
    *("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional", "invoke_subgraph"),
    *("flex_attention", "flex_attention_backward", "cond", "while_loop", "scan", "associative_scan"),
    *("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"),
}


def is_generated(node: Node) -> bool:
    """Whether Inductor writes the node's code itself, and so can fuse pointwise work into it."""
    target = node.target
    if target is operator.getitem:
        return isinstance(node.args[0], Node) and is_generated(node.args[0])
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "prims")
        and target in lowering.lowerings
        and (target not in lowering.fallbacks or target in _SELDOM_FALL_BACK)
        and target not in _LIBRARY_CALLS
    )


def wants_eager(node: Node) -> bool:
    """Whether the node has been marked to run as ATen's own kernel."""
    return bool(node.meta.get("should_fallback") or (node.meta.get("custom") or {}).get("fallback_to_eager"))


def _is_barrier(node: Node) -> bool:
    """Whether the node may write to existing memory, synchronise streams, or change how memory is allocated."""
    if schema := schema_of(node):
        return schema.is_mutable or schema.name.startswith(("streams::", "mempool::"))
    return isinstance(node.target, HigherOrderOperator) and (node.is_impure() or node.target.name() not in _PURE_CALLS)


def _may_overwrite(node: Node) -> bool:
    """Whether the node is a custom op or a user's kernel that may write to its arguments."""
    if schema := schema_of(node):
        return schema.is_mutable and not is_generated(node)
    return isinstance(node.target, HigherOrderOperator) and node.target.name().startswith(_WRITING_CALLS)


def _overwritten_by(node: Node) -> list[Node]:
    """All of its arguments, unless the op is one of ours, whose schema can be trusted."""
    op = node.args[0] if node.target is torch.ops.higher_order.auto_functionalized else None
    if not isinstance(op, OpOverload) or op.namespace != "cutlass_backend":
        return node.all_input_nodes
    names = [each.name for each in op._schema.arguments if each.is_write]
    return [x for name in names if isinstance(x := node.kwargs[name], Node)]


def _outlive_their_sources(nodes: Sequence[Node]) -> set[Node]:
    """The generated nodes that are computed from a tensor which a later op may overwrite."""
    overwritten = {base(x): at for at, node in enumerate(nodes) if _may_overwrite(node) for x in _overwritten_by(node)}
    deadlines: dict[Node, int] = {}
    for at, node in enumerate(nodes if overwritten else ()):
        if is_generated(node) and not is_view(node):
            sources = [*map(base, node.all_input_nodes)]
            deadline = max((each.get(x, 0) for each in (overwritten, deadlines) for x in sources), default=0)
            if deadline > at:
                deadlines[node] = deadline
    return set(deadlines)


def _context(node: Node) -> tuple[object, ...]:
    """The stream and the memory pool that the user's code chose for the node, and whether it must run eagerly."""
    custom = node.meta.get("custom") or {}
    return (*map(custom.get, ("stream", "mempool", "mempool_device")), wants_eager(node))


def segments(nodes: Sequence[Node]) -> dict[Node, Hashable]:
    """Work is fused only within a segment: with no barrier in between, on one stream, and in one memory pool."""
    barriers = itertools.accumulate(map(_is_barrier, nodes))
    return {node: (count, _context(node)) for node, count in zip(nodes, barriers, strict=True)}


class GraphInfo:
    """Facts about the graph, and a record of what the regions that were matched so far have taken from it."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(nodes)}
        self.segment = segments(nodes)
        self._effects = [*itertools.accumulate(_is_barrier(x) and x.target is not aten.copy_.default for x in nodes)]
        self.claimed: set[Node] = set()  # the nodes that belong to a region
        self.absorbed: set[Node] = set()  # those that a region computes again from their inputs
        self.reserved: set[Node] = set()  # those of the norms that a later GEMM may apply, which no epilogue takes
        # A fused call may run sooner or later than the nodes that it replaces. These are the bounds for each node.
        self.earliest, self.latest = dict[Node, float](self.position), dict[Node, float](self.position)
        self.earliest_unfused = dict(self.earliest)  # if it stays with Inductor, and is only hoisted for other calls
        self.strides = StrideFreedom(nodes)
        # Torch 2.11 to 2.14 compute such a node after the write, and so wrongly, unless a GEMM has had it stored.
        self.outlive_their_sources = _outlive_their_sources(nodes)
        self.computed_once = set(scaled_both_ways(scalings_in(nodes)))  # lower/quantising.py has them stored
        self.computed_once.update(filter(at_once.is_required, nodes))
        owners = (node for node in nodes if not is_view(node) and node.target is not operator.getitem)
        self.memory = MemoryProfile(nodes, stored={node for node in owners if self.is_stored(node)})

    def is_undisturbed(self, first: Node, last: Node) -> bool:
        """Whether the nodes are on one stream, and the only barriers between them are copies into inputs."""
        before, after = (self._effects[self.position[node]] for node in (first, last))
        return before == after and _context(first) == _context(last)

    def can_fuse_producers(self, node: Node) -> bool:
        """Whether the node is in a kernel of Inductor's, which could compute its pointwise inputs at no cost."""
        return is_generated(node) and node not in self.claimed

    def is_stored(self, node: Node, apart_from: Container[Node] = ()) -> bool:
        """Whether the node's value will be in memory, whatever we do for the readers in `apart_from`."""
        source = base(node)
        if not is_generated(source) or source.target is aten.index_put.default or source in self.computed_once:
            return True
        return not all(reader in apart_from or self.can_fuse_producers(reader) for reader in readers(source))
