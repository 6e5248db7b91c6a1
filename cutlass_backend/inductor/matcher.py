"""Decides which nodes are fused into a GEMM: grow forwards, trim what does not pay, absorb producers."""

import contextlib
import heapq
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor import pointwise
from cutlass_backend.inductor.frame import RESHAPES, Frame
from cutlass_backend.inductor.region import (
    Members,
    Region,
    Rules,
    Translator,
    operands,
    outside_users,
    results_of,
    translate,
)
from cutlass_backend.inductor.survey import GEMMS, Survey, base, is_view, readers
from cutlass_backend.inductor.symbolic import SYMBOLIC, Values, bytes_of, same_shape, shape_of, value_of
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS

_MEMORY_ALLOWANCE = 1.02


def neighbours_traffic(members: Members, whole: Members, survey: Survey, values: Values | None = None) -> int:
    """Bytes that Inductor's kernels move if only `members` are fused, and the rest of `whole` is left to them."""
    left = [node for node in whole if node not in members and not is_view(node)]
    read = {base(source) for node in left for source in node.all_input_nodes if source not in whole}
    for result in results_of(members):
        if any(r not in members and (r in whole or survey.takes_riders(r)) for r in readers(result)):
            read.add(result)
    written = [node for node in left if survey.is_stored(node, apart_from=whole)]
    return sum(bytes_of(value_of(node), values) for node in [*read, *written])


class Matcher:
    def __init__(self, gemm: Node, survey: Survey, rules: Rules) -> None:
        self._gemm, self._survey, self._rules = gemm, survey, rules
        self._elements = bytes_of(value_of(gemm)) // value_of(gemm).element_size()

    def regions(self) -> list[Region]:
        """The region to fuse, and a shorter one if a neighbouring kernel could do the rest. Claims their nodes."""
        members = self._grow()
        while True:
            members = self._trim(members, self._is_wasteful)
            try:
                region = self._complete(members)
                break
            except UnsupportedError as error:
                if len(members) == 1:
                    raise
                last, _ = members.popitem()
                log.debug("the epilogue of %s stops before %s: %s", self._gemm, last, error)
        found = [region]
        short = self._trim(members, self._could_ride)
        if len(short) < len(members):
            with contextlib.suppress(UnsupportedError):
                found.append(self._complete(short))
        self._claim(region)
        return found

    def _is_free(self, node: Node) -> bool:
        return node not in self._survey.claimed and self._survey.epoch[node] == self._survey.epoch[self._gemm]

    def _grow(self) -> dict[Node, Frame]:
        """Follows users in the graph's order, so that all of a node's inputs are settled before it is."""
        survey, gemm = self._survey, self._gemm
        members = {gemm: Frame.of(value_of(gemm))}
        trial = Translator(gemm, self._rules)
        trial.add(gemm, members[gemm])
        seen = set(gemm.users if self._rules.epilogues else ())
        frontier = sorted((survey.position[user], user) for user in seen)
        first_exit = len(survey.position)
        while frontier and len(members) <= 2 * MAX_OPS and len(trial.inputs) <= 2 * MAX_INPUTS:
            _, node = heapq.heappop(frontier)
            try:
                frame = self._frame_of(node, members)
                # An input that comes after a use of the region may depend on it.
                if self._readiness(_needs(node, members), members)[0] >= first_exit:
                    raise UnsupportedError("one of its inputs is not ready in time")
                trial.add(node, frame)
            except UnsupportedError as error:
                log.debug("%s is not fused into %s: %s", node, gemm, error)
                first_exit = min(first_exit, survey.earliest[node])
                continue
            members[node] = frame
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(frontier, (survey.position[user], user))
        return members

    def _frame_of(self, node: Node, members: Members) -> Frame:
        if not self._is_free(node):
            raise UnsupportedError("it belongs to another GEMM, or lies beyond a mutation")
        first, *others = (members[source] for source in node.all_input_nodes if source in members)
        if is_view(node) and isinstance(value_of(node), Tensor) and (frame := first.through(node)):
            return frame
        if not pointwise.is_pointwise(node):
            raise UnsupportedError("it is not in the op table")
        if not all(map(first.matches, others)) or not same_shape(shape_of(value_of(node)), first.shape):
            raise UnsupportedError("it reads other elements of the product than its own")
        return first

    def _trim(self, members: Members, should_go: Callable[[Node, Members], bool]) -> dict[Node, Frame]:
        """Drops nodes from the region's ends while `should_go` says so. Views at an end always go."""
        kept = dict(members)
        for node in reversed(list(members)[1:]):
            if not any(user in kept for user in node.users) and (is_view(node) or should_go(node, kept)):
                del kept[node]
        # Dropping one branch makes its source an output, which may make another branch wasteful.
        return kept if len(kept) == len(members) else self._trim(kept, should_go)

    def _could_ride(self, node: Node, members: Members) -> bool:
        """Whether one of Inductor's kernels reads the node anyway, and could compute it in passing."""
        return any(map(self._survey.takes_riders, readers(node)))

    def _is_wasteful(self, node: Node, members: Members) -> bool:
        """Whether storing the node moves no fewer bytes than letting its readers compute it."""
        if self._survey.is_stored(node):
            return False
        instead = 0
        for source in _tensors(node):
            if source not in members:
                instead += bytes_of(value_of(source)) if self._is_full(source) else 0
            elif not outside_users(base(source), members):
                instead += 2 * bytes_of(value_of(source))  # written, then read
        return instead <= 2 * bytes_of(value_of(node))

    def _is_full(self, node: Node) -> bool:
        value = value_of(node)
        return pointwise.constant_of(node) is None and bytes_of(value) >= self._elements * value.element_size()

    def _complete(self, members: Members) -> Region:
        if self._rules.epilogues and (producers := self._producers(members)):
            with contextlib.suppress(UnsupportedError):
                return self._check(translate(members, producers, self._rules))
        return self._check(translate(members, frozenset(), self._rules))

    def _readiness(self, sources: Iterable[Node], members: Members) -> tuple[int, set[Node]]:
        """The position after which the GEMM and `sources` can all be had, and the nodes that must move up for that.

        Views, pointwise ops and sums of sizes can run as soon as their inputs have, wherever the graph lists them.
        """
        survey = self._survey
        start = place = survey.position[self._gemm]
        stack, moved = list(sources), set[Node]()
        while stack:
            node = stack.pop()
            is_number = isinstance(value_of(node), SYMBOLIC) or pointwise.constant_of(node) is not None
            movable = is_number or is_view(node) or pointwise.is_pointwise(node)
            if node in members:
                return len(survey.position), moved
            if not movable or node in survey.claimed or survey.position[node] < start or len(moved) > 4 * MAX_OPS:
                place = max(place, survey.latest[node], survey.latest[base(node)])
            elif node not in moved:
                moved.add(node)
                stack += node.all_input_nodes
        return place, moved

    def _place(self, region: Region) -> tuple[int, set[Node]]:
        sources = [x for node in region.members for x in _needs(node, region.members)]
        return self._readiness(sources, region.members)

    def _check(self, region: Region) -> Region:
        survey, (place, _) = self._survey, self._place(region)
        users = [user for result in region.results for user in outside_users(result, region.members)]
        if any(survey.earliest[user] <= place for user in users):
            raise UnsupportedError("a result is needed before all inputs are ready")
        growth = sum(bytes_of(value_of(result)) for result in region.results) - bytes_of(value_of(self._gemm))
        if growth > 0 and survey.live_bytes[place] + growth > survey.peak_bytes * _MEMORY_ALLOWANCE:
            raise UnsupportedError("it would raise peak memory")
        return region

    def _claim(self, region: Region) -> None:
        survey, (place, moved) = self._survey, self._place(region)
        for node in [*region.members, *moved]:
            survey.earliest[node] = min(survey.earliest[node], place)
        for node in region.members:
            survey.latest[node] = max(survey.latest[node], place)
        survey.claimed.update(region.members)
        for node in sorted(region.absorbed, key=survey.position.__getitem__, reverse=True):
            if survey.claimed.issuperset(node.users):
                survey.claimed.add(node)

    def _producers(self, members: Members) -> frozenset[Node]:
        """Pointwise producers of the region's inputs that are better computed in it than stored for it."""
        found: set[Node] = set()
        stack = [x for node in members if not is_view(node) for x in _tensors(node, skip_operands=node is self._gemm)]
        while stack and len(found) < MAX_OPS:
            node = stack.pop()
            if node not in members and node not in found and self._may_absorb(node, members):
                found.add(node)
                stack += _tensors(node)

        ordered = sorted(found, key=self._survey.position.__getitem__)
        while True:
            keep = self._worthwhile([node for node in ordered if node in found], members)
            if keep == found:
                return frozenset(found)
            found = keep

    def _may_absorb(self, node: Node, members: Members) -> bool:
        survey, gemm = self._survey, self._gemm
        if survey.epoch[node] != survey.epoch[gemm] or value_of(node).device != value_of(gemm).device:
            return False
        if node.target in RESHAPES:
            return self._is_full(node) and self._is_full(node.all_input_nodes[0])
        is_operand = any(base(operand) is node for operand in operands(gemm))
        epilogue = () if is_operand else members
        if not pointwise.is_pointwise(node) or node in survey.claimed or survey.is_stored(node, epilogue):
            return False
        # Combining a GEMM's output with another matrix is work for that GEMM's own epilogue.
        full = [x for x in _tensors(node) if self._is_full(x)]
        return len(full) < 2 or not any(base(x).target in GEMMS for x in full)

    def _worthwhile(self, candidates: list[Node], members: Members) -> set[Node]:
        """Those that read only what is in memory anyway, and that are ours alone or as cheap to compute again."""
        roots: dict[Node, set[Node]] = {}
        for node in candidates:
            sources = [x for x in _tensors(node) if pointwise.constant_of(x) is None]
            if all(x in roots or (self._survey.is_stored(x) and not is_view(node)) for x in sources):
                roots[node] = set().union(*(roots.get(x, {base(x)}) for x in sources))
        keep: set[Node] = set()
        for node in reversed(list(roots)):
            ours = [user in members or user in keep for user in node.users]
            cheap = all(x.op == "placeholder" for x in roots[node]) and sum(map(self._is_full, roots[node])) <= 1
            if all(ours) or (any(ours) and cheap):
                keep.add(node)
        return keep


def _needs(node: Node, members: Members) -> list[Node]:
    """What the fused call must wait for on a member's account. A view's sizes are needed only afterwards."""
    return [] if is_view(node) else [source for source in node.all_input_nodes if source not in members]


def _tensors(node: Node, skip_operands: bool = False) -> list[Node]:
    sources = node.args[:-2] if skip_operands else node.all_input_nodes
    return [x for x in sources if isinstance(x, Node) and isinstance(value_of(x), Tensor)]
