"""An estimate of the memory that is in use at each position of a graph, and of how a fused call would change it."""

import itertools
import operator
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.aten.views import is_given, readers

_ALLOWANCE = 1.02

# AOTAutograd's names for the inputs of a backward graph that its caller keeps. A `permute` is usually of a weight.
_OUTLIVE_THE_BACKWARD = ("primals", "tangents", "permute")


class Change(NamedTuple):
    """Bytes that are now in use over a span of positions. They are negative for memory that is no longer in use."""

    span: range
    bytes: int


class MemoryProfile:
    """`stored` are the nodes that have memory of their own if Inductor compiles the graph alone."""

    def __init__(self, nodes: Sequence[Node], stored: Set[Node]) -> None:
        self._position = {node: index for index, node in enumerate(nodes)}
        self._stored, self._last_read = stored, dict[Node, int]()
        for node in reversed(nodes):
            self._last_read[node] = max(map(self._read_at, node.users), default=self._position[node])
        inputs = [node for node in nodes if is_given(node)]
        is_backward = any(node.name.startswith("tangents") for node in inputs)
        self._kept = {node for node in inputs if not is_backward or node.name.startswith(_OUTLIVE_THE_BACKWARD)}

        steps = [0] * (len(nodes) + 1)
        for node in (node for node in stored if node.op != "output"):
            steps[self.lifetime(node).start] += bytes_of(value_of(node))
            steps[self.lifetime(node).stop] -= bytes_of(value_of(node))
        self._live_bytes = list(itertools.accumulate(steps))
        self._limit = max(self._live_bytes) * _ALLOWANCE

    def _read_at(self, user: Node) -> int:
        """A user that is not stored is computed again by each of its own readers."""
        return self._position[user] if user in self._stored else self._last_read[user]

    def lifetime(self, node: Node) -> range:
        """The positions at which the node has memory. There are none if its readers compute it in passing."""
        owner = node.all_input_nodes[0] if node.target is operator.getitem else node
        if owner in self._kept:
            return range(len(self._position))
        return range(self._position[owner], self._last_read[owner] + 1) if owner in self._stored else range(0)

    def last_read(self, node: Node, apart_from: Container[Node]) -> int:
        """The last position that needs the node's memory, if the nodes in `apart_from` no longer run."""
        if node in self._kept:
            return len(self._position) - 1
        return max((self._read_at(user) for user in readers(node) if user not in apart_from), default=0)

    def with_lifetime(self, node: Node, lifetime: range) -> list[Change]:
        size = bytes_of(value_of(node))
        return [Change(self.lifetime(node), -size), Change(lifetime, size)]

    def positions_over_limit(self, changes: Iterable[Change]) -> Iterator[int]:
        """Where the changes would take memory more than 2% past Inductor's own peak."""
        return (at for at, growth in _growth(changes) if self._live_bytes[at] + growth > self._limit)

    def reserve(self, changes: Iterable[Change]) -> None:
        """Counts the growth in later estimates. Freed memory is not counted, because the call may yet lose its race."""
        for position, growth in _growth(changes):
            self._live_bytes[position] += growth


def _growth(changes: Iterable[Change]) -> Iterator[tuple[int, int]]:
    """Each position at which more memory is in use than before, and by how much."""
    steps = Counter[int]()
    for span, size in changes:
        if span:
            steps[span.start] += size
            steps[span.stop] -= size
    growth = 0
    for start, stop in itertools.pairwise(sorted(steps)):
        growth += steps[start]
        if growth > 0:
            yield from zip(range(start, stop), itertools.repeat(growth))
