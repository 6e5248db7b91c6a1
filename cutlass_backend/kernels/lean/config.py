"""How a `lean` kernel spends an SM's registers and shared memory."""

import itertools
import math
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import heads
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import Access, Problem
from cutlass_backend.ir.product import MAX_NORM_ROWS, Product, Ragged
from cutlass_backend.kernels import hopper
from cutlass_backend.kernels.spec import Tiling

_STOCK_MMA_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # the others are in a header that takes half a second to parse
_MMA_TYPES = {DType.F32: "TF32", DType.I8: "S8"}

_MIN_STAGES, _MAX_STAGES = 3, 24

# The epilogue's buffers, from the most comfortable to the smallest: (chunk width, input depth, output depth).
_RINGS = ((64, 4, 2), (64, 2, 2), (32, 4, 2), (32, 2, 2), (32, 2, 1), (16, 4, 2), (16, 2, 2), (16, 2, 1))


@dataclass(frozen=True)
class Buffers:
    stages: int
    chunk_n: int
    input_depth: int
    output_depth: int
    tma_inputs: tuple[bool, ...]
    tma_outputs: tuple[bool, ...]


@dataclass(frozen=True)
class LeanConfig(Buffers):
    consumers: int
    resident_blocks: int
    mma: str
    extended_mma: bool
    promotes: bool


def _slabs(tiling: Tiling) -> int:
    return tiling.tile_m // 64 // hopper.tile_consumers(tiling)


def _registers(product: Product, tiling: Tiling) -> int:
    """That a consumer thread needs for the main loop's data."""
    slabs, widened = _slabs(tiling), 32 * product.is_mixed
    return (slabs + hopper.promotes(product)) * tiling.tile_n // 2 + slabs * widened


def _finishing_warps(tiling: Tiling) -> int:
    """Those that end up with a tile's sums."""
    return 4 * hopper.consumers(tiling) // tiling.slices


def _epilogue_warps(problem: Problem, tiling: Tiling) -> int:
    return tiling.tile_n // 16 if problem.transposes_back else _finishing_warps(tiling)


def has_registers(problem: Problem, tiling: Tiling) -> bool:
    """Only the simplest producer makes do with so few that a consumer can have 208 for its data."""
    product = problem.product
    if _epilogue_warps(problem, tiling) > _finishing_warps(tiling):
        return False
    if hopper.resident_blocks(tiling) > 1:
        return _registers(product, tiling) <= (96 if tiling.slices == 1 else 48)
    is_simple = product.has_only_data and not tiling.splits_k
    return _registers(product, tiling) <= (128 if hopper.consumers(tiling) == 3 else 208 if is_simple else 192)


def _handover_bytes(problem: Problem, tiling: Tiling) -> int:
    """Through which warps hand one another a tile: the transposer, and the slices' sums."""
    transposer = (4 * tiling.tile_n * 68 + 16) * problem.transposes_back
    sums = 4 * tiling.tile_m * tiling.tile_n * (tiling.slices - 1)
    return transposer + sums


def has_stages(problem: Problem, tiling: Tiling) -> bool:
    """Whether enough stages fit beside the smallest of the epilogue's buffers."""
    room = hopper.shared_bytes(tiling) * 0.96 - _handover_bytes(problem, tiling)
    return max(_MIN_STAGES, 2 * tiling.slices) * hopper.stage_bytes(problem, tiling) <= room


def _mma(product: Product, tiling: Tiling) -> str:
    """The name of CUTLASS's atom."""
    a, b = (_MMA_TYPES.get(dtype, dtype.name) for dtype in (product.b if product.is_mixed else product.a, product.b))
    types = ("F32" if product.accumulator.is_float else "S32") + a + b
    source = "RS" if product.is_mixed else "SS" if product.b.is_half else "SS_TN"
    return f"MMA_64x{tiling.tile_n}x{product.b.elements_in(32)}_{types}_{source}"


def _scale_bytes(problem: Problem, tiling: Tiling) -> int:
    """Of one stage, as StageScales in scales.cuh counts them."""
    product, k = problem.product, hopper.tile_k(problem)
    total = 0
    sides = zip(
        (product.a_scales, product.b_scales), (tiling.tile_m, tiling.tile_n), hopper.product_tiles(product), strict=True
    )
    for scales, side, count in sides:
        if scales:
            words = side // math.gcd(side // count, scales.block_rows) * k // math.gcd(k, scales.block_k)
            total += 16 * math.ceil(words / 4)
    return total


def _table_bytes(product: Product, tiling: Tiling) -> int:
    """Of the groups' table, or of a norm's factors with their barriers."""
    if product.norm:
        return (
            4 * MAX_NORM_ROWS + 8
            if product.normalises
            else 8 * (tiling.tile_m if product.a_norm else tiling.tile_n) + 32
        )
    return 8 * (product.groups.count + 2) if product.groups else 0


def _widest_chunk(problem: Problem, tiling: Tiling) -> int:
    """What a chunk's width must divide: no chunk may lie across the edge of a tile, a head or a part of one."""
    nodes = [heads.numbers(node) for node in heads.nodes_in(problem.epilogue).values() if node.op != "within"]
    edges = [number for numbers in nodes if numbers[0] != heads.PAIR for number in numbers]
    edges += [read.period for read in problem.inputs if read.period]
    edges += [output.by_head.width * output.every for output in problem.outputs if output.by_head]
    return math.gcd(hopper.epilogue_width(problem, tiling), *edges)


def _stores_chunks(product: Product, output: Access) -> bool:
    """Whether a chunk of the output is a box that TMA can store."""
    if output.has_aligned_columns:
        return product.ragged is not Ragged.ROWS
    if output.by_head and (output.by_head.tokens % 16 or output.every > 1):
        return False
    return output.has_aligned_rows and (output.every == 1 or (output.every == heads.PAIR and output.dtype.bits >= 16))


def _fit(problem: Problem, tiling: Tiling, inputs: tuple[bool, ...], outputs: tuple[bool, ...]) -> Buffers | None:
    """The best division of shared memory with these tensors on TMA, if there is one."""

    def bits(accesses: tuple[Access, ...], chosen: tuple[bool, ...]) -> list[int]:
        return [access.dtype.bits // access.every for access in itertools.compress(accesses, chosen)]

    read, written = bits(problem.inputs, inputs), bits(problem.outputs, outputs)
    product, warps, stage = problem.product, 4 * hopper.consumers(tiling), hopper.stage_bytes(problem, tiling)
    crowded = _slabs(tiling) * tiling.tile_n // 2 >= (96 if hopper.consumers(tiling) == 3 else 192)
    crowded = crowded and len(problem.outputs) > 1
    crowded |= problem.transposes_back and (tiling.tile_m > 128 or hopper.resident_blocks(tiling) > 1)
    fits = []
    for chunk_n, input_depth, output_depth in _RINGS:
        widest_line = chunk_n * max(read + written, default=0) // 8
        if _widest_chunk(problem, tiling) % chunk_n or widest_line > hopper.LINE_BYTES:
            continue
        if chunk_n == 64 and crowded:  # the results would spill
            continue
        rings = 16 * chunk_n * (input_depth * sum(read) + output_depth * sum(written)) // 8  # bytes, of one warp
        buffers = _epilogue_warps(problem, tiling) * rings + warps * 8 * input_depth
        buffers += _table_bytes(product, tiling) + _handover_bytes(problem, tiling)
        barriers = 8 * (3 if product.normalises else 2)  # bytes, of one stage
        room = hopper.shared_bytes(tiling) - buffers - 8
        stages = min(room // (stage + _scale_bytes(problem, tiling) + barriers), _MAX_STAGES)
        stages -= stages % tiling.slices
        if stages >= _MIN_STAGES:
            fits.append(Buffers(stages, chunk_n, input_depth, output_depth, inputs, outputs))
    # Measured on an H200 at K = 1024: chunks of 16 cost up to 25%, and a single output buffer up to 7%, while a stage
    # beyond the fourth gains 1-4%. With several tensors on TMA, wide chunks are worth more than that stage.
    enough = (200 if len(read + written) == 1 else 180) * 1024 // stage // hopper.resident_blocks(tiling)

    def merit(fit: Buffers) -> tuple[int, ...]:
        return (fit.chunk_n > 16, min(fit.stages, 4), fit.output_depth, min(fit.stages, enough))

    return max(fits, key=merit, default=None)


def configure(problem: Problem, tiling: Tiling, arch: int) -> LeanConfig:
    """Moves every tensor by TMA that can be. When shared memory runs short, the last inputs are loaded directly.

    A scattered output counts as moved by TMA, because it passes through the same buffers.
    """
    if not has_stages(problem, tiling):  # a tiling that an earlier release stored
        raise UnsupportedError(f"the tile {tiling} has no room for {_MIN_STAGES} stages of {problem.product}")
    count, product = len(problem.inputs), problem.product
    from_afar = heads.inputs_read_from_afar(problem.epilogue)  # a buffer holds only the current chunk
    by_tma = [access.suits_tma and index not in from_afar for index, access in enumerate(problem.inputs)]
    by_tma += (_stores_chunks(product, output) for output in problem.outputs)
    in_place = [count + index for index, access in enumerate(problem.outputs) if access.row_index is None]
    direct_first = iter([*reversed(range(count)), *reversed(in_place)])
    while not (buffers := _fit(problem, tiling, tuple(by_tma[:count]), tuple(by_tma[count:]))):
        by_tma[next(direct_first)] = False
    return LeanConfig(
        **vars(buffers),
        consumers=hopper.consumers(tiling),
        resident_blocks=hopper.resident_blocks(tiling),
        mma=_mma(product, tiling),
        extended_mma=tiling.tile_n not in _STOCK_MMA_WIDTHS,
        promotes=hopper.promotes(product),
    )
