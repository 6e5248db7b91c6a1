"""A wave-and-traffic model of an SM90 kernel's time. It only has to get the winner onto a short list."""

import math

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels import hopper
from cutlass_backend.kernels.spec import STREAM_K, Device, Tiling, Walk

# Cycles and bytes for one SM. The last three were chosen against timings of every tiling on an H200.
_L2_BYTES_PER_CYCLE = 64
_MEMORY_BYTES_PER_CYCLE = 19
_STEP_CYCLES = 40  # lost at each step of the main loop
_CYCLES_PER_STAGE_BYTE = 0.002  # the card is power-limited, so moving operands slows it even when they are in time
_CYCLES_PER_L2_BYTE = 0.0003

_SPLITS = (2, 3, 4, 5, 6, 8, 11, 16, STREAM_K)
_FEWEST_STEPS = 4  # in a piece


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _grid(sizes: Sizes, tiling: Tiling) -> tuple[int, int]:
    """Clusters' tiles along M and N."""
    return _ceil_div(sizes.m, tiling.tile_m * tiling.cluster_m), _ceil_div(sizes.n, tiling.tile_n * tiling.cluster_n)


def _times(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> dict[int, float]:
    """The kernel's time for each way to split K that it can take."""
    m, n, product = tiling.tile_m, tiling.tile_n, problem.product
    rows, columns = _grid(sizes, tiling)
    cluster = tiling.cluster_m * tiling.cluster_n
    clusters = max(device.sm_count // cluster, 1)
    tiles, steps = sizes.batch * rows * columns, _ceil_div(sizes.k, hopper.tile_k(problem))

    multiply = m * n / 32
    from_l2 = (m / tiling.cluster_n * product.a.size + n / tiling.cluster_m * product.b.size) * hopper.tile_k(problem)
    power = hopper.stage_bytes(problem, tiling) * _CYCLES_PER_STAGE_BYTE + from_l2 * _CYCLES_PER_L2_BYTE
    step = max(multiply, from_l2 / _L2_BYTES_PER_CYCLE) + _STEP_CYCLES + power

    # For one warpgroup to finish a whole tile, at about one instruction a cycle for each of its four warps.
    width = n // product.accumulators
    instructions = 2 + 2 * (len(problem.epilogue.ops) + len(problem.inputs) + len(problem.outputs))
    chunks = m // 64 * width // math.gcd(width, 64)
    waits = 200 + 300 * any(access.suits_tma for access in problem.inputs)
    epilogue = 500 + m * width / 128 * instructions + chunks * waits
    start = 2000 + 600 * (cluster > 1)
    operand_bytes = sizes.batch * sizes.k * (sizes.m * product.a.size + sizes.n * product.b.size)
    memory = operand_bytes / _MEMORY_BYTES_PER_CYCLE / device.sm_count

    def run(waves: int, main_loop: float) -> float:
        if tiling.ping_pong and waves:  # the epilogue hides behind the other warpgroup's main loop
            return (waves - 1) * max(main_loop, (main_loop + epilogue) / 2) + main_loop + epilogue
        return waves * (main_loop + epilogue)

    times = {1: run(_ceil_div(tiles, clusters), steps * step)}
    waves, tail = divmod(tiles, clusters)
    for splits in _SPLITS if tiling.splits_k and tail else ():
        pieces = splits or min(clusters / tail, 8)
        if steps / pieces >= _FEWEST_STEPS:
            rounds = _ceil_div(tail * splits, clusters) if splits else 1
            exchange = 2500 + (rounds + pieces + 2 * (not splits)) * m * n * 4 / 40
            times[splits] = run(waves, steps * step) + rounds * steps / pieces * step + exchange + epilogue
    return {splits: start + max(time, memory + 0.1 * time) for splits, time in times.items()}


def estimate(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
    times = _times(problem, sizes, tiling, device)
    return min(time * (1.1 if tiling.splits_k and splits == 1 else 1) for splits, time in times.items())


def walks(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[Walk]:
    rows, columns = _grid(sizes, tiling)
    times = _times(problem, sizes, tiling, device)
    divisions = sorted(times, key=times.__getitem__)[:3]
    if rows * columns * tiling.cluster_m * tiling.cluster_n <= device.sm_count:
        return [Walk(splits=splits) for splits in divisions]
    return [
        Walk(swizzle, along_n, splits)
        for along_n, breadth in ((True, rows), (False, columns))
        for swizzle in ((1, 4, 8) if tiling.splits_k else (1, 2, 4, 8, 16))
        for splits in divisions[:2]
        if swizzle < breadth or swizzle == 1
    ]
