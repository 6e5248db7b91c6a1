"""The `collective` family: CUTLASS 3.x's CollectiveBuilder with an EVT. A build takes about a minute, under nvcc."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import Access, Problem
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import hopper, hopper_model
from cutlass_backend.kernels.spec import Schedule, Tiling

estimate, walks = hopper_model.estimate, hopper_model.walks

_TILES = (
    (Schedule.PING_PONG, 128, 128),
    (Schedule.PING_PONG, 128, 192),
    (Schedule.COOPERATIVE, 128, 256),
    (Schedule.COOPERATIVE, 256, 128),
    (Schedule.PING_PONG, 64, 128),
)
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
    return access.suits_tma and access.dtype.is_float and not access.dtype.is_fp8


def adapt(problem: Problem, arch: int) -> Problem:
    problem, dtype = hopper.adapt(problem, arch), problem.product.a
    if not dtype.is_half or problem.product != Product(dtype, dtype):
        raise UnsupportedError("it takes one product of float16 or bfloat16 operands")
    if not any(map(_by_tma, problem.outputs)):
        raise UnsupportedError("it needs a floating-point output whose pitch is a multiple of 16 bytes")
    return problem


def tilings(problem: Problem, arch: int) -> Iterator[Tiling]:
    return (Tiling(*tile, *cluster) for tile, cluster in itertools.product(_TILES, _CLUSTERS))


def plan(problem: Problem, tiling: Tiling, arch: int) -> Plan:
    """Gives tensors TMA buffers, outputs first, while the main loop keeps enough stages. The rest move directly."""
    subtile = (64 if tiling.ping_pong else 128) * 32
    vectors = sum(tiling.tile_n * access.dtype.size + 128 for access in problem.inputs)
    main = [_by_tma(access) for access in problem.outputs].index(True)
    main_bytes = subtile * _STORE_STAGES * problem.outputs[main].dtype.size
    room = hopper.SHARED_BYTES - 4096 - vectors - _MIN_STAGES * hopper.stage_bytes(problem, tiling) - main_bytes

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
