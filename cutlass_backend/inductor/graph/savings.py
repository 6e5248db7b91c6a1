"""What the rewrites that are not raced save. Each leaves a note on a node, and the report adds the notes up.

A note stays with its node when torch cuts the joint graph in two, so each graph finds its own.
"""

from collections import defaultdict

from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead

_KEY = "cutlass_backend_saving"


def note(node: Node, rewrite: str, saved: Overhead) -> None:
    """`rewrite` is a sentence for the report."""
    node.meta[_KEY] = (*node.meta.get(_KEY, ()), (rewrite, saved.bytes, saved.launches))


def is_noted(node: Node) -> bool:
    return _KEY in node.meta


def noted(graph: Graph) -> dict[str, list[Overhead]]:
    """For each kind of rewrite, the saving at each place where it was made."""
    found = defaultdict(list)
    for rewrite, *saved in (each for node in graph.nodes for each in node.meta.get(_KEY, ())):
        found[rewrite].append(Overhead(*saved))
    return dict(found)
