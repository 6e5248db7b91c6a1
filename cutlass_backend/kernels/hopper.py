"""What the two SM90 families share: the card's limits, and how TMA loads an operand."""

from dataclasses import replace

from cutlass_backend.ir import int4
from cutlass_backend.ir.problem import Problem
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import Schedule, Tiling

ARCH = 90
SHARED_BYTES = 227 * 1024  # for a block that has its SM to itself
LINE_BYTES = 128  # of one row of an operand in one step along K: the widest swizzle


def with_ragged_ends(problem: Problem) -> Problem:
    """TMA fills the end of a line with zeros, so one kernel serves lines of any length."""
    return replace(problem, a=replace(problem.a, whole=1), b=replace(problem.b, whole=1))


def tile_k(problem: Problem) -> int:
    product = problem.product
    return int4.TILE_TERMS if product.a.is_int4 else product.a.elements_in(LINE_BYTES)


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    product, k = problem.product, tile_k(problem)
    return product.a.bytes_for(tiling.tile_m * k) + product.b.bytes_for(tiling.tile_n * k)


def promotes(product: Product) -> bool:
    """Whether partial sums move to fp32 registers after each step along K. FP8 tensor cores keep only 22 bits."""
    return product.multiplied.is_fp8 and not product.fast_accumulation


def consumers(tiling: Tiling) -> int:
    """How many warpgroups of a block multiply."""
    if tiling.slices > 1:
        return tiling.slices
    if tiling.schedule is Schedule.COOPERATIVE:
        return {64: 1, 192: 3}.get(tiling.tile_m, 2)
    return 2 if tiling.ping_pong else 1


def tile_consumers(tiling: Tiling) -> int:
    """How many of them share a tile's rows."""
    return 1 if tiling.ping_pong or tiling.slices > 1 else consumers(tiling)


def resident_blocks(tiling: Tiling) -> int:
    return 2 if tiling.schedule is Schedule.CO_RESIDENT else 1


def shared_bytes(tiling: Tiling) -> int:
    """The system keeps a kilobyte of the SM's for each block."""
    return (SHARED_BYTES + 1024) // resident_blocks(tiling) - 1024


def epilogue_width(problem: Problem, tiling: Tiling) -> int:
    """The columns of an output's tile, as the epilogue sees it."""
    return (
        tiling.tile_m // problem.product.accumulators
        if problem.transposes_back
        else tiling.tile_n // product_tiles(problem.product)[1]
    )


def product_tiles(product: Product) -> tuple[int, int]:
    """How many of the epilogue's products a tile holds along M, and along N."""
    return (product.accumulators, 1) if product.joins_rows else (1, product.accumulators)
