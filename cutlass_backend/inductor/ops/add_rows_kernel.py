"""The kernel of add_rows.py. The places are sorted, and the first program of each run of equal ones adds all of it."""

import triton
import triton.language as tl

_STEP = tl.constexpr(8)  # rows


@triton.jit
def add_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    matrix_row: tl.tensor,
    matrix_column: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    scale_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    place = tl.load(places + start)
    if (place >= 0) & (place < height) & (place != tl.load(places + start - 1, start > 0, other=-1)):
        destination = matrix + place.to(tl.int64) * matrix_row + columns * matrix_column
        total = tl.load(destination, columns < width).to(tl.float32)
        while tl.load(places + start, start < count, other=-1) == place:
            steps = start + tl.arange(0, _STEP)
            is_in_run = tl.load(places + steps, steps < count, other=-1) == place
            sources = tl.load(order + steps, is_in_run, other=0)
            terms = rows + sources[:, None] * row_stride + columns[None, :] * column_stride
            values = tl.load(terms, is_in_run[:, None] & (columns[None, :] < width), other=0).to(tl.float32)
            total += tl.sum(values * tl.load(scales + sources * scale_stride, is_in_run, other=0)[:, None], 0)
            start += _STEP
        tl.store(destination, total.to(matrix.dtype.element_ty), columns < width)
