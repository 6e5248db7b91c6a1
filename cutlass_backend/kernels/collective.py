"""The `collective` family: CUTLASS 3.x's CollectiveBuilder with an EVT. A build takes about a minute, under nvcc."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import Access, Problem
from cutlass_backend.kernels.spec import SHARED_BYTES, Tiling

ARCHS: tuple[int, ...] = (90,)

_TILES = ((True, 128, 128), (True, 128, 192), (False, 128, 256), (False, 256, 128), (True, 64, 128))
_CLUSTERS = ((2, 1), (1, 2), (1, 1))

_MIN_STAGES = 3
_LOAD_STAGES, _STORE_STAGES = 4, 2  # as CUTLASS's epilogue builder chooses them


@dataclass(frozen=True)
class Plan:
    main_output: int  # the collective's D
    source_input: int  # the collective's C, or -1
    tma_inputs: tuple[bool, ...]
    tma_outputs: tuple[bool, ...]


def _by_tma(access: Access) -> bool:
    return access.suits_tma and access.dtype.is_float


def tilings(problem: Problem) -> Iterator[Tiling]:
    if not any(map(_by_tma, problem.outputs)):
        raise UnsupportedError("it needs a floating-point output whose pitch is a multiple of 16 bytes")
    return (Tiling(*tile, *cluster) for tile, cluster in itertools.product(_TILES, _CLUSTERS))


def plan(problem: Problem, tiling: Tiling) -> Plan:
    """Gives tensors TMA buffers, outputs first, while the main loop keeps enough stages. The rest move directly."""
    subtile = (64 if tiling.ping_pong else 128) * 32
    vectors = sum(tiling.tile_n * access.dtype.size + 128 for access in problem.inputs)
    main = [_by_tma(access) for access in problem.outputs].index(True)
    main_bytes = subtile * _STORE_STAGES * problem.outputs[main].dtype.size
    room = SHARED_BYTES - 4096 - vectors - _MIN_STAGES * tiling.stage_bytes - main_bytes

    def claim(access: Access, stages: int) -> bool:
        nonlocal room
        needed = subtile * stages * access.dtype.size
        if not _by_tma(access) or needed > room:
            return False
        room -= needed
        return True

    outputs = tuple(index == main or claim(access, _STORE_STAGES) for index, access in enumerate(problem.outputs))
    inputs = tuple(claim(access, _LOAD_STAGES) for access in problem.inputs)
    return Plan(main, inputs.index(True) if any(inputs) else -1, inputs, outputs)
