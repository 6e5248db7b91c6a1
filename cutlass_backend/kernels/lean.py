"""The `lean` family: templates/include/cutlass_backend/lean. It builds in seconds, under NVRTC."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import Access, Problem
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import hopper, hopper_model
from cutlass_backend.kernels.spec import Schedule, Tiling

estimate, walks = hopper_model.estimate, hopper_model.walks

# (ping-pong, tile M): tile widths. A consumer thread has room for 208 accumulators.
_WIDTHS = {
    (True, 64): (32, 64, 128, 256),
    (True, 128): (32, 64, 96, 128, 160, 176, 192, 208),
    (False, 128): (64, 128, 192, 224, 256),
    (False, 256): (96, 128, 160, 192),
}
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
_STOCK_MMA_WIDTHS = (32, 64, 96, 128, 192, 256)

_BARRIER_BYTES = 512
_ROWS_PER_BUFFER = 8 * 16  # a chunk for each consumer warp
_MIN_STAGES, _MAX_STAGES = 3, 8

# The epilogue's buffers, from the most comfortable to the smallest: (chunk width, input depth, output depth).
_RINGS = ((64, 4, 2), (64, 2, 2), (32, 4, 2), (32, 2, 2), (32, 2, 1), (16, 4, 2), (16, 2, 2), (16, 2, 1))


@dataclass(frozen=True)
class Plan:
    stages: int
    chunk_n: int
    input_depth: int
    output_depth: int
    tma_inputs: tuple[bool, ...]
    tma_outputs: tuple[bool, ...]
    extended_mma: bool


def adapt(problem: Problem, arch: int) -> Problem:
    problem, dtype = hopper.adapt(problem, arch), problem.product.a
    if not dtype.is_half or problem.product != Product(dtype, dtype) or any(o.reduction for o in problem.outputs):
        raise UnsupportedError("it takes one product of float16 or bfloat16 operands")
    return problem


def tilings(problem: Problem, arch: int) -> Iterator[Tiling]:
    for (ping_pong, tile_m), widths in _WIDTHS.items():
        for tile_n, cluster in itertools.product(widths, _CLUSTERS):
            if problem.b.k_major or tile_n % 64 == 0:  # an N-major B comes in panels of 64
                yield Tiling(Schedule.PING_PONG if ping_pong else Schedule.COOPERATIVE, tile_m, tile_n, *cluster)


def _fit(problem: Problem, tiling: Tiling, inputs: tuple[bool, ...], outputs: tuple[bool, ...]) -> Plan | None:
    """The best division of shared memory with these tensors on TMA, if there is one."""

    def sizes(accesses: tuple[Access, ...], chosen: tuple[bool, ...]) -> list[int]:
        return [access.dtype.size for access in itertools.compress(accesses, chosen)]

    read, written = sizes(problem.inputs, inputs), sizes(problem.outputs, outputs)
    accumulators = tiling.tile_m * tiling.tile_n // (128 if tiling.ping_pong else 256)
    plans = []
    for chunk_n, input_depth, output_depth in _RINGS:
        if tiling.tile_n % chunk_n or chunk_n * max(read + written, default=1) > 128:
            continue
        if chunk_n == 64 and len(problem.outputs) > 1 and accumulators >= 192:  # the results would spill
            continue
        buffers = _ROWS_PER_BUFFER * chunk_n * (input_depth * sum(read) + output_depth * sum(written))
        stages = min(
            (hopper.SHARED_BYTES - _BARRIER_BYTES - buffers) // hopper.stage_bytes(problem, tiling), _MAX_STAGES
        )
        if stages >= _MIN_STAGES:
            extended = tiling.tile_n not in _STOCK_MMA_WIDTHS
            plans.append(Plan(stages, chunk_n, input_depth, output_depth, inputs, outputs, extended))
    # Measured on an H200 at K = 1024: chunks of 16 cost up to 25%, and a single output buffer up to 7%, while a stage
    # beyond the fourth gains 1-4%. With several tensors on TMA, wide chunks are worth more than that stage.
    enough = (200 if len(read + written) == 1 else 180) * 1024 // hopper.stage_bytes(problem, tiling)

    def merit(plan: Plan) -> tuple[int, ...]:
        return (plan.chunk_n > 16, min(plan.stages, 4), plan.output_depth, min(plan.stages, enough))

    return max(plans, key=merit, default=None)


def plan(problem: Problem, tiling: Tiling, arch: int) -> Plan:
    """Moves every tensor by TMA that can be. When shared memory runs short, the last inputs are loaded directly."""
    count = len(problem.inputs)
    by_tma = [access.suits_tma for access in problem.inputs + problem.outputs]
    direct_first = iter([*reversed(range(count)), *reversed(range(count, len(by_tma)))])
    while not (found := _fit(problem, tiling, tuple(by_tma[:count]), tuple(by_tma[count:]))):
        by_tma[next(direct_first)] = False
    return found
