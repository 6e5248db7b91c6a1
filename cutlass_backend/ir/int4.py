"""Weights of four bits. Their data has four dimensions, and is packed in one of two ways.

In *tiles*, as `torch._convert_weight_to_int4pack` makes them on CUDA with 8 inner tiles. The data is int32, of shape
(N / 8, K / 128, 32, 4). A tile has 8 columns and 128 terms, laid out for a warp's tensor core instructions: lane l has
four words, all of column l / 4. Nibble 4e + i of word j is term 32j + 8i + 2(l % 4) + e.

In *rows*, as a graph that unpacks them itself has them. The data is uint8, of shape (N, K / 128, 16, 4), and each byte
holds two adjacent terms.

The scales are bf16, of shape (K / group, N, 2): a scale, and then a zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TILE_COLUMNS, TILE_TERMS = 8, 128
TILE_SHAPE, ROW_SHAPE = (32, 4), (16, 4)
GROUPS = (32, 64, 128, 256)


@dataclass(frozen=True)
class Nibbles:
    """A weight is (nibble - offset) * scale + zero, rounded to bf16. The defaults are those of tiles."""

    high_first: bool = False  # in rows: whether a byte's first term is its high nibble
    offset: int = 8
    zero_first: bool = False  # a weight is then (nibble - offset - zero) * scale, and the difference is rounded too


def is_packed(shape: Sequence[Any]) -> bool:
    """No other operand has four dimensions."""
    return len(shape) == 4


def is_tiled(shape: Sequence[Any]) -> bool:
    return tuple(shape[2:]) == TILE_SHAPE


def matrix_shape(shape: Sequence[Any]) -> tuple[Any, Any]:
    """K and N."""
    return shape[1] * TILE_TERMS, shape[0] * (TILE_COLUMNS if is_tiled(shape) else 1)


def _unpacked(data: Tensor, high_first: bool) -> Tensor:
    """Terms first, and then columns."""
    if not is_tiled(data.shape):
        return torch.stack((data >> 4, data & 15) if high_first else (data & 15, data >> 4), -1).flatten(1).T
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=data.device)
    nibbles = (data[..., None] >> shifts & 15).view(len(data), -1, 8, 4, 4, 2, 4)  # tile, step, column, l % 4, j, e, i
    return nibbles.permute(1, 4, 6, 3, 5, 0, 2)


def weights(data: Tensor, scales: Tensor, nibbles: Nibbles) -> Tensor:
    """As a (K, N) matrix of bf16."""
    groups = _unpacked(data, nibbles.high_first).reshape(len(scales), -1, scales.shape[1]).float() - nibbles.offset
    scale, zero = scales[:, None].float().unbind(-1)
    values = (groups - zero).bfloat16() * scale if nibbles.zero_first else groups * scale + zero
    return values.flatten(0, 1).bfloat16()
