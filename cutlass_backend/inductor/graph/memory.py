"""An estimate of the memory that is in use at each position of a graph, if Inductor compiles it alone."""

import itertools
import operator
from collections.abc import Sequence, Set

from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of


class MemoryProfile:
    """`stored` are the nodes that have memory of their own. The graph's inputs stay for the whole of it."""

    def __init__(self, nodes: Sequence[Node], stored: Set[Node]) -> None:
        position = {node: index for index, node in enumerate(nodes)}
        self._spans: dict[Node, range] = {}
        last_read: dict[Node, int] = {}
        change = [0] * (len(nodes) + 1)
        for node in reversed(nodes):
            reads = (position[user] if user in stored else last_read[user] for user in node.users)
            last_read[node] = max(reads, default=position[node])
            if node in stored and node.op != "output":
                span = range(len(nodes)) if node.op == "placeholder" else range(position[node], last_read[node] + 1)
                self._spans[node] = span
                change[span.start] += bytes_of(value_of(node))
                change[span.stop] -= bytes_of(value_of(node))
        self.live_bytes = list(itertools.accumulate(change))
        self.peak_bytes = max(self.live_bytes)

    def is_live(self, node: Node, position: int) -> bool:
        """Whether `live_bytes` counts the node at this position."""
        owner = node.all_input_nodes[0] if node.target is operator.getitem else node
        return position in self._spans.get(owner, ())
