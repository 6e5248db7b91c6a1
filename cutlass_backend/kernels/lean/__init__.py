"""The `lean` family: our own Hopper kernel on CUTLASS's arch layer. It builds in seconds, under NVRTC."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import heads, int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.operands import Role
from cutlass_backend.ir.problem import Problem
from cutlass_backend.ir.product import Form, Product, Scales
from cutlass_backend.ir.reduction import GROUP_COLUMNS
from cutlass_backend.kernels import hopper, hopper_energy, hopper_model
from cutlass_backend.kernels.family import Family, Shortlist
from cutlass_backend.kernels.lean import config, routed
from cutlass_backend.kernels.spec import Schedule, Tiling
from cutlass_backend.version import TEMPLATES

# (schedule, tile M): tile widths.
_WIDTHS = {
    (Schedule.PING_PONG, 64): (16, 32, 48, 64, 96, 128, 256),
    (Schedule.PING_PONG, 128): (32, 64, 96, 128, 160, 176, 192, 208),
    (Schedule.COOPERATIVE, 64): (16, 32, 48, 64, 96, 128, 256),
    (Schedule.COOPERATIVE, 128): (16, 32, 64, 96, 128, 160, 192, 224, 256),
    (Schedule.COOPERATIVE, 192): (96, 128, 192),
    (Schedule.COOPERATIVE, 256): (64, 96, 128, 160, 192),
    (Schedule.CO_RESIDENT, 64): (16, 32, 48, 64),
    (Schedule.CO_RESIDENT, 128): (16, 32),
}
# A gate that joins rows needs two slabs for each consumer, however few rows the activations have.
_STACKED_WIDTHS = {(Schedule.COOPERATIVE, 256): (16, 32, 48, 64, 96, 128), (Schedule.CO_RESIDENT, 128): (16, 32)}
# For narrow weights with few rows, under sliced-K. (schedule, tile M, slices): tile widths.
_SLICED_WIDTHS = {
    (Schedule.CO_RESIDENT, 64, 2): (16, 32),
    (Schedule.COOPERATIVE, 64, 3): (16, 32, 64),
    (Schedule.COOPERATIVE, 128, 2): (16, 32, 64),
    (Schedule.COOPERATIVE, 128, 3): (16, 32),
}
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
_MOST_WAITING = 32  # blocks that wait for one another. Those of several streams then still fit on the card together.


def _is_multipliable(product: Product) -> bool:
    a, b = product.a, product.b
    if product.is_mixed:
        return b.is_half and (a.is_fp8 or a.is_int4 or a is DType.I8)
    return (a.is_fp8 and b.is_fp8) or (a is b and a in (DType.BF16, DType.F16, DType.F32, DType.I8))


def _has_its_scales(product: Product) -> bool:
    """FP8 operands may both have a scale for each step. int4 weights must have theirs."""
    a, b = product.a_scales, product.b_scales
    if product.a.is_int4:
        groups = [Scales(DType.BF16, 1, group, a.nibbles) for group in int4.GROUPS if a and a.nibbles]
        return a in groups and not b and product.b is DType.BF16
    blocks = [Scales(DType.F32, rows, 128) for rows in (1, 128)]
    return not (a or b) or (hopper.promotes(product) and a in blocks and b in blocks)


def _column_unit(problem: Problem) -> int:
    """What the width of the epilogue's tile must be a multiple of."""
    units = [GROUP_COLUMNS for output in problem.outputs if output.reduction and not output.reduction.over_rows]
    widths = [heads.numbers(node)[0] for node in heads.nodes_in(problem.epilogue).values()]
    widths += [output.every for output in problem.outputs]
    return math.lcm(*units, *(width for width in widths if width != problem.row_width))


def waiting_blocks(problem: Problem, tiling: Tiling) -> int:
    """How many must run at once, to reduce whole rows together."""
    columns = math.ceil((problem.row_width or 0) / (tiling.tile_n * tiling.cluster_n))
    return columns * tiling.cluster_m * tiling.cluster_n


def _can_reduce_rows(problem: Problem, tiling: Tiling) -> bool:
    return not problem.row_width or (not tiling.splits_k and waiting_blocks(problem, tiling) <= _MOST_WAITING)


def _suits(product: Product, tiling: Tiling) -> bool:
    """Casting or promoting makes a consumer wait for each step's WGMMAs, which idles ping-pong's tensor cores.

    For any other product, ping-pong is at least as fast as a cooperative block with one consumer.
    """
    if product.normalises and (tiling.cluster_m * tiling.cluster_n > 1 or hopper.consumers(tiling) == 3):
        return False  # each block scales a copy of its own, and its producer needs registers for that
    if tiling.schedule is Schedule.CO_RESIDENT or tiling.slices > 1:  # narrow weights, which only one block reads
        return product.is_mixed and tiling.cluster_m * tiling.cluster_n == 1
    if product.is_mixed or hopper.promotes(product):
        return not tiling.ping_pong
    return tiling.ping_pong or tiling.tile_m > 64


class Lean(Family):
    name = "lean"
    forms = frozenset({Form.SINGLE, Form.GATED, Form.SUMMED, Form.SIBLINGS})
    roles = frozenset(Role)
    reduces = True
    indexes_rows = True
    knows_heads = True
    operand_alignment = ALIGNMENT
    template = TEMPLATES / "lean.cu.j2"
    header = "cutlass_backend/lean/kernel.cuh"
    target_suffix = "a"
    shortlist = Shortlist(default=6, max_autotune=12)

    configure = staticmethod(config.configure)
    estimate = staticmethod(hopper_model.estimate)
    tile_orders = staticmethod(hopper_model.tile_orders)
    slowdown = staticmethod(hopper_energy.slowdown)

    def runs_on(self, arch: int) -> bool:
        return arch == hopper.ARCH

    def _adapt(self, problem: Problem, arch: int) -> Problem:
        product = problem.product
        if not _is_multipliable(product):
            raise UnsupportedError(f"it has no kernel for {product.a.native} times {product.b.native} in this form")
        if not _has_its_scales(product) or (product.a_scales and product.index_slots):
            raise UnsupportedError("it has no kernel for these block scales")
        for operand, dtype in ((problem.a, product.a), (problem.b, product.b)):
            if not (operand.k_major or dtype.is_half):
                raise UnsupportedError(f"an operand of {dtype.native} must be contiguous along K")
        if problem.head_widths and (product.accumulators > 1 or not any(self.tilings(problem, arch))):
            raise UnsupportedError("it has no tile that holds whole heads of this product")
        if problem.row_width and (
            product.groups or product.is_mixed or product.form.shares_a or not product.a.is_float
        ):
            raise UnsupportedError("it reduces whole rows only of a plain or summed product of floats")
        if product.rank and (
            product.roles != {Role.DATA, Role.ADAPTER} or product.is_mixed or product.form.sums_products
        ):
            raise UnsupportedError("it adapts only plain operands of one type")
        side = "a" if product.a_norm else "b"
        layout = getattr(problem, side)
        if product.norm and not (
            product.is_dense and not product.form.sums_products and getattr(product, side).is_half
        ):
            raise UnsupportedError("it normalises only a 16-bit operand, with no groups, index or sum")
        if not product.normalises:
            return routed.accept(problem)
        if not (layout.k_major and layout.whole == ALIGNMENT):
            raise UnsupportedError(f"it normalises only rows that are multiples of {ALIGNMENT} bytes")
        return replace(routed.accept(problem), **{side: layout})

    def tilings(self, problem: Problem, arch: int) -> Iterator[Tiling]:
        product = problem.product
        stacked, beside = hopper.product_tiles(product)
        unit, b_unit = _column_unit(problem), beside * (16 if problem.b.k_major else 32)  # a chunk, or a panel of B
        shapes = {(*key, 1): widths for key, widths in (_STACKED_WIDTHS if stacked > 1 else _WIDTHS).items()}
        shapes |= {key: widths for key, widths in _SLICED_WIDTHS.items() if key[1] >= 64 * stacked}
        for (schedule, tile_m, slices), widths in shapes.items():
            for tile_n, cluster, splits_k in itertools.product(widths, _CLUSTERS, (False, True)):
                tiling = Tiling(schedule, tile_m, tile_n, *cluster, splits_k, slices)
                divides = tile_n % b_unit == 0 and hopper.epilogue_width(problem, tiling) % unit == 0
                fits = divides and config.has_registers(problem, tiling) and config.has_stages(problem, tiling)
                if (
                    fits
                    and routed.allows(problem, tiling)
                    and _suits(product, tiling)
                    and _can_reduce_rows(problem, tiling)
                ):
                    yield tiling


FAMILY = Lean()
