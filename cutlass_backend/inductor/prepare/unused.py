"""Inductor's patterns leave unused nodes behind. They would count as readers, for which a value must be stored."""

from torch.fx import Graph

from cutlass_backend.inductor.aten.pointwise import is_pointwise


def remove_pointwise(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and is_pointwise(node):
            graph.erase_node(node)
