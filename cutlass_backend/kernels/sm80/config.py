"""The warp tile, the step along K and the number of stages of an `sm80` kernel, on each card."""

from dataclasses import dataclass

from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.problem import Problem
from cutlass_backend.kernels.spec import Tiling

TURING, AMPERE, ADA = 75, 80, 89

# For each tile of a block, the tile of one of its warps.
WARP_TILES = {
    (128, 256): (64, 64),
    (256, 128): (64, 64),
    (128, 128): (64, 64),
    (128, 64): (64, 32),
    (64, 128): (32, 64),
    (64, 64): (32, 32),
    (128, 32): (32, 32),
    (32, 128): (32, 32),
}

# The most shared memory that one block may have. Cards that are not listed have at least as much as Ada.
_SHARED_KILOBYTES = {TURING: 64, 80: 163, 87: 163, ADA: 99, 90: 227, 100: 227, 103: 227}
ASYNC_BYTES = 4  # the least that cp.async moves
_MIN_STAGES, _MAX_STAGES = 3, 5  # with cp.async


@dataclass(frozen=True)
class Sm80Config:
    tile_k: int
    warp_m: int
    warp_n: int
    instruction_k: int
    stages: int
    shared_bytes: int  # the card's limit


def is_asynchronous(problem: Problem, arch: int) -> bool:
    """Whether cp.async can load the operands."""
    return arch >= AMPERE and min(problem.a.whole, problem.b.whole) >= ASYNC_BYTES


def configure(problem: Problem, tiling: Tiling, arch: int) -> Sm80Config:
    """Takes the longest step along K, and then the most stages, that leave room for eight warps on an SM."""
    product, (warp_m, warp_n) = problem.product, WARP_TILES[tiling.tile_m, tiling.tile_n]
    limit = _SHARED_KILOBYTES.get(arch, _SHARED_KILOBYTES[ADA]) * 1024
    room = limit * (tiling.tile_m // warp_m) * (tiling.tile_n // warp_n) // 8 - 512
    bytes_per_k = product.a.bytes_for(tiling.tile_m) + product.b.bytes_for(tiling.tile_n)
    tile_k, stages = product.a.elements_in(64), 2
    if is_asynchronous(problem, arch):
        wide = min(problem.a.whole, problem.b.whole) == ALIGNMENT and not product.is_mixed
        if wide and _MIN_STAGES * 2 * tile_k * bytes_per_k <= room:
            tile_k *= 2
        stages = min(max(room // (tile_k * bytes_per_k), _MIN_STAGES), _MAX_STAGES)
    return Sm80Config(tile_k, warp_m, warp_n, product.b.elements_in(32 if arch >= AMPERE else 16), stages, limit)
