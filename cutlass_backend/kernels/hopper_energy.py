"""What moving data costs an SM90 kernel at the power limit, where the clock falls as a kernel draws more.

A timing of a few milliseconds does not show this cost, because the card takes about a second to respond to it.
"""

import math

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.spec import Device, TileOrder, Tiling

# The energy to move one element of an operand, in multiply-adds. Estimated from an H200's times under sustained load.
_SHARED_MEMORY, _FROM_L2, _FROM_MEMORY = 3.5, 18.0, 50.0

_STAYS_IN_L2 = 2**24  # bytes: a third of it, because each half of the card keeps a copy and other data passes through


def _reads_from_memory(problem: Problem, sizes: Sizes, tiling: Tiling, order: TileOrder, device: Device) -> float:
    """Elements for each multiply-add. The clusters that run together cover one block of the output, in a band."""
    rows, columns = tiling.grid(sizes)
    sides = [(tiling.tile_m * tiling.cluster_m, rows), (tiling.tile_n * tiling.cluster_n, columns)]
    (across, breadth), (along, length) = sides if order.along_n else reversed(sides)
    clusters = device.sm_count / (tiling.cluster_m * tiling.cluster_n)
    thickness = min(max(order.swizzle, clusters / length), breadth)
    band, whole = thickness * across, length * along

    def stays(lines: float) -> bool:
        return problem.product.multiplied.bytes_for(round(lines * sizes.k)) <= _STAYS_IN_L2

    # One operand's lines serve a whole band if they stay in L2. The other operand is read again for each band.
    first = whole if stays(band) else min(clusters / thickness * along, whole)
    second = breadth * across if stays(whole) else band
    return 1 / first + 1 / second


def slowdown(problem: Problem, sizes: Sizes, tiling: Tiling, order: TileOrder, device: Device) -> float:
    """At the power limit, time grows with about the square root of the energy."""
    if not sizes.reach_power_limit:
        return 1.0
    m, n = tiling.tile_m, tiling.tile_n
    shared = (1 / m + 1 / n) + (1 / 64 + 1 / n)  # TMA writes each stage once, and each WGMMA reads its part
    from_l2 = 1 / (m * tiling.cluster_m) + 1 / (n * tiling.cluster_n)
    from_memory = _reads_from_memory(problem, sizes, tiling, order, device)
    return math.sqrt(1 + shared * _SHARED_MEMORY + from_l2 * _FROM_L2 + from_memory * _FROM_MEMORY)
