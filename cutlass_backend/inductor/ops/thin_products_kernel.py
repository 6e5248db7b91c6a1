"""The kernel of thin_products.py, with one program for each block."""

import triton
import triton.language as tl

_STEP = tl.constexpr(32)  # rows
_RANKS = tl.constexpr(16)  # a smaller rank is padded


@triton.jit
def thin_products(
    matrix: tl.tensor,
    right: tl.tensor,
    left: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    matrix_row: tl.tensor,
    matrix_column: tl.tensor,
    right_row: tl.tensor,
    right_column: tl.tensor,
    left_row: tl.tensor,
    left_column: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    x, y = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns, ranks = x * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, _RANKS)[None, :]
    has_column = (columns[:, None] < n) & (ranks < RANK)
    factor = tl.load(right + columns[:, None] * right_row + ranks * right_column, has_column, other=0)
    total = tl.zeros([COLUMNS, _RANKS], tl.float32)
    for start in range(0, ROWS, _STEP):
        rows = (y * ROWS + start + tl.arange(0, _STEP))[:, None]
        has_row = (rows < m) & (ranks < RANK)
        places = matrix + rows * matrix_row + columns[None, :] * matrix_column
        values = tl.load(places, (rows < m) & (columns[None, :] < n), other=0)
        tl.store(across + (x * m + rows) * RANK + ranks, tl.dot(values, factor), has_row)
        total = tl.dot(tl.trans(values), tl.load(left + rows * left_row + ranks * left_column, has_row, other=0), total)
    tl.store(down + (y * n + columns[:, None]) * RANK + ranks, total, has_column)
