"""Rotates through copies of a GEMM's weights, so that they are never found in L2.

A model reads its weights from memory, but a loop over one copy of them would find them in the cache. The other tensors
were usually just written by the kernel before, so they stay as warm as their size allows.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Run, RunFactory

_TIMES_L2, _MOST_COPIES = 3, 8


class Rotation:
    """Several stores of tensors, which successive calls use in turn. A large GEMM needs only the first."""

    def __init__(self, device: torch.device, exact: bool = True) -> None:
        self._device, self._exact, self._turn = device, exact, itertools.count()
        self.clear()

    def clear(self) -> None:
        """Lets go of all tensors."""
        self.first = Tensors(self._device, self._exact)
        self._stores = [self.first]

    def runs(self, factories: Sequence[RunFactory]) -> list[Run]:
        versions = [[factory(self.first)] for factory in factories]
        if self.first.cold_bytes:
            cache = torch.cuda.get_device_properties(self._device).L2_cache_size
            copies = min(math.ceil((_TIMES_L2 * cache - self.first.warm_bytes) / self.first.cold_bytes), _MOST_COPIES)
            self._stores += [self.first.cold_copy() for _ in range(copies - len(self._stores))]
        for runs, factory in zip(versions, factories, strict=True):
            runs += map(factory, self._stores[1:])
        return [functools.partial(self._next, runs) for runs in versions]

    def _next(self, runs: Sequence[Run]) -> object:
        return runs[next(self._turn) % len(runs)]()
