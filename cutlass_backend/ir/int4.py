"""Weights of four bits, in the tiles that `torch._convert_weight_to_int4pack` makes on CUDA with 8 inner tiles.

The data is int32, of shape (N / 8, K / 128, 32, 4). A tile has 8 columns and 128 terms, laid out for a warp's tensor
core instructions: lane l has four words, all of column l / 4. Nibble 4e + i of word j is term 32j + 8i + 2(l % 4) + e.

The scales are bf16, of shape (K / group, N, 2): a scale, and then a zero. A weight is (nibble - 8) * scale + zero,
rounded to bf16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

TILE_COLUMNS, TILE_TERMS = 8, 128
TILE_SHAPE = (32, 4)
GROUPS = (32, 64, 128, 256)


def is_packed(shape: Sequence[Any]) -> bool:
    """No other operand has four dimensions."""
    return len(shape) == 4


def matrix_shape(shape: Sequence[Any]) -> tuple[Any, Any]:
    """K and N."""
    return shape[1] * TILE_TERMS, shape[0] * TILE_COLUMNS


def weights(data: Tensor, scales: Tensor) -> Tensor:
    """As a (K, N) matrix of bf16."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=data.device)
    nibbles = (data[..., None] >> shifts & 15).view(len(data), -1, 8, 4, 4, 2, 4)  # tile, step, column, l % 4, j, e, i
    groups = nibbles.permute(1, 4, 6, 3, 5, 0, 2).reshape(len(scales), -1, scales.shape[1])
    scale, zero = scales[:, None].float().unbind(-1)
    return ((groups - 8) * scale + zero).flatten(0, 1).bfloat16()
