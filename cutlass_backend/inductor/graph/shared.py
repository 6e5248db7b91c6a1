"""Pointwise results that Inductor is to compute once for all of their readers."""

from torch.fx import Graph, Node

from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.graph_info import is_generated
from cutlass_backend.inductor.ops import stored

_KEY = "cutlass_backend_shared"


def store(node: Node, alone: bool = False) -> Node:
    """Gives the node's readers a stored copy of it, and returns that."""
    users = set(node.users)
    with node.graph.inserting_after(node):
        copy = add_call(node.graph, node, stored.OP, node, alone)
    node.replace_all_uses_with(copy, users.__contains__)
    return copy


def require(node: Node) -> None:
    """For a node that an epilogue should take. A copy made now would hide it from the matcher."""
    node.meta[_KEY] = True


def store_the_required(graph: Graph) -> None:
    for node in [node for node in graph.nodes if _KEY in node.meta and is_generated(node)]:
        store(node)
