"""A wave-and-traffic model of an SM90 kernel's time. It only has to get the winner onto a short list.

The constants are cycles of one SM, fitted to about 4000 timings of `lean` kernels on an H200.
"""

import math
from dataclasses import replace

from cutlass_backend.ir import heads
from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.ir.product import Ragged
from cutlass_backend.kernels import hopper, hopper_energy
from cutlass_backend.kernels.spec import STREAM_K, Device, TileOrder, Tiling

# A step of the main loop takes as long as the slowest of these...
_PER_L2_BYTE = 0.008
_PER_BUSY_L2_BYTE = 0.018  # in a large 16-bit GEMM; fitted to 1300 timings on an H100 and an H200
_PER_STREAMED_BYTE = 0.019  # of an operand that only this block reads, and so comes from memory
_LOAD_LATENCY = 2000.0  # shared among the stages
_SHORTEST_STEP = 130.0
_CAST_LATENCY, _PER_CAST_ROW = 150.0, 4.3  # for narrow weights, whose cast also waits for half of the multiplication
# ...and a little more. The card is power-limited, so moving operands slows it even when they are in time.
_PER_STAGE_BYTE = 0.0019
_PER_GATHERED_BYTE = 0.02  # cp.async holds the WGMMAs up, and TMA does not
_PER_PROMOTED_COLUMN = 0.76  # shared among the consumers
_IDLE_REFUND = 0.38  # the share of an idle SM's time that the others gain as a higher clock

_PER_INSTRUCTION = 6.7  # of the epilogue, for each op and tensor
_CHEAP_OPS, _CHEAP_SHARE = ("add", "sub", "mul", "neg", "where"), 0.3  # each is one instruction
_PER_CHUNK = 74.0
_PER_TMA_CHUNK = 250.0
_PER_DIRECT_VALUE = 50.0
_PER_TRANSPOSED_SLAB = 200.0  # counted from its instructions, and not fitted
_PER_EXCHANGE = 3000.0  # two trips to L2, for each reduction of whole rows; likewise
_COOPERATIVE_SHARE = 0.56  # of one warpgroup's time for the whole tile
_UNHIDDEN_SHARE = 0.3  # from a few timings on an H100
_PER_DRAWN_ELEMENT = 0.7  # of dropout's mask; likewise

_START = 6600.0
_CLUSTER_START = 300.0
_EARLY_START = 2000.0  # a co-resident block gets ready while the kernel before it runs
_PER_MEMORY_BYTE = 0.048
_REREAD_SLOWDOWN = 1.25  # where no operand streams

_PER_PIECE = 1900.0
_PER_PARTIAL_BYTE = 0.025
_STREAM_K_SLOWDOWN = 1.1  # blocks are at different places along K, and share less in L2

_SPLITS = (2, 3, 4, 5, 6, 8, 11, 16, STREAM_K)
_FEWEST_STEPS = 4  # in a piece
_WORTH_TIMING = 1.12  # times the best division's estimate
_SWIZZLES = (8, 1, 4, 16, 2)  # where they move the same data, the first few are the most unlike
_FRUGAL = 1.01  # times the least slowdown of any tile order


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close add to one another."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _step(problem: Problem, sizes: Sizes, tiling: Tiling, blocks: int) -> float:
    """With this many blocks at work on the SM."""
    m, n, product, stage = tiling.tile_m, tiling.tile_n, problem.product, hopper.stage_bytes(problem, tiling)
    a_bytes = min(m, sizes.m) / tiling.cluster_n * product.a.bytes_for(hopper.tile_k(problem))
    b_bytes = min(n, sizes.n) / tiling.cluster_m * product.b.bytes_for(hopper.tile_k(problem))
    rows, columns = tiling.grid(sizes)
    stages = hopper.shared_bytes(tiling) * 0.93 // stage
    lines = product.multiplied.bytes_for(hopper.tile_k(problem)) // hopper.LINE_BYTES
    multiplying = blocks * m * n / 32 * lines
    is_busy = sizes.reach_power_limit and product.is_dense and product.a.is_half
    limits = (
        multiplying,
        blocks * (a_bytes + b_bytes) * (_PER_BUSY_L2_BYTE if is_busy else _PER_L2_BYTE),
        blocks * (a_bytes * (columns == 1) + b_bytes * (rows == 1)) * _PER_STREAMED_BYTE,
        _LOAD_LATENCY / stages,
        (_SHORTEST_STEP + _CAST_LATENCY * product.is_mixed) / tiling.slices
        + (blocks * m * _PER_CAST_ROW + multiplying / 2) * product.is_mixed,
    )
    promotion = hopper.promotes(product) * m / 64 * n * _PER_PROMOTED_COLUMN / hopper.consumers(tiling)
    gathered = sum(m if slot.side == "a" else n for slot in product.index_slots) * hopper.LINE_BYTES
    return _slowest(*limits) + stage * _PER_STAGE_BYTE + gathered * _PER_GATHERED_BYTE + promotion


def _epilogue(problem: Problem, tiling: Tiling) -> float:
    width = hopper.epilogue_width(problem, tiling)
    ops = sum(_CHEAP_SHARE if op in _CHEAP_OPS else 1 for op in problem.epilogue.ops)
    work = _PER_INSTRUCTION * (ops + len(problem.inputs) + len(problem.outputs))
    direct = [output for output in problem.outputs if not (output.has_aligned_rows or output.reduction)]
    work += _PER_DIRECT_VALUE * sum(1 / output.every for output in direct)
    waits = _PER_CHUNK + _PER_TMA_CHUNK * any(access.suits_tma for access in problem.inputs)
    strip = width * (work / 2 + waits / math.gcd(width, 64))
    if problem.transposes_back:
        return strip + tiling.tile_m / 64 * _PER_TRANSPOSED_SLAB
    alone = tiling.tile_m / 64 * strip
    exchanges = _PER_EXCHANGE * sum(node.op in heads.ROW_REDUCTIONS for node in problem.epilogue.nodes)
    return exchanges + (alone if hopper.tile_consumers(tiling) == 1 else alone * _COOPERATIVE_SHARE)


def _tiles(problem: Problem, sizes: Sizes, tiling: Tiling) -> int:
    """Of all clusters. A group of rows may end anywhere, so on average half of its last tile is empty."""
    rows, columns = tiling.grid(sizes)
    if problem.product.ragged is not Ragged.ROWS:
        return sizes.batch * rows * columns
    return round(sizes.batch * max(sizes.m / (tiling.tile_m * tiling.cluster_m) + 0.5, 1)) * columns


def _times(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> dict[int, float]:
    """The kernel's time for each way to divide K that it can take."""
    product, cluster = problem.product, tiling.cluster_m * tiling.cluster_n
    blocks = hopper.resident_blocks(tiling)
    clusters, tiles = max(device.sm_count * blocks // cluster, 1), _tiles(problem, sizes, tiling)
    if problem.row_width:  # a wave holds whole rows of tiles
        clusters = max(clusters - clusters % tiling.grid(sizes)[1], 1)
    steps, epilogue = math.ceil(sizes.k / hopper.tile_k(problem)), _epilogue(problem, tiling)
    main_loop = steps * _step(problem, sizes, tiling, blocks)
    # Under ping-pong an epilogue hides behind the other warpgroup's main loop, but for the last.
    each = _slowest(main_loop, (main_loop + epilogue) / 2) if tiling.ping_pong else main_loop + epilogue
    if problem.row_width and tiling.ping_pong:  # each block waits for the slowest, so less of its epilogue hides
        each = max(each, main_loop + epilogue * _UNHIDDEN_SHARE)
    # Philox's wide multiplications hold up the tensor cores, so nothing hides them.
    masks = sum(read.draws for read in problem.inputs)
    each += masks * tiling.tile_m * hopper.epilogue_width(problem, tiling) * _PER_DRAWN_ELEMENT
    waves, tail = divmod(tiles, clusters)

    def rounds(jobs: int) -> float:
        return (1 - _IDLE_REFUND) * math.ceil(jobs / clusters) + _IDLE_REFUND * jobs / clusters

    times = {1: rounds(tiles) * each + tiling.ping_pong * epilogue}
    if blocks > 1 and tiles <= device.sm_count:  # each has an SM to itself
        times[1] = steps * _step(problem, sizes, tiling, 1) + epilogue
    for splits in _SPLITS if tiling.splits_k and tail else ():
        pieces = splits or min(clusters / tail, 8)
        if steps / pieces >= _FEWEST_STEPS:
            jobs = math.ceil(tail * splits / clusters) if splits else 2
            exchange = jobs * _PER_PIECE + (jobs + pieces) * tiling.tile_m * tiling.tile_n * 4 * _PER_PARTIAL_BYTE
            last_wave = main_loop / pieces * (rounds(tail * splits) if splits else _STREAM_K_SLOWDOWN)
            times[splits] = waves * each + last_wave + exchange + epilogue
    operand_bytes = sizes.batch * (product.a.bytes_for(sizes.m * sizes.k) + product.b.bytes_for(sizes.n * sizes.k))
    memory = operand_bytes * _PER_MEMORY_BYTE / device.sm_count
    memory *= 1 if 1 in tiling.grid(sizes) else _REREAD_SLOWDOWN
    start = _START + _CLUSTER_START * (cluster > 1) - _EARLY_START * (blocks > 1)
    return {key: start + _slowest(time, memory) for key, time in times.items()}


def estimate(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
    """A kernel that can split K runs whole tiles as fast as its twin that cannot, but takes longer to build and to
    tune. So it comes first only if some split is promising."""
    times = _times(problem, sizes, tiling, device)
    promising = any(time <= times[1] * 1.01 for splits, time in times.items() if splits != 1)
    return min(times.values()) * (1 if not tiling.splits_k else 0.999 if promising else 1.001)


def tile_orders(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[TileOrder]:
    if problem.row_width:
        return [TileOrder(along_n=True)]
    rows, columns = tiling.grid(sizes)
    times = _times(problem, sizes, tiling, device)
    ranked = sorted(times, key=times.__getitem__)
    divisions = [splits for splits in ranked if times[splits] <= times[ranked[0]] * _WORTH_TIMING]
    if rows * columns * tiling.cluster_m * tiling.cluster_n <= device.sm_count * hopper.resident_blocks(tiling):
        return [TileOrder(splits=splits) for splits in divisions[:4]]
    orders = [
        TileOrder(swizzle, along_n)
        for along_n, breadth in ((True, rows), (False, columns))
        for swizzle in _SWIZZLES
        if swizzle < breadth or swizzle == 1
    ]
    slowdowns = {order: hopper_energy.slowdown(problem, sizes, tiling, order, device) for order in orders}
    frugal = [order for order in orders if slowdowns[order] <= min(slowdowns.values()) * _FRUGAL]
    frugal.sort(key=lambda order: (round(slowdowns[order], 3), _SWIZZLES.index(order.swizzle)))
    return [replace(order, splits=splits) for order in frugal for splits in divisions[:2]]
