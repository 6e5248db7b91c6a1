"""Adds scaled rows to those of a 16-bit matrix, with one rounding for each and in a fixed order.

Inductor's `index_add` would use atomics, and round after every term unless it had a copy of the matrix in fp32.
"""

import math

import torch
from torch import Tensor

from cutlass_backend.inductor.ops.launch import launch

_COLUMNS = 512  # of one program


@torch.library.custom_op("cutlass_backend::add_rows", mutates_args=("matrix",))
def add_rows(matrix: Tensor, index: Tensor, rows: Tensor, scales: Tensor) -> None:
    """`matrix[index] += rows * scales`, where `scales` is a column. A row whose scale is zero is left out."""
    terms = torch.where(scales == 0, 0, rows * scales)
    matrix.copy_(matrix.float().index_add(0, index, terms))


@add_rows.register_kernel("cuda")
def _on_a_gpu(matrix: Tensor, index: Tensor, rows: Tensor, scales: Tensor) -> None:
    places, order = torch.where(scales[:, 0] == 0, -1, index).int().sort(stable=True)
    grid, strides = (
        (len(rows), math.ceil(rows.shape[1] / _COLUMNS)),
        (*matrix.stride(), *rows.stride(), scales.stride(0)),
    )
    launch("add_rows", grid, matrix, rows, scales, places, order, len(matrix), *rows.shape, *strides, _COLUMNS)


OP = torch.ops.cutlass_backend.add_rows.default
