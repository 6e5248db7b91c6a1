"""Where in the graph a fused call can run: after its inputs, before its users, and within the peak of memory."""

from collections.abc import Container, Iterable

from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.aten.views import base, is_view
from cutlass_backend.inductor.graph.graph_info import GraphInfo, is_generated
from cutlass_backend.inductor.graph.ordering import is_movable
from cutlass_backend.inductor.graph.region import Region, outside_users
from cutlass_backend.ir.epilogue import MAX_OPS

_MEMORY_ALLOWANCE = 1.02
_MAX_SPAN = 256  # nodes from a call's first GEMM to its last


def needs(node: Node, inside: Container[Node]) -> list[Node]:
    """The inputs of a member that the fused call must wait for. A view is applied after the call, so it has none."""
    return [] if is_view(node) else [source for source in node.all_input_nodes if source not in inside]


def readiness(sources: Iterable[Node], first: Node, inside: Container[Node], info: GraphInfo) -> tuple[int, set[Node]]:
    """The position after which the first GEMM and `sources` can all be had, and the nodes that must move up for that.

    Views, pointwise ops and sums of sizes can run as soon as their inputs have, wherever the graph lists them.
    """
    start = place = info.position[first]
    stack, moved = list(sources), set[Node]()
    while stack:
        node = stack.pop()
        if node in inside:
            return len(info.position), moved
        if not is_movable(node) or node in info.claimed or info.position[node] < start or len(moved) > 4 * MAX_OPS:
            place = max(place, info.latest[node], info.latest[base(node)])
        elif node not in moved:
            moved.add(node)
            stack += node.all_input_nodes
    return place, moved


def _place(region: Region, info: GraphInfo) -> tuple[int, set[Node]]:
    inside = region.shared.union(region.members)
    sources = [source for node in inside for source in needs(node, inside)]
    if any(operand in inside for gemm in region.group.gemms for operand in operands(gemm)):
        raise UnsupportedError("one product is an operand of another")
    return readiness(sources, region.gemm, inside, info)


def _replaced(region: Region) -> list[Node]:
    return [*region.members, *(node for reduced in region.reductions for node in (reduced.node, *reduced.results))]


def _check_memory(region: Region, place: int, info: GraphInfo) -> None:
    """A fused call makes all of its results at once, and a sum keeps all operands until its last GEMM."""
    gemms, position = region.group.gemms, info.position
    first, last = place, max(place, position[gemms[-1]])
    made_at, operands_held = first, set[Node]()
    if region.group.product.form.sums_products:  # it runs last, and the earlier parts' operands wait for it
        first, made_at = position[gemms[0]], last
        operands_held = {base(x) for gemm in gemms[:-1] for x in operands(gemm)}
    if last - first > _MAX_SPAN:
        raise UnsupportedError("its GEMMs are too far apart")
    for now in range(first, last + 1):
        # Inductor merges and reorders its own kernels, so the estimate holds only where it calls a library.
        if now < made_at and is_generated(info.nodes[now]):
            continue
        more = [*(x for x in operands_held if position[x] <= now), *(region.results if now >= made_at else ())]
        growth = _bytes(node for node in more if not info.memory.is_live(node, now))
        growth -= _bytes(gemm for gemm in gemms if info.memory.is_live(gemm, now) and gemm not in more)
        if growth > 0 and info.memory.live_bytes[now] + growth > info.memory.peak_bytes * _MEMORY_ALLOWANCE:
            raise UnsupportedError("it would raise peak memory")


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(bytes_of(value_of(node)) for node in nodes)


def check(region: Region, info: GraphInfo) -> Region:
    """Returns the region, or raises UnsupportedError if there is no place for its call."""
    (place, _), replaced = _place(region, info), set(_replaced(region))
    users = [user for node in replaced if not is_view(node) for user in outside_users(node, replaced)]
    if place == len(info.position) or any(info.earliest[user] <= place for user in users):
        raise UnsupportedError("a result is needed before all inputs are ready")
    _check_memory(region, place, info)
    return region


def record(region: Region, info: GraphInfo) -> None:
    """Notes where the region's nodes may now run, so that two fused calls never end up waiting for each other."""
    place, moved = _place(region, info)
    for node in [*_replaced(region), *moved]:
        info.earliest[node] = min(info.earliest[node], place)
    for node in [*_replaced(region), *region.shared]:
        info.latest[node] = max(info.latest[node], place)


def claim(region: Region, info: GraphInfo) -> None:
    """Keeps the region's nodes out of all other regions."""
    info.claimed.update(region.members)
    for node in sorted(region.absorbed, key=info.position.__getitem__, reverse=True):
        if info.claimed.issuperset(node.users):
            info.claimed.add(node)
