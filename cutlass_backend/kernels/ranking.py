"""A wave-and-traffic model of a kernel's time. It only has to get the winner onto a short list."""

from collections import Counter
from collections.abc import Iterable

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.spec import TILE_K, Device, Tiling, Walk

_MACS_PER_CYCLE = 4096  # of one SM's tensor cores, on 16-bit operands
_L2_BYTES_PER_CYCLE = 64  # into one SM
_SHARED_BYTES_PER_CYCLE = 128
_TRAFFIC_COST = 0.1  # a power-limited card slows down by this share of the time that operands spend moving


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _grid(sizes: Sizes, tiling: Tiling) -> tuple[int, int]:
    """Clusters' tiles along M and N."""
    return _ceil_div(sizes.m, tiling.tile_m * tiling.cluster_m), _ceil_div(sizes.n, tiling.tile_n * tiling.cluster_n)


def estimate(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
    """The kernel's time, in cycles."""
    m, n = tiling.tile_m, tiling.tile_n
    rows, columns = _grid(sizes, tiling)
    cluster = tiling.cluster_m * tiling.cluster_n
    waves = _ceil_div(sizes.batch * rows * columns, max(device.sm_count // cluster, 1))

    math = m * n * TILE_K / _MACS_PER_CYCLE
    from_l2 = (m / tiling.cluster_n + n / tiling.cluster_m) * TILE_K * 2 / _L2_BYTES_PER_CYCLE
    from_shared = m // 64 * (64 + n) * TILE_K * 2 / _SHARED_BYTES_PER_CYCLE
    step = max(math, from_l2, from_shared) + _TRAFFIC_COST * (from_l2 + from_shared)
    main_loop = _ceil_div(sizes.k, TILE_K) * step

    # For one warpgroup to finish a whole tile, at about one instruction a cycle for each of its four warps.
    instructions = 4 + 2 * (len(problem.epilogue.ops) + len(problem.inputs) + len(problem.outputs))
    epilogue = 500 + m * n / 128 * instructions
    start = 2000 + 500 * (cluster > 1)
    if tiling.ping_pong:
        return start + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2) + main_loop + epilogue
    return start + waves * (main_loop + 0.7 * epilogue)


def rank(problem: Problem, sizes: Sizes, tilings: Iterable[Tiling], device: Device) -> list[Tiling]:
    """Best first. The model errs alike on tilings that are alike, so each pick makes its kin less attractive."""
    times = {tiling: estimate(problem, sizes, tiling, device) for tiling in tilings}
    tiles: Counter[tuple[bool, int, int]] = Counter()
    schedules: Counter[bool] = Counter()
    ranked = []
    while times:
        best = min(
            times,
            key=lambda t: times[t] * (1 + 0.04 * tiles[t.ping_pong, t.tile_m, t.tile_n] + 0.01 * schedules[t.ping_pong]),
        )
        ranked.append(best)
        del times[best]
        tiles[best.ping_pong, best.tile_m, best.tile_n] += 1
        schedules[best.ping_pong] += 1
    return ranked


def walks(sizes: Sizes, tiling: Tiling, device: Device) -> list[Walk]:
    """The tile orders that are worth timing."""
    rows, columns = _grid(sizes, tiling)
    if rows * columns * tiling.cluster_m * tiling.cluster_n <= device.sm_count:
        return [Walk()]
    return [
        Walk(swizzle, along_n)
        for along_n, breadth in ((True, rows), (False, columns))
        for swizzle in (1, 2, 4, 8, 16)
        if swizzle < breadth or swizzle == 1
    ]
