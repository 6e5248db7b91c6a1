"""A fused GEMM as its caller sees it: `outputs = epilogue(a @ b, *inputs)`, at any size."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cutlass_backend.ir import heads, int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue
from cutlass_backend.ir.operands import Arguments, Part
from cutlass_backend.ir.product import Product
from cutlass_backend.ir.reduction import Reduction

T = TypeVar("T")

ALIGNMENT = 16  # bytes: what TMA asks of addresses and pitches

# Which of a tensor's dimensions run along one of the GEMM's axes. There are no levels if it is broadcast along the
# axis, one if a single stride steps along it, and two, outer then inner, if it takes two. A level lists the dimensions
# that it flattens, outermost first; an empty level is broadcast.
Levels = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Input:
    """In a grouped product, the batch axis runs over the groups. So a bias for each expert has a batch axis."""

    dtype: DType
    axes: tuple[Levels, ...] = ((), (), ())  # batch, rows, columns
    by_value: bool = False  # a number or a 0-d CPU tensor
    row_index: int | None = None  # for a gathered matrix: the input that says which of its rows each row reads
    period: int | None = None  # if it has only this many columns, which repeat
    draws: bool = False  # it is a seed. The epilogue reads dropout's mask for it, in the product's order...
    threshold: float = 0.0  # ...which is true where philox.py's number is above this
    run_rows: int | None = None  # if its rows have two levels, and the inner one always has this length

    @property
    def is_full(self) -> bool:
        """Whether it has an element for every row and column."""
        return all(levels and all(levels) for levels in self.axes[1:])


# The axes of a vector with one element for each row, of one for each column, and of a matrix.
ROWS: tuple[Levels, ...] = ((), ((0,),), ())
COLUMNS: tuple[Levels, ...] = ((), (), ((0,),))
MATRIX: tuple[Levels, ...] = ((), ((0,),), ((1,),))


class Half(enum.Enum):
    """Two outputs in a row may be the left and the right half of one row-major tensor."""

    LEFT = "left"
    RIGHT = "right"


@dataclass(frozen=True)
class ByHead:
    """Attention's layout: (batch, head, token, feature), for a product of (batch and token, head and feature).

    The output is a matrix that is one head wide, and has a row for each of the first three.

    With `tokens_first` it is (token, batch, feature), as around `nn.MultiheadAttention`. There is then one head, and
    the matrix has a row for each token.
    """

    tokens: int
    width: int  # of the columns that the output keeps
    tokens_first: bool = False


@dataclass(frozen=True)
class Cached:
    """The output is a key-value cache, (sequence, position, head, feature), of any length and with any pitches.

    The product's rows are each sequence's `tokens`. The input `row_index` has a position for each token, or as a scalar
    the first of consecutive ones. All other positions keep their values, and one that is out of range is an error.
    """

    tokens: int
    width: int  # of a head


@dataclass(frozen=True)
class Output:
    dtype: DType
    column_major: bool = False
    padded: bool = False  # its pitch is rounded up, so that every line is aligned
    reduction: Reduction | None = None
    half: Half | None = None
    row_index: int | None = None  # for a scattered matrix: the input, a permutation, that says where each row goes
    every: int = 1  # it keeps the first of every so many columns
    by_head: ByHead | None = None
    in_place: bool = False  # a call may give it the memory of an input that is read at the same row and column
    cached: Cached | None = None

    def shape(self, product: Sequence[Any]) -> tuple[Any, ...]:
        """Given the product's. The sizes may be symbolic. A cache has at least this many positions."""
        *batch, m, n = product
        if self.cached:
            return (m // self.cached.tokens, self.cached.tokens, n // self.cached.width, self.cached.width)
        if self.by_head and self.by_head.tokens_first:
            return (self.by_head.tokens, m // self.by_head.tokens * self.by_head.width)
        if self.by_head:
            return (m * n // self.every // self.by_head.width, self.by_head.width)
        return self.reduction.shape(product) if self.reduction else (*batch, m, n // self.every)


@dataclass(frozen=True)
class Fusion:
    """Each `a` is (M, K) and each `b` is (K, N), or all have a batch dimension first. So then have the outputs.
    `Ragged` gives the shapes of a grouped product.

    A call's arguments are one flat list, which `arguments` takes apart by name. Where parts have separate outputs,
    `inputs` and `outputs` list those of each part in turn, and the epilogue is that of one part.
    """

    product: Product
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    epilogue: Epilogue
    swapped: bool = False  # for few rows: the kernel is to take `b` as its first operand

    @property
    def transposed(self) -> bool:
        """Whether kernels compute the transposed GEMM. They write rows fastest, and cast only their first operand."""
        product = self.product
        if product.groups:
            return False
        if product.is_mixed:
            return product.b.bits < product.a.bits
        return not (self._needs_rows or product.form.shares_a) and self.outputs[0].column_major != self.swapped

    @property
    def transposes_back(self) -> bool:
        """Whether kernels compute the transposed product, but transpose each tile back for the epilogue."""
        return self.transposed and self._needs_rows

    @property
    def _needs_rows(self) -> bool:
        """Whether its epilogue treats rows and columns differently."""
        return self.indexes_rows or self.has_heads or any(output.reduction for output in self.outputs)

    @property
    def indexes_rows(self) -> bool:
        """Whether an input is gathered, or an output scattered."""
        return any(each.row_index is not None for group in (self.inputs, self.outputs) for each in group)

    @property
    def has_heads(self) -> bool:
        """Whether it reads across columns, or writes an output whose columns are not the product's."""
        return bool(heads.nodes_in(self.epilogue)) or any(out.every > 1 or out.by_head for out in self.outputs)

    @property
    def row_width(self) -> int | None:
        """The number of columns, if the epilogue reads a reduction of whole rows."""
        return heads.row_width(self.epilogue)

    @property
    def draws(self) -> bool:
        return any(read.draws for read in self.inputs)

    @property
    def is_direct(self) -> bool:
        """Whether a library's GEMM and one elementwise pass could compute it."""
        return self.product.has_only_data and not self.indexes_rows and not self.has_heads

    @property
    def has_fast_fallback(self) -> bool:
        """Whether a call that no kernel takes costs what it would under Inductor. If not, it runs several eager ops."""
        return self.is_direct and not any(output.reduction for output in self.outputs)

    @property
    def copies(self) -> int:
        """How many times the epilogue is applied to tensors of its own."""
        return self.product.parts if self.product.form.separate_outputs else 1

    def arguments(self, flat: Sequence[T]) -> Arguments[T]:
        """Names the items of a list in a call's order. The list may end before the outputs."""
        first, last = self.product.tensor_count, self.product.tensor_count + len(self.inputs)
        return Arguments(self.product.group(flat), tuple(flat[first:last]), tuple(flat[last:]))

    @property
    def positions(self) -> Arguments[int]:
        """Where each argument is in a call's list."""
        return self.arguments(range(self.product.tensor_count + len(self.inputs) + len(self.outputs)))

    def apart(self, flat: Sequence[T]) -> list[tuple["Fusion", list[T]]]:
        """Siblings as fusions of their own, each with its arguments. Any other fusion is returned as it is."""

        def share(items: tuple[Any, ...], index: int) -> tuple[Any, ...]:
            length = len(items) // self.copies
            return items[index * length : (index + 1) * length]

        product, named = self.product.single if self.copies > 1 else self.product, self.arguments(flat)
        return [
            (
                replace(self, product=product, inputs=share(self.inputs, i), outputs=share(self.outputs, i)),
                Arguments(share(named.parts, i), share(named.inputs, i), share(named.outputs, i)).flat(),
            )
            for i in range(self.copies)
        ]

    def output_layouts(self, shapes: Sequence[Sequence[Any]]) -> list["Layout"]:
        """From the shapes of a call's arguments, of which only the parts' are read. The sizes may be symbolic.

        Whether a right half is aligned is for the caller to find out.
        """
        parts, layouts = self.product.group(shapes), []
        for index, output in enumerate(self.outputs):
            shape = output.shape(product_shape(*multiplied_shapes(parts[index * self.copies // len(self.outputs)])))
            whole = (*shape[:-1], 2 * shape[-1]) if output.half else shape
            layouts.append(Layout(shape, matrix_strides(whole, output.dtype, output.column_major, output.padded)))
        return layouts


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    aligned: bool = True  # its first element


@dataclass(frozen=True)
class Workload:
    """A fusion with the layouts of its operands and inputs: enough to make tensors and run it."""

    fusion: Fusion
    layouts: tuple[Layout, ...]

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        layouts = self.fusion.output_layouts([layout.shape for layout in self.layouts])
        return tuple(
            replace(layout, aligned=out.half is not Half.RIGHT or is_aligned(layout.shape[-1], out.dtype))
            for out, layout in zip(self.fusion.outputs, layouts, strict=True)
        )


def is_aligned(elements: int, dtype: DType) -> bool:
    """Whether this many elements fill a multiple of ALIGNMENT bytes."""
    return elements % dtype.elements_in(ALIGNMENT) == 0


def multiplied_shapes(part: Part[Sequence[Any]]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The shapes of `a` and `b` once their indices have selected, given the shape of each tensor.

    With ragged K, both get a batch dimension for the groups, because the result has one.
    """
    a, b = part.a, part.b
    if int4.is_packed(b.data):
        return a.data, int4.matrix_shape(b.data)
    (*a_batch, m, a_k), (*b_batch, b_k, n) = a.data, b.data
    if a.offsets is not None and not b_batch:
        a_batch = b_batch = [*a.offsets]
    return (
        (*a_batch, *(a.row_index or [m]), *(a.k_index or [a_k])),
        (*b_batch, *(b.k_index or [b_k]), *(b.row_index or [n])),
    )


def product_shape(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    return (*a[:-1], b[-1])


def matrix_strides(shape: Sequence[Any], dtype: DType, column_major: bool, padded: bool) -> tuple[Any, ...]:
    """The strides of a dense matrix, or batch of matrices. The sizes may be symbolic.

    Padding may be overwritten: TMA stores whole 16 bytes. After the last line, the allocator's rounding has room.
    """
    lines, pitch = (shape[-1], shape[-2]) if column_major else (shape[-2], shape[-1])
    if padded:
        unit = dtype.elements_in(128)  # a whole cache line: rows that straddle lines cost more than the padding
        pitch = (pitch + unit - 1) // unit * unit
    strides: tuple[Any, ...] = (1, pitch) if column_major else (pitch, 1)
    for size in reversed(shape[:-2]):
        strides, lines = (lines * pitch, *strides), lines * size
    return strides
