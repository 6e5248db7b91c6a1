"""Where in the graph a fused call can run: after its inputs, before its users, and within the peak of memory."""

import operator
from collections.abc import Container, Iterable

from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import base_of
from cutlass_backend.inductor.aten.views import base, is_view
from cutlass_backend.inductor.graph.graph_info import GraphInfo, is_generated
from cutlass_backend.inductor.graph.memory import Change
from cutlass_backend.inductor.graph.ordering import is_movable
from cutlass_backend.inductor.graph.region import Region, outside_users
from cutlass_backend.ir.epilogue import MAX_OPS

_MAX_SPAN = 256  # nodes from a call's first GEMM to its last
_JUST_AFTER = 2**-20  # between positions: a call comes after the node that it waits for, which may be in a call too


def needs(node: Node, inside: Container[Node]) -> list[Node]:
    """The inputs of a member that the fused call must wait for. A view is applied after the call, so it has none."""
    return [] if is_view(node) else [source for source in node.all_input_nodes if source not in inside]


def readiness(
    sources: Iterable[Node], first: Node, inside: Container[Node], info: GraphInfo
) -> tuple[float, set[Node]]:
    """The place at which the first GEMM and `sources` can all be had, and the nodes that must move up for that.

    Views, pointwise ops and sums of sizes can run as soon as their inputs have, wherever the graph lists them.
    """
    start = info.position[first]
    place: float = start
    stack, moved = list(sources), set[Node]()
    while stack:
        node = stack.pop()
        if node in inside:
            return len(info.position), moved
        if not is_movable(node) or node in info.claimed or info.position[node] < start or len(moved) > 4 * MAX_OPS:
            place = max(place, max(info.latest[node], info.latest[base(node)]) + _JUST_AFTER)
        elif node not in moved:
            moved.add(node)
            stack += node.all_input_nodes
    return place, moved


def _place(region: Region, info: GraphInfo) -> tuple[float, set[Node]]:
    inside = region.shared.union(region.members)
    skipped = set(() if region.group.without_prologue else region.group.prologue)  # no variant will compute them
    sources = [source for node in inside for source in needs(node, inside) if source not in skipped]
    sources += [source for node in skipped for source in node.all_input_nodes if source not in skipped]
    if any(operand in inside for gemm in region.group.gemms for operand in operands(gemm)):
        raise UnsupportedError("one product is an operand of another")
    return readiness(sources, region.gemm, inside, info)


def _replaced(region: Region) -> list[Node]:
    return [*region.members, *(node for reduced in region.reductions for node in (reduced.node, *reduced.results))]


def _run_at(region: Region, place: float, info: GraphInfo) -> int:
    """A sum of products runs where its last GEMM did."""
    last = region.group.gemms[-1 if region.group.product.form.sums_products else 0]
    return max(int(place), info.position[last])


def _memory_changes(region: Region, place: float, info: GraphInfo) -> list[Change]:
    """A fused call needs all of its arguments in memory at once, and makes all of its results at once.

    Inductor alone might never have stored some of them. In return the call's own products need no memory, and an input
    may be freed sooner.
    """
    memory, now = info.memory, _run_at(region, place, info)
    group = region.group
    # A cast that may yet be left to Inductor keeps its memory.
    prologue = () if group.product.is_mixed and group.without_prologue else group.prologue
    inside = region.absorbed.union(region.members, prologue)
    gone = {node for node in inside if node not in region.absorbed or inside.issuperset(node.users)}
    lifetimes = dict.fromkeys((node for node in (*region.members, *prologue) if not is_view(node)), range(0))
    for node in () if region.copy else region.results:
        last = max(now, memory.last_read(node, apart_from=gone))
        lifetimes[node] = range(now, last + (node not in region.pieces))  # at its `cat`, a piece is counted with that
    for node in set(map(base_of, region.arguments)):
        if node.target is not operator.getitem:  # its memory is counted with the op that made it
            made = memory.lifetime(node).start if memory.lifetime(node) else now
            lifetimes[node] = range(made, max(now, memory.last_read(node, apart_from=gone)) + 1)
    return [change for node, lifetime in lifetimes.items() for change in memory.with_lifetime(node, lifetime)]


def _check_memory(region: Region, place: float, info: GraphInfo) -> None:
    first, now = info.position[region.gemm], _run_at(region, place, info)
    if info.position[region.group.gemms[-1]] - first > _MAX_SPAN:
        raise UnsupportedError("its GEMMs are too far apart")

    def is_checked(position: int) -> bool:
        """While operands wait for the call, the estimate holds only at library calls: Inductor reorders the rest."""
        return position >= now or not is_generated(info.nodes[position])

    if any(map(is_checked, info.memory.positions_over_limit(_memory_changes(region, place, info)))):
        raise UnsupportedError("it would raise peak memory")


def check(region: Region, info: GraphInfo, instead_of: Container[Node] = (), memory: bool = True) -> Region:
    """Returns the region, or raises UnsupportedError if there is no place for its call.

    With `memory`, the call must also keep within the peak of memory.

    If it is an alternative to other regions, `instead_of` has their members. Those are then not fused.
    """
    (place, _), replaced = _place(region, info), set(_replaced(region))
    users = [user for node in replaced if not is_view(node) for user in outside_users(node, replaced)]
    needed = [(info.earliest_unfused if user in instead_of else info.earliest)[user] for user in users]
    if place >= min(needed, default=len(info.position)):
        raise UnsupportedError("a result is needed before all inputs are ready")
    if memory:
        _check_memory(region, place, info)
    return region


def record(region: Region, info: GraphInfo) -> None:
    """Notes where the region's nodes may now run, so that two fused calls never end up waiting for each other."""
    place, moved = _place(region, info)
    for node in moved:
        info.earliest_unfused[node] = min(info.earliest_unfused[node], place)
    for node in [*_replaced(region), *moved]:
        info.earliest[node] = min(info.earliest[node], place)
    for node in [*_replaced(region), *region.shared]:
        info.latest[node] = max(info.latest[node], place)


def claim(region: Region, info: GraphInfo) -> None:
    """Keeps the region's nodes out of all other regions, and has their estimates count its memory."""
    info.memory.reserve(_memory_changes(region, _place(region, info)[0], info))
    info.claimed.update(region.members, region.group.prologue if region.group.concatenates else ())
    info.absorbed.update(region.absorbed)
    for node in sorted(region.absorbed, key=info.position.__getitem__, reverse=True):
        if info.claimed.issuperset(node.users):
            info.claimed.add(node)
