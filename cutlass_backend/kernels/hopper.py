"""What the two SM90 families share: the card's limits, and how TMA loads an operand."""

from dataclasses import replace

from cutlass_backend.ir.problem import Problem
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import Tiling

ARCH = 90
SHARED_BYTES = 227 * 1024
LINE_BYTES = 128  # of one row of an operand in one step along K: the widest swizzle


def with_ragged_ends(problem: Problem) -> Problem:
    """TMA fills the end of a line with zeros, so one kernel serves lines of any length."""
    return replace(problem, a=replace(problem.a, whole=1), b=replace(problem.b, whole=1))


def tile_k(problem: Problem) -> int:
    return LINE_BYTES // problem.product.multiplied.size


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    return (tiling.tile_m * problem.product.a.size + tiling.tile_n * problem.product.b.size) * tile_k(problem)


def promotes(product: Product) -> bool:
    """Whether partial sums move to fp32 registers after each step along K. FP8 tensor cores keep only 22 bits."""
    return product.multiplied.is_fp8 and not product.fast_accumulation


def consumers(tiling: Tiling) -> int:
    """How many warpgroups of a block multiply."""
    return 2 if tiling.ping_pong else {64: 1, 192: 3}.get(tiling.tile_m, 2)
