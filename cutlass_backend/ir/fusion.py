"""A fused GEMM as its caller sees it: `outputs = epilogue(a @ b, *inputs)`, at any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue

ALIGNMENT = 16  # bytes: what TMA asks of addresses and pitches

# Which of a tensor's dimensions run along one of the GEMM's axes. There are no levels if it is broadcast along the
# axis, one if a single stride steps along it, and two, outer then inner, if it takes two. A level lists the dimensions
# that it flattens, outermost first; an empty level is broadcast.
Levels = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Input:
    dtype: DType
    axes: tuple[Levels, ...] = ((), (), ())  # batch, rows, columns
    by_value: bool = False  # a number or a 0-d CPU tensor

    @property
    def is_full(self) -> bool:
        """Whether it has an element for every row and column."""
        return all(levels and all(levels) for levels in self.axes[1:])


@dataclass(frozen=True)
class Output:
    dtype: DType
    column_major: bool = False
    padded: bool = False  # its pitch is rounded up, so that every line is aligned


@dataclass(frozen=True)
class Fusion:
    """`a` is (M, K) and `b` is (K, N), or both have a batch dimension first. So then have the outputs."""

    dtype: DType
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    epilogue: Epilogue


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    aligned: bool = True  # its first element


@dataclass(frozen=True)
class Workload:
    """A fusion with the layouts of its a, b and inputs: enough to make tensors and run it."""

    fusion: Fusion
    layouts: tuple[Layout, ...]

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        shape = product_shape(self.layouts[0].shape, self.layouts[1].shape)
        return tuple(
            Layout(shape, matrix_strides(shape, out.dtype, out.column_major, out.padded)) for out in self.fusion.outputs
        )


def product_shape(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    return (*a[:-1], b[-1])


def matrix_strides(shape: Sequence[Any], dtype: DType, column_major: bool, padded: bool) -> tuple[Any, ...]:
    """The strides of a dense matrix, or batch of matrices. The sizes may be symbolic.

    Padding may be overwritten: TMA stores whole 16 bytes. After the last line, the allocator's rounding has room.
    """
    lines, pitch = (shape[-1], shape[-2]) if column_major else (shape[-2], shape[-1])
    if padded:
        unit = 128 // dtype.size  # a whole cache line: rows that straddle lines cost more than the padding
        pitch = (pitch + unit - 1) // unit * unit
    strides = (1, pitch) if column_major else (pitch, 1)
    return (lines * pitch, *strides) if len(shape) == 3 else strides
