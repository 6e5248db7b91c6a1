"""Multiplies a large matrix by a thin one on either side, in one pass over it."""

import math

import torch
from torch import Tensor

from cutlass_backend.inductor.ops.launch import launch

MAX_RANK = 16  # with more, the partial sums cost as much as the second pass would
_ROWS, _COLUMNS = 512, 512  # of the block that gives one partial sum of each product


def _partial_sums(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    (m, n), rank = matrix.shape, right.shape[1]
    shapes = (math.ceil(n / _COLUMNS), m, rank), (math.ceil(m / _ROWS), n, rank)
    return matrix.new_empty(shapes[0], dtype=torch.float32), matrix.new_empty(shapes[1], dtype=torch.float32)


@torch.library.custom_op("cutlass_backend::thin_products", mutates_args=())
def thin_products(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Partial sums in fp32 of `matrix @ right`, and of `matrix.T @ left`. They are to be summed over dimension 0."""

    def in_blocks(a: Tensor, b: Tensor, terms: int) -> Tensor:
        return torch.stack([x.float() @ y.float() for x, y in zip(a.split(terms, 1), b.split(terms), strict=True)])

    return in_blocks(matrix, right, _COLUMNS), in_blocks(matrix.T, left, _ROWS)


@thin_products.register_kernel("cuda")
def _on_a_gpu(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    across, down = _partial_sums(matrix, right, left)
    grid, strides = (len(across), len(down)), (*matrix.stride(), *right.stride(), *left.stride())
    launch(
        "thin_products",
        grid,
        matrix,
        right,
        left,
        across,
        down,
        *matrix.shape,
        *strides,
        right.shape[1],
        _ROWS,
        _COLUMNS,
    )
    return across, down


thin_products.register_fake(_partial_sums)
OP = torch.ops.cutlass_backend.thin_products.default
