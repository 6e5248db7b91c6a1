"""The `sm80` family: CUTLASS 2.x's main loops and EVT, for any card from Turing on and operands of any alignment."""

import math
from collections.abc import Iterator

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.problem import OperandLayout, Problem, Sizes
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.family import Family, Shortlist
from cutlass_backend.kernels.sm80 import config
from cutlass_backend.kernels.spec import Device, Schedule, TileOrder, Tiling
from cutlass_backend.version import TEMPLATES

_PRODUCTS = {
    *((dtype, dtype) for dtype in (DType.F16, DType.BF16, DType.F32, DType.I8)),
    *((DType.I8, dtype) for dtype in (DType.F16, DType.BF16)),
}

_MIXED_TILES = ((128, 128), (128, 64), (128, 32))

# Round figures for one SM of an A100, on 16-bit operands.
_MACS_PER_CYCLE, _L2_BYTES_PER_CYCLE, _STEP_CYCLES = 1024, 32, 50


def _check_types(problem: Problem, arch: int) -> None:
    product = problem.product
    if (product.a, product.b) not in _PRODUCTS:
        raise UnsupportedError(f"it has no kernel for {product.a.native} times {product.b.native}")
    if arch < config.AMPERE and product != Product(DType.F16, DType.F16):
        raise UnsupportedError(f"on sm_{arch} it takes float16 operands only")
    if product.a is DType.I8 and not (problem.a.k_major and problem.b.k_major):
        raise UnsupportedError("with an int8 operand, both must be contiguous along K")
    if product.is_mixed and min(problem.a.whole, problem.b.whole) < ALIGNMENT:
        raise UnsupportedError(f"operands of two types must be aligned to {ALIGNMENT} bytes")
    dtypes = [value.dtype for values in (problem.inputs, problem.outputs, problem.epilogue.nodes) for value in values]
    if arch < config.ADA and any(dtype.is_fp8 for dtype in dtypes):
        raise UnsupportedError(f"FP8 needs sm_{config.ADA} or later")


class Sm80(Family):
    name = "sm80"
    template = TEMPLATES / "sm80.cu.j2"
    header = "cutlass_backend/sm80/kernel.cuh"
    shortlist = Shortlist(default=3, max_autotune=6)
    last_resort = True  # it uses none of a newer card's own instructions

    configure = staticmethod(config.configure)

    def runs_on(self, arch: int) -> bool:
        return arch >= config.TURING

    def _adapt(self, problem: Problem, arch: int) -> Problem:
        """Operands move in pieces of 16 bytes, of 4, or of one element."""
        _check_types(problem, arch)
        widths = (ALIGNMENT, config.ASYNC_BYTES) if config.is_asynchronous(problem, arch) else (ALIGNMENT,)

        def coarse(operand: OperandLayout, dtype: DType) -> OperandLayout:
            width = next((width for width in widths if width <= operand.whole), dtype.bytes_for(1))
            return OperandLayout(operand.k_major, width, width)

        return problem.with_operands_alone_aligned(
            coarse(problem.a, problem.product.a), coarse(problem.b, problem.product.b)
        )

    def tilings(self, problem: Problem, arch: int) -> Iterator[Tiling]:
        """An operand that is not K-major comes in panels of 64."""
        for m, n in _MIXED_TILES if problem.product.is_mixed else config.WARP_TILES:
            if (problem.a.k_major or m >= 64) and (problem.b.k_major or n >= 64):
                yield Tiling(Schedule.MULTISTAGE, m, n)

    def estimate(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
        """A narrow load costs as much as a wide one."""
        m, n, product = tiling.tile_m, tiling.tile_n, problem.product
        tile_k = config.configure(problem, tiling, device.arch).tile_k
        multiply = m * n * tile_k * product.b.bits / 16 / _MACS_PER_CYCLE
        loads = tile_k * (product.a.bytes_for(m) / problem.a.whole + product.b.bytes_for(n) / problem.b.whole)
        fetch = loads * ALIGNMENT / _L2_BYTES_PER_CYCLE
        main_loop = math.ceil(sizes.k / tile_k) * (max(multiply, fetch) + min(multiply, fetch) / 4 + _STEP_CYCLES)
        epilogue = m * n / 64 * (2 + len(problem.epilogue.ops) + len(problem.inputs) + len(problem.outputs))
        return 2000 + math.ceil(sizes.batch * math.prod(tiling.grid(sizes)) / device.sm_count) * (main_loop + epilogue)

    def tile_orders(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[TileOrder]:
        rows, columns = tiling.grid(sizes)
        if rows * columns <= device.sm_count:
            return [TileOrder()]
        sides = ((True, rows), (False, columns))
        return [
            TileOrder(swizzle, along_n) for along_n, breadth in sides for swizzle in (1, 4, 8) if swizzle <= breadth
        ]


FAMILY = Sm80()
