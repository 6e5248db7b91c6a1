"""Reductions in an epilogue.

A kernel reduces fixed groups of rows or columns, in a fixed order, and stores one fp32 for each group. The small
reduction that remains is left to whatever reads those partial results. So there are no atomics, and every kernel for a
fusion writes the same shape.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUP_ROWS, GROUP_COLUMNS = 16, 64  # as in reduction.cuh


class Combine(enum.Enum):
    """NaN survives all of them. But for the last two, the value is the reduction's name in torch."""

    SUM = "sum"
    PRODUCT = "prod"
    MAX = "amax"
    MIN = "amin"
    M2 = "m2"  # as in Welford's algorithm: the sum of squared distances from the group's own mean
    SUM_EXP = "sumexp"  # as in an online softmax: the sum of exponentials of distances from the group's own maximum

    def apply(self, groups: Tensor) -> Tensor:
        """Reduces the last dimension."""
        if self is Combine.M2:
            shifted = groups - groups[..., :1]
            return (shifted - shifted.mean(-1, keepdim=True)).square().sum(-1)
        if self is Combine.SUM_EXP:
            largest = groups.amax(-1, keepdim=True)
            return (groups - largest.masked_fill(largest.isneginf(), 0)).exp().sum(-1)
        result: Tensor = getattr(torch, self.value)(groups, -1)
        return result


@dataclass(frozen=True)
class Reduction:
    combine: Combine
    over_rows: bool  # as for a bias's gradient; otherwise over columns, as for a norm

    def shape(self, full: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the partial results, given the product's. The sizes may be symbolic."""
        *batch, m, n = full
        if self.over_rows:
            return (*batch, (m + GROUP_ROWS - 1) // GROUP_ROWS, n)
        return (*batch, m, (n + GROUP_COLUMNS - 1) // GROUP_COLUMNS)

    def apply(self, values: Tensor) -> Tensor:
        lines, group = (values.mT, GROUP_ROWS) if self.over_rows else (values, GROUP_COLUMNS)
        whole = lines.shape[-1] // group
        pieces = [lines[..., : whole * group].unflatten(-1, (whole, group)), lines[..., None, whole * group :]]
        partials = torch.cat([self.combine.apply(piece) for piece in pieces if piece.shape[-1]], -1)
        return partials.mT if self.over_rows else partials
