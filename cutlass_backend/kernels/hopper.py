"""What the two SM90 families share: their limits, and TMA's demands on an operand."""

from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.problem import Problem
from cutlass_backend.kernels.spec import Tiling

SHARED_BYTES = 227 * 1024
LINE_BYTES = 128  # of one row of an operand in one step along K: the widest swizzle


def adapt(problem: Problem, arch: int) -> Problem:
    if arch != 90:
        raise UnsupportedError(f"it has no kernel for sm_{arch}")
    if not problem.product.a.in_kernels:
        raise UnsupportedError(f"it has no kernel for {problem.product.a.native}")
    if min(problem.a.start, problem.b.start) < ALIGNMENT:
        raise UnsupportedError(f"the address or the pitch of an operand is not a multiple of {ALIGNMENT} bytes")
    return replace(problem, a=replace(problem.a, whole=1), b=replace(problem.b, whole=1))  # TMA fills ragged ends


def tile_k(problem: Problem) -> int:
    return LINE_BYTES // problem.product.multiplied.size


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    return (tiling.tile_m * problem.product.a.size + tiling.tile_n * problem.product.b.size) * tile_k(problem)
