"""A wave-and-traffic model of a kernel's time. It only has to get the winner onto a short list."""

import math

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.hopper import stage_bytes
from cutlass_backend.kernels.spec import Device, Tiling, Walk

# Cycles and bytes for one SM. The last three were chosen against timings of every tiling on an H200.
TILE_K = 64
_MACS_PER_CYCLE = 2048  # on 16-bit operands
_L2_BYTES_PER_CYCLE = 64
_STEP_CYCLES = 40  # lost at each step of the main loop
_CYCLES_PER_STAGE_BYTE = 0.002  # the card is power-limited, so moving operands slows it even when they are in time
_CYCLES_PER_L2_BYTE = 0.0003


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

    multiply = m * n * TILE_K / _MACS_PER_CYCLE
    from_l2 = (m / tiling.cluster_n + n / tiling.cluster_m) * TILE_K * 2
    power = stage_bytes(problem, tiling) * _CYCLES_PER_STAGE_BYTE + from_l2 * _CYCLES_PER_L2_BYTE
    step = max(multiply, from_l2 / _L2_BYTES_PER_CYCLE) + _STEP_CYCLES + power
    main_loop = _ceil_div(sizes.k, TILE_K) * step

    # For one warpgroup to finish a whole tile, at about one instruction a cycle for each of its four warps.
    instructions = 2 + 2 * (len(problem.epilogue.ops) + len(problem.inputs) + len(problem.outputs))
    chunks = m // 64 * n // math.gcd(n, 64)
    waits = 200 + 300 * any(access.suits_tma for access in problem.inputs)
    epilogue = 500 + m * n / 128 * instructions + chunks * waits
    start = 2000 + 600 * (cluster > 1)
    if tiling.ping_pong:  # the epilogue hides behind the other warpgroup's main loop
        return start + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2) + main_loop + epilogue
    return start + waves * (main_loop + epilogue)


def walks(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[Walk]:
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
