"""Multiplies a large matrix by a thin one on either side, in one pass over it."""

import importlib
import math

import torch
from torch import Tensor

ROWS, COLUMNS = 512, 512  # of the block that gives one partial sum of each product


def _partial_sums(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    (m, n), rank = matrix.shape, right.shape[1]
    shapes = (math.ceil(n / COLUMNS), m, rank), (math.ceil(m / ROWS), n, rank)
    return matrix.new_empty(shapes[0], dtype=torch.float32), matrix.new_empty(shapes[1], dtype=torch.float32)


@torch.library.custom_op("cutlass_backend::thin_products", mutates_args=())
def thin_products(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Partial sums in fp32 of `matrix @ right`, and of `matrix.T @ left`. They are to be summed over dimension 0."""

    def in_blocks(a: Tensor, b: Tensor, terms: int) -> Tensor:
        return torch.stack([x.float() @ y.float() for x, y in zip(a.split(terms, 1), b.split(terms), strict=True)])

    return in_blocks(matrix, right, COLUMNS), in_blocks(matrix.T, left, ROWS)


@thin_products.register_kernel("cuda")
def _on_a_gpu(matrix: Tensor, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    kernel = importlib.import_module(
        f"{__package__}.thin_products_kernel"
    ).multiply_blocks  # a CPU's torch has no Triton
    across, down = _partial_sums(matrix, right, left)
    rank, strides = right.shape[1], (matrix.stride(0), *right.stride(), *left.stride())
    with torch.cuda.device(matrix.device):
        kernel[(len(across), len(down))](
            matrix,
            right,
            left,
            across,
            down,
            *matrix.shape,
            *strides,
            rank,
            max(16, 1 << (rank - 1).bit_length()),
            ROWS,
            COLUMNS,
            num_warps=8,
            num_stages=3,
        )
    return across, down


thin_products.register_fake(_partial_sums)
OP = torch.ops.cutlass_backend.thin_products.default
