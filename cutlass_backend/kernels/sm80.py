"""The `sm80` family: CUTLASS 2.x's main loops and EVT, for any card from Turing on and operands of any alignment."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.problem import Operand, Problem, Sizes
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.kernels.spec import Device, Schedule, Tiling, Walk

_TURING, _AMPERE, _ADA = 75, 80, 89

_PRODUCTS = {
    *((dtype, dtype) for dtype in (DType.F16, DType.BF16, DType.F32, DType.I8)),
    *((DType.I8, dtype) for dtype in (DType.F16, DType.BF16)),
}

# A block's tile: one warp's.
_TILES = {
    (128, 256): (64, 64),
    (256, 128): (64, 64),
    (128, 128): (64, 64),
    (128, 64): (64, 32),
    (64, 128): (32, 64),
    (64, 64): (32, 32),
    (128, 32): (32, 32),
    (32, 128): (32, 32),
}
_MIXED_TILES = ((128, 128), (128, 64), (128, 32))

# The most that one block may have. Cards that are not listed have at least as much as Ada.
_SHARED_KILOBYTES = {_TURING: 64, 80: 163, 87: 163, _ADA: 99, 90: 227, 100: 227, 103: 227}
_ASYNC_BYTES = 4  # the least that cp.async moves
_MIN_STAGES, _MAX_STAGES = 3, 5  # with cp.async

# Round figures for one SM of an A100, on 16-bit operands.
_MACS_PER_CYCLE, _L2_BYTES_PER_CYCLE, _STEP_CYCLES = 1024, 32, 50


@dataclass(frozen=True)
class Plan:
    tile_k: int
    warp_m: int
    warp_n: int
    instruction_k: int
    stages: int
    shared_bytes: int  # the card's limit


def _check(problem: Problem, arch: int) -> None:
    product = problem.product
    if arch < _TURING:
        raise UnsupportedError(f"it has no kernel for sm_{arch}")
    if product.form is not Form.SINGLE:
        raise UnsupportedError("it takes one product at a time")
    if (product.a, product.b) not in _PRODUCTS:
        raise UnsupportedError(f"it has no kernel for {product.a.native} times {product.b.native}")
    if arch < _AMPERE and product != Product(DType.F16, DType.F16):
        raise UnsupportedError(f"on sm_{arch} it takes float16 operands only")
    if product.a is DType.I8 and not (problem.a.k_major and problem.b.k_major):
        raise UnsupportedError("with an int8 operand, both must be contiguous along K")
    if product.is_mixed and min(problem.a.whole, problem.b.whole) < ALIGNMENT:
        raise UnsupportedError(f"operands of two types must be aligned to {ALIGNMENT} bytes")
    if any(output.reduction for output in problem.outputs):
        raise UnsupportedError("it has no reductions")
    dtypes = [value.dtype for values in (problem.inputs, problem.outputs, problem.epilogue.nodes) for value in values]
    if arch < _ADA and any(dtype.is_fp8 for dtype in dtypes):
        raise UnsupportedError(f"FP8 needs sm_{_ADA} or later")


def adapt(problem: Problem, arch: int) -> Problem:
    """Operands move in pieces of 16 bytes, of 4, or of one element."""
    _check(problem, arch)
    widths = (ALIGNMENT, _ASYNC_BYTES) if _is_asynchronous(problem, arch) else (ALIGNMENT,)

    def coarse(operand: Operand, dtype: DType) -> Operand:
        width = next((width for width in widths if width <= operand.whole), dtype.size)
        return Operand(operand.k_major, width, width)

    return problem.with_operands_alone_aligned(
        coarse(problem.a, problem.product.a), coarse(problem.b, problem.product.b)
    )


def _is_asynchronous(problem: Problem, arch: int) -> bool:
    return arch >= _AMPERE and min(problem.a.whole, problem.b.whole) >= _ASYNC_BYTES


def tilings(problem: Problem, arch: int) -> Iterator[Tiling]:
    """An operand that is not K-major comes in panels of 64."""
    for m, n in _MIXED_TILES if problem.product.is_mixed else _TILES:
        if (problem.a.k_major or m >= 64) and (problem.b.k_major or n >= 64):
            yield Tiling(Schedule.MULTISTAGE, m, n)


def plan(problem: Problem, tiling: Tiling, arch: int) -> Plan:
    """Takes the longest step along K, and then the most stages, that leave room for eight warps on an SM."""
    product, (warp_m, warp_n) = problem.product, _TILES[tiling.tile_m, tiling.tile_n]
    limit = _SHARED_KILOBYTES.get(arch, _SHARED_KILOBYTES[_ADA]) * 1024
    room = limit * (tiling.tile_m // warp_m) * (tiling.tile_n // warp_n) // 8 - 512
    bytes_per_k = tiling.tile_m * product.a.size + tiling.tile_n * product.b.size
    tile_k, stages = 64 // product.a.size, 2
    if _is_asynchronous(problem, arch):
        wide = min(problem.a.whole, problem.b.whole) == ALIGNMENT and not product.is_mixed
        if wide and _MIN_STAGES * 2 * tile_k * bytes_per_k <= room:
            tile_k *= 2
        stages = min(max(room // (tile_k * bytes_per_k), _MIN_STAGES), _MAX_STAGES)
    return Plan(tile_k, warp_m, warp_n, (32 if arch >= _AMPERE else 16) // product.b.size, stages, limit)


def estimate(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
    """The kernel's time, in cycles. A narrow load costs as much as a wide one."""
    m, n, product = tiling.tile_m, tiling.tile_n, problem.product
    tile_k = plan(problem, tiling, device.arch).tile_k
    multiply = m * n * tile_k * product.b.size / 2 / _MACS_PER_CYCLE
    loads = tile_k * (m * product.a.size / problem.a.whole + n * product.b.size / problem.b.whole)
    fetch = loads * ALIGNMENT / _L2_BYTES_PER_CYCLE
    main_loop = math.ceil(sizes.k / tile_k) * (max(multiply, fetch) + min(multiply, fetch) / 4 + _STEP_CYCLES)
    epilogue = m * n / 64 * (2 + len(problem.epilogue.ops) + len(problem.inputs) + len(problem.outputs))
    return 2000 + math.ceil(sizes.batch * math.prod(tiling.grid(sizes)) / device.sm_count) * (main_loop + epilogue)


def walks(problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[Walk]:
    """The tile orders that are worth timing."""
    rows, columns = tiling.grid(sizes)
    if rows * columns <= device.sm_count:
        return [Walk()]
    sides = ((True, rows), (False, columns))
    return [Walk(swizzle, along_n) for along_n, breadth in sides for swizzle in (1, 4, 8) if swizzle <= breadth]
