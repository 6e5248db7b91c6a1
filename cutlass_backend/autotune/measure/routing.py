"""Made-up offsets and indices, to tune grouped and gathered GEMMs on."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Offsets:
    """Of groups that share `length` rows or terms."""

    length: int

    def make(self, count: int, skewed: bool, generator: torch.Generator) -> Tensor:
        """Each row picks a group at random.

        If `skewed`, a few groups are far more popular than the others, every fifth is empty, and some rows are in none.
        """
        weights, routed = torch.ones(count, device=generator.device), self.length
        if skewed:
            weights /= 1 + torch.randperm(count, generator=generator, device=generator.device).sqrt()
            weights[3::5], routed = 0, routed - routed // 64
        picks = torch.multinomial(weights, routed, replacement=True, generator=generator)
        return picks.bincount(minlength=count).cumsum(0)


@dataclass(frozen=True)
class Indices:
    """Into `length` rows or terms."""

    length: int

    def make(self, count: int, skewed: bool, generator: torch.Generator) -> Tensor:
        """All are chosen about equally often. If `count` is `length`, that makes a permutation."""
        return (
            torch.randperm(max(count, self.length), generator=generator, device=generator.device)[:count] % self.length
        )
