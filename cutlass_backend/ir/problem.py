"""A fused GEMM as a kernel sees it.

A `Problem` is what a kernel is compiled for, and a `Geometry` what it is told at run time. Kernels always write their
first output row-major: for a column-major one, both describe the transposed GEMM, with `a` and `b` exchanged.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Layout, Levels, Workload

MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and run up to a cluster's tile past the edge
MAX_ELEMENTS = 2**34  # of the output, with rows counted in eights: so are the counters of tiles and vectors


class Step(enum.Enum):
    """See access.cuh."""

    NONE = "kNone"
    UNIT = "kUnit"
    STRIDED = "kStrided"
    SPLIT = "kSplit"


class Align(enum.Enum):
    """See access.cuh."""

    ELEMENT = "kElement"
    START = "kStart"
    WHOLE = "kWhole"


@dataclass(frozen=True)
class Access:
    dtype: DType
    batch: Step = Step.NONE
    row: Step = Step.NONE
    column: Step = Step.NONE
    align: Align = Align.ELEMENT
    by_value: bool = False

    @property
    def suits_tma(self) -> bool:
        matrix = (self.batch, self.row, self.column) == (Step.STRIDED, Step.STRIDED, Step.UNIT)
        return matrix and self.align is not Align.ELEMENT


@dataclass(frozen=True)
class Problem:
    dtype: DType
    a_k_major: bool
    b_k_major: bool
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    epilogue: Epilogue


@dataclass(frozen=True)
class Sizes:
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, (self.batch, self.m, self.n, self.k)[self.batch == 1 :]))

    @property
    def volume(self) -> int:
        return self.batch * self.m * self.n * self.k


class Axis(NamedTuple):
    """See abi.h."""

    stride: int = 0
    period: int = 0
    outer_stride: int = 0


class View(NamedTuple):
    batch: Axis
    row: Axis
    column: Axis
    aligned: bool

    @property
    def transposed(self) -> "View":
        return View(self.batch, self.column, self.row, self.aligned)


@dataclass(frozen=True)
class Geometry:
    sizes: Sizes
    views: tuple[View, ...]  # of A, B, the inputs and the outputs
    transposed: bool


def sizes_of(a: Sequence[int], b: Sequence[int]) -> Sizes:
    """The sizes of `a @ b`, given their shapes."""
    return Sizes(a[0] if len(a) == 3 else 1, a[-2], b[-1], a[-1])


def level_extents(levels: Levels, shape: Sequence[int], extent: int) -> list[int]:
    """How many steps each level takes along an axis that is `extent` long."""
    own = [math.prod(shape[dim] for dim in level) for level in levels]
    extents = [size if level else extent // max(math.prod(own), 1) for level, size in zip(levels, own, strict=True)]
    if levels and math.prod(extents) != extent:
        raise UnsupportedError(f"an input of shape {tuple(shape)} does not fit an axis of {extent}")
    return extents


def _stride(level: tuple[int, ...], layout: Layout) -> int:
    dims = [dim for dim in level if layout.shape[dim] != 1]
    for outer, inner in itertools.pairwise(dims):
        if layout.strides[outer] != layout.strides[inner] * layout.shape[inner]:
            raise UnsupportedError(f"the strides {layout.strides} cannot be flattened as they were when compiled")
    return layout.strides[dims[-1]] if dims else 0


def _axis(levels: Levels, layout: Layout, extent: int) -> Axis:
    extents = level_extents(levels, layout.shape, extent)
    if len(levels) == 2:
        return Axis(_stride(levels[1], layout), extents[1], _stride(levels[0], layout))
    return Axis(_stride(levels[0], layout)) if levels else Axis()


def matrix_view(layout: Layout) -> View:
    """A dimension of size 1 may have any stride. It gets 1 if the other dimension lacks it, and 0 if not."""
    *batch, rows, columns = (s if size > 1 else 0 for size, s in zip(layout.shape, layout.strides, strict=True))
    if layout.shape[-1] == 1 and rows != 1:
        columns = 1
    elif layout.shape[-2] == 1 and columns != 1:
        rows = 1
    return View(Axis(*batch), Axis(rows), Axis(columns), layout.aligned)


def measure(fusion: Fusion, layouts: Sequence[Layout]) -> Geometry:
    """The geometry of a call whose a, b, inputs and outputs have these layouts."""
    a, b, *rest = layouts
    sizes = sizes_of(a.shape, b.shape)
    extents = (sizes.batch, sizes.m, sizes.n)
    if sizes.volume == 0:
        raise UnsupportedError("the GEMM is empty")
    if max(*extents, sizes.k) > MAX_SIZE or sizes.batch * (sizes.m + 7) * (sizes.n + 7) > MAX_ELEMENTS:
        raise UnsupportedError(f"{sizes} is past the limit of 2^31 for a size, or of 2^34 output elements")
    operands = [matrix_view(a), matrix_view(b).transposed]
    others = []
    for read, layout in zip(fusion.inputs, rest, strict=False):
        batch, row, column = (_axis(levels, layout, size) for levels, size in zip(read.axes, extents, strict=True))
        others.append(View(batch, row, column, layout.aligned))
    others += map(matrix_view, rest[len(fusion.inputs) :])
    if fusion.outputs[0].column_major:
        views = (*reversed(operands), *(view.transposed for view in others))
        return Geometry(replace(sizes, m=sizes.n, n=sizes.m), views, transposed=True)
    return Geometry(sizes, (*operands, *others), transposed=False)


def _step(axis: Axis) -> Step:
    return Step.SPLIT if axis.period else {0: Step.NONE, 1: Step.UNIT}.get(axis.stride, Step.STRIDED)


def _alignment(view: View, dtype: DType, columns: int) -> Align:
    pitches = (view.batch.stride, view.batch.outer_stride, view.row.stride, view.row.outer_stride)
    if not view.aligned or view.column != Axis(1) or any(pitch * dtype.size % ALIGNMENT for pitch in pitches):
        return Align.ELEMENT
    return Align.START if columns * dtype.size % ALIGNMENT else Align.WHOLE


def _access(view: View, dtype: DType, columns: int) -> Access:
    batch, row = _step(view.batch), _step(view.row)
    if batch is Step.UNIT or (batch is Step.NONE and row is Step.STRIDED):  # one kernel for mm and bmm
        batch = Step.STRIDED
    return Access(dtype, batch, row, _step(view.column), _alignment(view, dtype, columns))


def _is_k_major(view: View, dtype: DType, name: str) -> bool:
    for k_major, lines in ((True, view), (False, view.transposed)):
        if _alignment(lines, dtype, 0) is not Align.ELEMENT:
            return k_major
    if 1 not in (view.row.stride, view.column.stride):
        raise UnsupportedError(f"{name} is neither row-major nor column-major")
    raise UnsupportedError(f"the address or the pitch of {name} is not a multiple of {ALIGNMENT} bytes")


def classify(fusion: Fusion, geometry: Geometry, check_operands: bool = True) -> Problem:
    """The most specific problem that `geometry` is an instance of."""
    views, n = geometry.views, geometry.sizes.n
    names = "BA" if geometry.transposed else "AB"
    a, b = (not check_operands or _is_k_major(views[i], fusion.dtype, names[i]) for i in range(2))
    inputs = tuple(
        Access(read.dtype, by_value=True) if read.by_value else _access(view, read.dtype, n)
        for read, view in zip(fusion.inputs, views[2:], strict=False)
    )
    outputs = []
    for output, view in zip(fusion.outputs, views[2 + len(inputs) :], strict=True):
        align = Align.ELEMENT if _alignment(view, output.dtype, n) is Align.ELEMENT else Align.START
        column = Step.UNIT if view.column == Axis(1) else Step.STRIDED
        outputs.append(Access(output.dtype, Step.STRIDED, Step.STRIDED, column, align))
    return Problem(fusion.dtype, a, b, inputs, tuple(outputs), fusion.epilogue)


def geometry_of(workload: Workload) -> Geometry:
    return measure(workload.fusion, (*workload.layouts, *workload.output_layouts))


def _covers(built: Access, found: Access) -> bool:
    def steps(general: Step, special: Step) -> bool:
        return general is special or (general is Step.STRIDED and special is not Step.SPLIT)

    order = list(Align)
    return (
        steps(built.batch, found.batch)
        and steps(built.row, found.row)
        and steps(built.column, found.column)
        and order.index(built.align) <= order.index(found.align)
    )


def covers(built: Problem, found: Problem) -> bool:
    """Whether a kernel that was built for one problem can run the other."""
    return (built.a_k_major, built.b_k_major) == (found.a_k_major, found.b_k_major) and all(
        map(_covers, built.inputs + built.outputs, found.inputs + found.outputs)
    )
