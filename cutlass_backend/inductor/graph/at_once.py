"""Pointwise nodes that must be computed where they stand, so that their inputs can be freed.

An epilogue does so anyway. Any that no epilogue takes runs as ATen's own kernel.
"""

from torch.fx import Graph, Node

_KEY = "cutlass_backend_at_once"


def require(node: Node) -> None:
    node.meta[_KEY] = True


def is_required(node: Node) -> bool:
    return _KEY in node.meta


def leave_to_aten(graph: Graph) -> None:
    for node in filter(is_required, graph.nodes):
        node.meta["should_fallback"] = True
