"""A fused GEMM as a kernel sees it.

A `Problem` is what a kernel is compiled for, and a `Geometry` what it is told at run time. Where
`Fusion.transposed` says so, both describe the transposed GEMM, with `a` and `b` exchanged. If the fusion
`transposes_back`, the epilogue's inputs and outputs are not transposed.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import heads, int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue
from cutlass_backend.ir.fusion import (
    ALIGNMENT,
    ByHead,
    Cached,
    Fusion,
    Input,
    Layout,
    Levels,
    Output,
    Workload,
    is_aligned,
    multiplied_shapes,
)
from cutlass_backend.ir.operands import Arguments, Operand, Part
from cutlass_backend.ir.product import MAX_NORM_ROWS, Form, Product
from cutlass_backend.ir.reduction import Reduction

FEW_ROWS = 64  # no more than the smallest tile has
MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and run up to a cluster's tile past the edge
_MAX_COPIED_STRIDE = 2**30  # for a tensor that a kernel's threads copy, which keep its strides as 32 bits of bytes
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
    reduction: Reduction | None = None
    row_index: int | None = None
    period: int | None = None
    every: int = 1
    by_head: ByHead | None = None
    draws: bool = False
    threshold: float = 0.0
    run_rows: int | None = None
    cached: Cached | None = None
    has_aligned_columns: bool = False  # of an output after the first, which TMA can then store transposed

    @property
    def suits_tma(self) -> bool:
        return self.has_aligned_rows and self.row_index is None

    @property
    def has_aligned_rows(self) -> bool:
        matrix = (self.batch, self.row, self.column) == (Step.STRIDED, Step.STRIDED, Step.UNIT)
        return (matrix or bool(self.cached or self.run_rows)) and self.align is not Align.ELEMENT


@dataclass(frozen=True)
class OperandLayout:
    """How an operand's data lies in memory. Alignments are at most 16 bytes.

    A line is a run of contiguous elements: it runs along K if the operand is K-major, and along M or N if not.
    """

    k_major: bool = True
    start: int = 1  # bytes, of which every line's address is a multiple
    whole: int = 1  # bytes, of which every line's address and length are multiples


def _head_widths(epilogue: Epilogue, inputs: Sequence[Input | Access], outputs: Sequence[Output | Access]) -> list[int]:
    widths = [heads.numbers(node)[0] for node in heads.nodes_in(epilogue).values()]
    widths += [read.period for read in inputs if read.period]
    widths += [out.every * (out.by_head.width if out.by_head else 1) for out in outputs]
    widths += [out.cached.width for out in outputs if out.cached]
    return [width for width in widths if width > 1]


@dataclass(frozen=True)
class Problem:
    """All parts have the same `a` and `b`. Siblings' inputs and outputs are those of one part."""

    product: Product
    a: OperandLayout
    b: OperandLayout
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    epilogue: Epilogue
    transposes_back: bool = False

    @property
    def head_widths(self) -> list[int]:
        """N must be a multiple of each. There are none unless the fusion has heads."""
        return _head_widths(self.epilogue, self.inputs, self.outputs)

    @property
    def row_width(self) -> int | None:
        return heads.row_width(self.epilogue)

    def with_operands_alone_aligned(self, a: OperandLayout, b: OperandLayout) -> "Problem":
        """For a kernel that looks at the addresses of its inputs and outputs as it runs."""
        inputs, outputs = (
            tuple(replace(x, align=Align.ELEMENT, has_aligned_columns=False) for x in xs)
            for xs in (self.inputs, self.outputs)
        )
        return replace(self, a=a, b=b, inputs=inputs, outputs=outputs)


@dataclass(frozen=True)
class Sizes:
    """With several parts, N (or for a sum, K) is their total. A grouped product counts as a batch of equal groups."""

    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, (self.batch, self.m, self.n, self.k)[self.batch == 1 :]))

    @property
    def volume(self) -> int:
        return self.batch * self.m * self.n * self.k

    @property
    def have_few_rows(self) -> bool:
        """As in a decoding step, where the time goes to reading the weights. Those may be either operand."""
        return min(self.m, self.n) <= FEW_ROWS < max(self.m, self.n)

    @property
    def reach_power_limit(self) -> bool:
        """A smaller or thinner GEMM waits for memory or for the host, and the card keeps its clock."""
        return self.volume >= 2**32 and min(self.m, self.n) >= 512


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
    rows: int
    columns: int

    @property
    def transposed(self) -> "View":
        return View(self.batch, self.column, self.row, self.aligned, self.columns, self.rows)


@dataclass(frozen=True)
class Geometry:
    sizes: Sizes
    views: tuple[View, ...]  # in the order of the kernel's arguments
    transposed: bool
    extents: tuple[int, ...]  # each part's size along the axis on which they are joined
    whole: Sizes | None = None  # of a grouped product: the number of groups, and the full length of the ragged axis


def sizes_of(a: Sequence[int], b: Sequence[int]) -> Sizes:
    """The sizes of `a @ b`, given their shapes."""
    return Sizes(b[0] if len(b) == 3 else 1, a[-2], b[-1], a[-1])


def joined(parts: Sequence[Sizes], form: Form) -> tuple[Sizes, tuple[int, ...]]:
    """The sizes of all parts together, and each one's N, or for a sum its K."""
    axis = "k" if form.sums_products else "n"
    extents = tuple(getattr(part, axis) for part in parts)
    return replace(parts[0], **{axis: sum(extents)}), extents


def part_sizes(shapes: Part[Sequence[int]]) -> Sizes:
    whole = sizes_of(*multiplied_shapes(shapes))
    if shapes.a.offsets is None or not whole.volume:
        return whole
    if len(shapes.b.data) == 2:
        return replace(whole, k=math.ceil(whole.k / whole.batch))
    return replace(whole, batch=min(whole.batch, whole.m), m=math.ceil(whole.m / whole.batch))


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
    return View(Axis(*batch), Axis(rows), Axis(columns), layout.aligned, *layout.shape[-2:])


def _cache_view(layout: Layout) -> View:
    (sequences, positions, count, width), strides = layout.shape, layout.strides
    sequence, position, head, feature = (s if size > 1 else 0 for size, s in zip(layout.shape, strides, strict=True))
    rows, columns = Axis(position, positions, sequence), Axis(feature, width, head)
    if sequences * positions > MAX_SIZE:
        raise UnsupportedError("a cache is past the limit of 2^31 for the positions of all its sequences")
    return View(Axis(), rows, columns, layout.aligned, sequences * positions, count * width)


def _check_limits(sizes: Sizes) -> None:
    if sizes.volume == 0:
        raise UnsupportedError("the GEMM is empty")
    largest = max(sizes.batch, sizes.m, sizes.n, sizes.k)
    if largest > MAX_SIZE or sizes.batch * (sizes.m + 7) * (sizes.n + 7) > MAX_ELEMENTS:
        raise UnsupportedError(f"{sizes} is past the limit of 2^31 for a size, or of 2^34 output elements")


def _int4_views(weights: Operand[Layout]) -> Operand[View]:
    """A row of the data is all that it has for one column, or for a tile's. A scale with its zero is one element."""
    data, scales = weights.data, weights.scales
    assert scales
    (rows, steps, lines, line), (groups, n, _), (group_stride, *pair_strides) = data.shape, scales.shape, scales.strides
    is_dense = data.strides[2:] == (line, 1) and (steps == 1 or data.strides[1] == lines * line)
    if not is_dense or pair_strides != [2, 1] or group_stride % 2 or not scales.aligned:
        raise UnsupportedError("int4 weights or their scales are not contiguous")
    words = View(Axis(), Axis(data.strides[0]), Axis(1), data.aligned, rows, steps * lines * line)
    return Operand(words, View(Axis(), Axis(1), Axis(group_stride // 2), True, n, groups))


def _operand_views(part: Part[Layout]) -> Part[View]:
    """Kernels index both operands by (row, k), so `b` is transposed. A vector is a matrix of one column."""

    def view(layout: Layout, is_b: bool) -> View:
        if len(layout.shape) == 1:
            return View(Axis(), Axis(*layout.strides), Axis(), layout.aligned, layout.shape[0], 1)
        return matrix_view(layout).transposed if is_b else matrix_view(layout)

    b = _int4_views(part.b) if int4.is_packed(part.b.data.shape) else part.b.map(lambda layout: view(layout, True))
    return Part(part.a.map(lambda layout: view(layout, False)), b)


def _input_view(read: Input, layout: Layout, sizes: Sizes) -> View:
    if read.draws:
        return View(Axis(sizes.m * sizes.n), Axis(sizes.n), Axis(1), False, sizes.m, sizes.n)
    rows = sizes.m if read.row_index is None else layout.shape[0]
    columns = read.period or sizes.n
    sides = zip(read.axes, (sizes.batch, rows, columns), strict=True)
    batch, row, column = (_axis(levels, layout, size) for levels, size in sides)
    if read.run_rows and (row.period != read.run_rows or sizes.batch > 1):
        raise UnsupportedError(f"the rows of an input are not in runs of {read.run_rows}")
    return View(batch, row, column, layout.aligned, rows, columns)


def _check_heads(fusion: Fusion, sizes: Sizes) -> None:
    if any(sizes.n % width for width in _head_widths(fusion.epilogue, fusion.inputs, fusion.outputs)):
        raise UnsupportedError(f"{sizes.n} columns are not a whole number of heads")
    if fusion.row_width not in (None, sizes.n):
        raise UnsupportedError(f"its epilogue reduces rows of {fusion.row_width} columns, and not of {sizes.n}")
    layouts = (output.by_head or output.cached for output in fusion.outputs)
    if any(layout and (sizes.m % layout.tokens or sizes.batch > 1) for layout in layouts):
        raise UnsupportedError(f"{sizes} does not have the rows of an output in attention's layout")


def _check_norm(product: Product, operand: Operand[View], sizes: Sizes) -> None:
    if operand.norm and (sizes.batch > 1 or (product.normalises and sizes.m > MAX_NORM_ROWS)):
        raise UnsupportedError(f"an operand with a norm has a batch, or more than {MAX_NORM_ROWS} rows")
    if operand.norm and product.normalises and not (operand.norm.aligned and operand.norm.row == Axis(1)):
        raise UnsupportedError("the weights of its norm are not contiguous and aligned")


def measure(fusion: Fusion, layouts: Sequence[Layout]) -> Geometry:
    """The geometry of a call whose arguments have these layouts."""
    named, form = fusion.arguments(layouts), fusion.product.form
    shapes = [part.map(lambda layout: layout.shape) for part in named.parts]
    each, wholes = [*map(part_sizes, shapes)], [sizes_of(*multiplied_shapes(part)) for part in shapes]
    if fusion.product.joins_rows:
        raise UnsupportedError("the operand that its parts share is the narrower one")
    for sizes in each:
        _check_limits(sizes)
    for sizes in wholes:
        _check_heads(fusion, sizes)
    if max((size for layout in layouts for size in layout.shape), default=0) > MAX_SIZE:
        raise UnsupportedError("a tensor is past the limit of 2^31 for a size")
    inputs = [
        _input_view(read, layout, wholes[index * fusion.copies // len(named.inputs)])
        for index, (read, layout) in enumerate(zip(fusion.inputs, named.inputs, strict=True))
    ]
    parts = [*map(_operand_views, named.parts)]
    outputs = [(_cache_view if len(layout.shape) == 4 else matrix_view)(layout) for layout in named.outputs]
    _check_norm(fusion.product, parts[0].a, each[0])
    scales = [x.scales for part in parts for x in (part.a, part.b) if x.scales]
    gathered = [getattr(part, slot.side).data for part in parts for slot in fusion.product.index_slots]
    if any(max(view.row.stride, view.column.stride) >= _MAX_COPIED_STRIDE for view in scales + gathered):
        raise UnsupportedError("block scales or a gathered operand are past the limit of 2^30 for a stride")
    if any(view.batch.stride for view in scales) and not fusion.product.groups:
        raise UnsupportedError("its block scales have a batch")
    sizes, extents = joined(each, form)
    if fusion.transposed:
        sizes = replace(sizes, m=sizes.n, n=sizes.m)
        parts = [part.exchanged for part in parts]
    if fusion.transposed and not fusion.transposes_back:
        inputs, outputs = [view.transposed for view in inputs], [view.transposed for view in outputs]
    _check_limits(sizes)
    views = Arguments(tuple(parts), tuple(inputs), tuple(outputs)).flat()
    whole = joined(wholes, form)[0] if fusion.product.groups else None
    return Geometry(sizes, tuple(views), fusion.transposed, extents, whole)


def named_views(fusion: Fusion, geometry: Geometry) -> Arguments[View]:
    """In a transposed geometry, each part's `a` is the fusion's `b`."""
    product = fusion.product.exchanged if geometry.transposed else fusion.product
    return replace(fusion, product=product).arguments(geometry.views)


def _step(axis: Axis) -> Step:
    return Step.SPLIT if axis.period else {0: Step.NONE, 1: Step.UNIT}.get(axis.stride, Step.STRIDED)


def _pitches(view: View) -> tuple[int, ...]:
    return (view.batch.stride, view.batch.outer_stride, view.row.stride, view.row.outer_stride)


def _alignment(view: View, dtype: DType) -> Align:
    if not view.aligned or view.column != Axis(1) or not all(is_aligned(pitch, dtype) for pitch in _pitches(view)):
        return Align.ELEMENT
    return Align.WHOLE if is_aligned(view.columns, dtype) else Align.START


def _input(read: Input, view: View) -> Access:
    if read.by_value:
        return Access(read.dtype, by_value=True)
    if read.draws:
        return Access(DType.BOOL, Step.STRIDED, Step.STRIDED, Step.STRIDED, draws=True, threshold=read.threshold)
    batch, row = _step(view.batch), _step(view.row)
    if batch is Step.UNIT or (batch is Step.NONE and row is Step.STRIDED):  # one kernel for mm and bmm
        batch = Step.STRIDED
    align = _alignment(view, read.dtype)
    access = Access(read.dtype, batch, row, _step(view.column), align, row_index=read.row_index, period=read.period)
    return replace(access, run_rows=read.run_rows)


def _output(output: Output, view: View, is_first: bool) -> Access:
    dtype = output.dtype
    if output.reduction:
        return Access(dtype, Step.STRIDED, Step.STRIDED, Step.STRIDED, reduction=output.reduction)
    if output.cached:
        lies_well = all(is_aligned(x, dtype) for x in (*_pitches(view), *view.column[1:])) and view.column.stride == 1
        align = Align.START if lies_well and view.aligned else Align.ELEMENT
        return Access(dtype, Step.NONE, Step.SPLIT, Step.SPLIT, align, row_index=output.row_index, cached=output.cached)
    align = Align.ELEMENT if _alignment(view, dtype) is Align.ELEMENT else Align.START
    column = Step.UNIT if view.column == Axis(1) else Step.STRIDED
    is_transposed = not is_first and column is Step.STRIDED and output.every == 1
    by_column = is_transposed and _alignment(view.transposed, dtype) is not Align.ELEMENT
    access = Access(dtype, Step.STRIDED, Step.STRIDED, column, align, has_aligned_columns=by_column)
    return replace(access, row_index=output.row_index, every=output.every, by_head=output.by_head)


def _operand_layout(operands: Sequence[Operand[View]], dtype: DType, name: str) -> OperandLayout:
    views = [view for operand in operands for view in (operand.data, operand.adapter) if view]
    for k_major in (True, False):
        lines = [view if k_major else view.transposed for view in views]
        if all(view.column == Axis(1) for view in lines):
            offsets = [offset for view in lines for offset in (*_pitches(view), not view.aligned)]
            start = math.gcd(dtype.elements_in(ALIGNMENT), *offsets)
            whole = math.gcd(start, *(view.columns for view in lines))
            return OperandLayout(k_major, dtype.bytes_for(start), dtype.bytes_for(whole))
    raise UnsupportedError(f"{name} is neither row-major nor column-major" + ", alike in all parts" * (len(views) > 1))


def _same_in_all(accesses: tuple[Access, ...], copies: int) -> tuple[Access, ...]:
    first = accesses[: len(accesses) // copies]
    if accesses != first * copies:
        raise UnsupportedError("the siblings' tensors differ in type or in layout")
    return first


def classify(fusion: Fusion, geometry: Geometry, check_operands: bool = True) -> Problem:
    """The most specific problem that `geometry` is an instance of."""
    views = named_views(fusion, geometry)
    product = fusion.product.exchanged if geometry.transposed else fusion.product
    a_name, b_name = ("B", "A") if geometry.transposed else ("A", "B")  # as the user knows them
    a = b = OperandLayout()
    if check_operands:
        a = _operand_layout([part.a for part in views.parts], product.a, a_name)
        b = _operand_layout([part.b for part in views.parts], product.b, b_name)
    reads = _same_in_all(tuple(map(_input, fusion.inputs, views.inputs)), fusion.copies)
    are_first = [index * fusion.copies % len(fusion.outputs) == 0 for index in range(len(fusion.outputs))]
    writes = _same_in_all(tuple(map(_output, fusion.outputs, views.outputs, are_first)), fusion.copies)
    return Problem(product, a, b, reads, writes, fusion.epilogue, fusion.transposes_back)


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
        and built.has_aligned_columns <= found.has_aligned_columns
    )


def covers(built: Problem, found: Problem) -> bool:
    """Whether a kernel that was built for one problem can run the other."""
    return all(
        mine.k_major == theirs.k_major and mine.start <= theirs.start and mine.whole <= theirs.whole
        for mine, theirs in ((built.a, found.a), (built.b, found.b))
    ) and all(map(_covers, built.inputs + built.outputs, found.inputs + found.outputs))
