"""Which tensors of a `collective` kernel's epilogue move by TMA."""

from dataclasses import dataclass

from cutlass_backend.ir.problem import Access, Problem
from cutlass_backend.kernels import hopper
from cutlass_backend.kernels.spec import Tiling

_MIN_STAGES = 3
_LOAD_STAGES, _STORE_STAGES = 4, 2  # as CUTLASS's epilogue builder chooses them


@dataclass(frozen=True)
class CollectiveConfig:
    main_output: int  # the collective's D
    source_input: int  # the collective's C, or -1
    tma_inputs: tuple[bool, ...]
    tma_outputs: tuple[bool, ...]


def can_use_tma(access: Access) -> bool:
    return access.suits_tma and access.dtype.is_float and not access.dtype.is_fp8


def configure(problem: Problem, tiling: Tiling, arch: int) -> CollectiveConfig:
    """Gives tensors TMA buffers, outputs first, while the main loop keeps enough stages. The rest move directly."""
    subtile = (64 if tiling.ping_pong else 128) * 32
    vectors = sum(access.dtype.bytes_for(tiling.tile_n) + 128 for access in problem.inputs)
    main = [can_use_tma(access) for access in problem.outputs].index(True)
    main_bytes = problem.outputs[main].dtype.bytes_for(subtile * _STORE_STAGES)
    room = hopper.SHARED_BYTES - 4096 - vectors - _MIN_STAGES * hopper.stage_bytes(problem, tiling) - main_bytes

    def claim(access: Access, stages: int) -> bool:
        nonlocal room
        needed = access.dtype.bytes_for(subtile * stages)
        if not can_use_tma(access) or needed > room:
            return False
        room -= needed
        return True

    outputs = tuple(index == main or claim(access, _STORE_STAGES) for index, access in enumerate(problem.outputs))
    inputs = tuple(claim(access, _LOAD_STAGES) for access in problem.inputs)
    return CollectiveConfig(main, inputs.index(True) if any(inputs) else -1, inputs, outputs)
