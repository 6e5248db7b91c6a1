"""Decides which nodes are fused into a group of GEMMs.

A region first grows along the GEMMs' users as far as it can. Then its ends are trimmed until it pays and fits into one
kernel. Last, it absorbs the pointwise producers of its inputs, and reductions of its values.
"""

import bisect
import contextlib
import heapq
import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten import dropout, halves, heads, pointwise, rows
from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.aten.views import base, is_given, is_view, readers
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.reduction import COMBINES, FusedReduction
from cutlass_backend.inductor.graph.region import BaselineRegion, Members, Region, Rules, results_of
from cutlass_backend.inductor.graph.slices import slice_for
from cutlass_backend.inductor.match import caches, destinations, placement
from cutlass_backend.inductor.match.producers import Producers, tensors_read
from cutlass_backend.inductor.translate.assemble import assemble
from cutlass_backend.inductor.translate.translator import Translator
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS, Epilogue

# A region that is too large loses its last nodes one at a time, and after this many it is cut by bisection.
_DROPPED_ONE_BY_ONE = 12

# Whether a node should leave a region, given the region's members and those of them that are stored.
_Verdict = Callable[[Node, Members, Container[Node]], bool]


@dataclass(frozen=True)
class Match:
    """The regions that one kernel could compute for a group."""

    whole: Region  # all the pointwise work that pays
    baseline: BaselineRegion
    short: Region | None = None  # without the work that a neighbouring kernel could do in passing
    reduced: Region | None = None  # the whole, and the reductions of its values
    plain: Region | None = None  # the GEMM alone
    simpler: Region | None = None  # without heads and without drawing a mask, if the whole has either


def _products_meet(epilogue: Epilogue) -> bool:
    """Whether some value depends on more than one accumulator."""
    read: list[set[str]] = []
    for node in epilogue.nodes:
        read.append({node.literal} if node.op == "acc" else set().union(*(read[arg] for arg in node.args)))
    return any(len(products) > 1 for products in read)


class Matcher:
    def __init__(self, group: GemmGroup, info: GraphInfo, rules: Rules) -> None:
        rules = replace(rules, heads=rules.heads and group.product.accumulators == 1)
        rules = replace(rules, dropout=rules.dropout and not group.product.groups)
        self._group, self._gemm, self._info, self._rules = group, group.gemms[0], info, rules
        self._producers, self._translator = Producers(group, info, rules), Translator(group, rules)

    def match(self) -> Match:
        """Raises UnsupportedError if no kernel could compute the group."""
        group, grown = self._group, self._grow()
        if not group.nodes.issubset(grown):
            raise UnsupportedError("its products cannot be in one epilogue")
        whole = self._longest(grown)
        if group.product.accumulators > 1 and not _products_meet(whole.fusion.epilogue):
            raise UnsupportedError("its products do not meet")
        shorter = self._trim(whole.members, self._neighbour_could_compute, keep=group.nodes)
        inductors = self._trim(whole.members, self._neighbour_could_compute, keep=group.gemms)
        match = Match(
            whole, BaselineRegion(group, inductors, self._absorbed(inductors) | dropout.nodes_behind(inductors))
        )
        feeds_a_gemm = any(reader in self._info.reserved for result in whole.results for reader in readers(result))
        if len(shorter) < len(whole.members) and not feeds_a_gemm:  # or its neighbour may be gone
            with contextlib.suppress(UnsupportedError):
                match = replace(match, short=self._complete(shorter))
        if group.product.parts == 1:
            with contextlib.suppress(UnsupportedError):
                is_plain = len(whole.members) == 1 and not whole.absorbed
                match = replace(match, plain=whole if is_plain else self._region({self._gemm: grown[self._gemm]}))
        if self._rules.epilogues and self._rules.reductions and not whole.copy:
            try:
                match = replace(match, reduced=self._reduced(whole, grown))
            except UnsupportedError as error:
                log.debug("no reduction is fused into %s: %s", self._gemm, error)
        return match

    def _longest(self, grown: Members) -> Region:
        """The region with as many of the first nodes as one kernel can take."""
        members = dict(grown)
        for _ in range(_DROPPED_ONE_BY_ONE):
            members = self._trim(members, self._is_wasteful, self._group.nodes)
            try:
                return self._complete(members)
            except UnsupportedError as error:
                last, _ = members.popitem()
                if last in self._group.nodes:
                    raise
                log.debug("the epilogue of %s stops before %s: %s", self._gemm, last, error)

        def first(count: int) -> Region:
            head = dict(itertools.islice(members.items(), count))
            return self._complete(self._trim(head, self._is_wasteful, self._group.nodes))

        def fails(count: int) -> bool:
            try:
                return not first(count)
            except UnsupportedError:
                return True

        fewest = 1 + max(index for index, node in enumerate(members) if node in self._group.nodes)
        return first(bisect.bisect_left(range(len(members) + 1), True, lo=fewest + 1, key=fails) - 1)

    def _is_free(self, node: Node) -> bool:
        info = self._info
        return node not in info.claimed and node not in info.reserved and info.segment[node] == info.segment[self._gemm]

    def _grow(self) -> dict[Node, IndexMap]:
        """Visits users in the graph's order, so that each node comes after all of its inputs."""
        info, gemms = self._info, self._group.gemms
        members: dict[Node, IndexMap] = {}
        seen, frontier = set(gemms), [(info.position[gemm], gemm) for gemm in gemms]
        first_exit: float = len(info.position)  # the position of the first user that stays outside
        while frontier and len(members) <= 2 * MAX_OPS and len(self._translator.inputs) <= 2 * MAX_INPUTS:
            _, node = heapq.heappop(frontier)
            try:
                index_map = self._map_of(node, members)
                # An input that is computed after such a user might depend on the region itself.
                if placement.readiness(placement.needs(node, members), self._gemm, members, info)[0] >= first_exit:
                    raise UnsupportedError("one of its inputs is not ready in time")
                masks = dict.fromkeys(self._masks_for(node, index_map, members), index_map)
                for each in (*masks, node):
                    self._translator.add(each, index_map)
            except UnsupportedError as error:
                if node in gemms:
                    raise
                log.debug("%s is not fused into %s: %s", node, self._gemm, error)
                first_exit = min(first_exit, info.earliest[node])
                continue
            members |= masks | {node: index_map}
            for user in node.users.keys() - seen if self._rules.epilogues else ():
                seen.add(user)
                heapq.heappush(frontier, (info.position[user], user))
        return members

    def _masks_for(self, node: Node, index_map: IndexMap, members: Members) -> list[Node]:
        """The masks of dropout that the node reads, and that the epilogue can draw and store itself."""
        rules = self._rules
        if not (rules.dropout and rules.epilogues) or rules.round_every_op or is_view(node):
            return []
        masks = {x: dropout.mask_of(x) for x in node.all_input_nodes if x not in members and self._is_free(x)}
        return [x for x, mask in masks.items() if mask and index_map.numbers_alike(value_of(x), mask.order)]

    def _map_of(self, node: Node, members: Members) -> IndexMap:
        """Raises UnsupportedError if the node cannot join these members."""
        if not self._is_free(node):
            raise UnsupportedError("it belongs to another GEMM, or lies beyond a mutation or on another stream")
        sources = [source for source in node.all_input_nodes if source in members]
        maps = [members[source] for source in sources]
        if any(map(rows.scatter_of, sources)):
            raise UnsupportedError("it reads rows that have been scattered")
        if self._rules.indexes_rows and (scatter := rows.scatter_of(node)):
            if sources != [scatter.matrix] or not maps[0].is_matrix or maps[0].has_halves:
                raise UnsupportedError("it scatters something other than the product's rows")
            return maps[0]
        if self._rules.heads and heads.combine_of(node):
            return maps[0].after_reduction(node, self._rules.whole_rows)
        if heads.moments_of(node):
            return maps[0]
        if (pieces := heads.pieces_of(node)) and maps[0].window and members.keys() >= set(pieces):
            return maps[0].after_cat([members[piece] for piece in pieces])
        if (insertion := heads.insertion_of(node)) and insertion.piece in members:
            if insertion.into not in members and pointwise.constant_of(insertion.into) is None:
                raise UnsupportedError("it inserts the product into another tensor")
            return members[insertion.piece].after_insertion(node, insertion.places, members.get(insertion.into))
        joined = halves.joined_by(node).values()
        if node in self._group.gemms:
            maps.insert(0, IndexMap.of(value_of(node), self._group.is_chunked))
        elif not (is_view(node) or pointwise.is_pointwise(node) or halves.is_glu(node) or joined):
            raise UnsupportedError("it is not in the op table")
        if not all(piece in members for piece in joined):
            raise UnsupportedError("it joins the product with another tensor")
        return maps[0].after(node, maps[1:], windows=self._rules.heads)

    def _trim(self, members: Members, should_go: _Verdict, keep: Container[Node]) -> dict[Node, IndexMap]:
        """Drops nodes from the region's ends while `should_go` says so."""
        kept, stored, count = dict(members), set(results_of(members)), None
        while count != len(kept):  # dropping one branch has its source stored, which may make another branch wasteful
            count = len(kept)
            for node in reversed(list(kept)):
                is_end = node not in keep and not any(user in kept for user in node.users)
                if is_end and (self._is_no_end(node, kept[node]) or should_go(node, kept, stored)):
                    del kept[node]
                    stored.update(base(source) for source in node.all_input_nodes if source in kept)
        return kept

    def _is_no_end(self, node: Node, index_map: IndexMap) -> bool:
        """Whether the node is of use only on the way to another member."""
        is_partial = bool(index_map.window and not index_map.window.every)
        is_never_stored = is_view(node) or heads.is_moments(node) or self._is_shared(node)
        return is_never_stored or is_partial or bool(dropout.mask_of(node))

    def _neighbour_could_compute(self, node: Node, members: Members, stored: Container[Node]) -> bool:
        """Whether one of Inductor's kernels reads the node anyway, and could compute it in passing."""
        must_be_stored = (
            rows.scatter_of(node) or self._has_destination(node, members) or node in self._info.computed_once
        )
        return not must_be_stored and any(map(self._info.can_fuse_producers, readers(node)))

    def _is_wasteful(self, node: Node, members: Members, stored: Container[Node]) -> bool:
        """Whether storing the node moves no fewer bytes than letting its readers compute it."""
        if self._info.is_stored(node) or self._has_destination(node, members):
            return False
        if self._rules.in_place and caches.update_of(node, self._info):
            return False
        instead = 0
        for source in tensors_read(node):
            if source not in members:
                instead += bytes_of(value_of(source)) if self._producers.is_full(source) else 0
            elif base(source) not in stored:
                instead += 2 * bytes_of(value_of(source))  # written, then read
        return instead <= 2 * bytes_of(value_of(node))

    def _is_shared(self, node: Node) -> bool:
        """Whether a later region computes it again, as it does a norm's result from what is saved. It is not stored."""
        return self._rules.whole_rows and node in self._info.absorbed and not is_view(node)

    def _absorbed(self, members: Members) -> frozenset[Node]:
        return self._producers.of(members) if self._rules.epilogues else frozenset()

    def _region(self, members: Members, absorbed: frozenset[Node] = frozenset()) -> Region:
        region = assemble(self._translator, members, absorbed, shared=frozenset(filter(self._is_shared, members)))
        for result in region.results:
            if copy := self._copy_of(result):
                try:
                    region = destinations.written_in_place(region, copy)
                except UnsupportedError:
                    if result not in self._group.nodes:  # it is better left to the kernel that copies it
                        raise
        pieces = frozenset(result for result in region.results if self._is_a_piece(result, members))
        # A norm's gradient stores less once its sums are fused too, so its memory is checked only then.
        return placement.check(replace(region, pieces=pieces), self._info, memory=not self._rules.whole_rows)

    def _copy_of(self, node: Node) -> Node | None:
        return destinations.copy_of(node, self._info) if self._rules.in_place and self._rules.epilogues else None

    def _is_a_piece(self, node: Node, members: Members) -> bool:
        return self._rules.in_place and slice_for(node, members[node], self._info) is not None

    def _has_destination(self, node: Node, members: Members) -> bool:
        """Whether Inductor would only copy the node to a place where the kernel can store it."""
        return self._is_a_piece(node, members) or self._copy_of(node) is not None

    def _complete(self, members: Members) -> Region:
        """The region of these members, with their producers absorbed if that fits."""
        if absorbed := self._absorbed(members):
            with contextlib.suppress(UnsupportedError):
                return self._region(members, absorbed)
        return self._region(members)

    def _reduced(self, whole: Region, grown: Members) -> Region | None:
        """`whole` with the reductions of its values.

        In each direction we take all of them or none, because one that stayed behind would read the values anyway.
        """
        costly: set[Node] = set()  # the nodes outside `whole` that need another full-size intermediate tensor
        at_hand = whole.absorbed.union(x for x in whole.inputs if isinstance(x, Node))
        for node in grown:
            full = [x for x in tensors_read(node) if x not in grown and self._producers.is_full(x)]
            is_read = node not in whole.members and not all(is_given(base(x)) or x in at_hand for x in full)
            if is_read or costly.intersection(node.all_input_nodes):
                costly.add(node)
        found = []
        for node, index_map in grown.items():
            users = () if rows.scatter_of(node) else node.users
            combining = (user for user in users if user.target in COMBINES and user not in whole.members)
            for user in filter(self._is_free, combining):
                with contextlib.suppress(UnsupportedError):
                    found.append(FusedReduction.of(user, index_map))
        left = {each.direction for each in found if each.source in costly}
        reductions = [each for each in found if each.direction not in left]
        if not reductions:
            return None

        # The nodes between `whole` and the reductions join the region. One that has other users stays in the graph too.
        needed = {*whole.members, *whole.shared, *(each.source for each in reductions)}
        ours, shared = {*whole.members, *(each.node for each in reductions)}, set[Node]()
        for node in reversed(list(grown)):
            if node in needed and node not in ours:
                needed.update(node.all_input_nodes)
                (ours if ours.issuperset(node.users) else shared).add(node)
        members = {node: index_map for node, index_map in grown.items() if node in needed}
        region = assemble(self._translator, members, whole.absorbed, reductions, frozenset(shared))
        return placement.check(region, self._info)
