"""Reductions in an epilogue.

A kernel reduces fixed groups of rows or columns, in a fixed order, and stores one fp32 for each group. The small
reduction that remains is left to whatever reads those partial results. So there are no atomics, and every kernel for a
fusion writes the same shape.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_ROWS, GROUP_COLUMNS = 16, 64  # as in reduction.cuh


class Combine(enum.Enum):
    """The value is the reduction's name in torch. NaN survives all four."""

    SUM = "sum"
    PRODUCT = "prod"
    MAX = "amax"
    MIN = "amin"

    @property
    def identity(self) -> float:
        return {"sum": 0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}[self.value]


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
        padded = F.pad(lines, (0, -lines.shape[-1] % group), value=self.combine.identity)
        partials: Tensor = getattr(torch, self.combine.value)(padded.unflatten(-1, (-1, group)), -1)
        return partials.mT if self.over_rows else partials
