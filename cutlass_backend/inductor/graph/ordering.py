"""Sorts a graph after fused calls have been added. Only ops that are known to have no effect may move.

Everything else keeps its order: collectives, random ops, mutations, and whatever we know nothing about.
"""

from collections.abc import Callable, Container, Iterable, Iterator

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten import dropout, pointwise
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, value_of
from cutlass_backend.inductor.aten.views import is_view
from cutlass_backend.inductor.compat import OperatorBase

aten = torch.ops.aten

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def is_movable(node: Node) -> bool:
    """Whether the node is cheap and has no effect, so that it may run as soon as its inputs have."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if isinstance(value_of(node), SYMBOLIC):  # arithmetic on sizes is plain Python
        return node.target in _SIZE_QUERIES or not isinstance(node.target, OperatorBase)
    is_constant = pointwise.constant_of(node) is not None
    return is_view(node) or pointwise.is_pointwise(node) or is_constant or dropout.draws_from_a_seed(node)


def inputs_first(nodes: Iterable[Node], follow: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each of `nodes` in turn, after those of its ancestors that have not come yet. `follow` picks the ancestors."""
    done: set[Node] = set()
    for root in nodes:
        stack = [root]
        while stack:
            waiting = [source for source in stack[-1].all_input_nodes if source not in done and follow(source)]
            if waiting:
                stack += reversed(waiting)
            elif (node := stack.pop()) not in done:
                done.add(node)
                yield node


def sort(graph: Graph, added: Container[Node]) -> None:
    """An added node waits for its last immovable ancestor, and its movable inputs are hoisted to it."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_fixed: dict[Node, int] = {}  # the position of the last immovable node among a node and its ancestors
    for node in inputs_first(position):
        last_fixed[node] = max((last_fixed[source] for source in node.all_input_nodes), default=-1)
        if node not in added and not is_movable(node):
            assert last_fixed[node] < position[node], f"{node} would have to wait for a later op"
            last_fixed[node] = position[node]
    previous = None
    for node in list(inputs_first(sorted(position, key=lambda node: max(position[node], last_fixed[node] + 0.5)))):
        if previous is not None and node.prev is not previous:
            previous.append(node)
        previous = node
