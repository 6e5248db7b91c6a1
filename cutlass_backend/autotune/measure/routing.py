"""Made-up offsets, indices and sums of squares to tune on. They are drawn on the CPU, from a fixed seed."""

from dataclasses import dataclass

import torch
from torch import Tensor


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


@dataclass(frozen=True)
class Offsets:
    """Of groups that share `length` rows or terms."""

    length: int

    def make(self, count: int, skewed: bool) -> Tensor:
        """Each row picks a group at random.

        If `skewed`, a few groups are far more popular than the others, every fifth is empty, and some rows are in none.
        """
        weights, routed = torch.ones(count, dtype=torch.float32, device="cpu"), self.length
        if skewed:
            weights /= 1 + _shuffled(count).sqrt()
            weights[3::5], routed = 0, routed - routed // 64
        picks = torch.multinomial(weights, routed, replacement=True, generator=torch.Generator().manual_seed(0))
        return picks.bincount(minlength=count).cumsum(0)


@dataclass(frozen=True)
class Indices:
    """Into `length` rows or terms."""

    length: int

    def make(self, count: int, skewed: bool) -> Tensor:
        """All are chosen about equally often. If `count` is `length`, that makes a permutation."""
        return _shuffled(max(count, self.length))[:count] % self.length


@dataclass(frozen=True)
class Squares:
    """The partial sums of a deferred norm. They differ widely, so that no two rows have the same factor."""

    def make(self, count: int, skewed: bool) -> Tensor:
        return 2.0 ** (_shuffled(count) % 10)
