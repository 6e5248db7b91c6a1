"""Says where an observation differs from eager's by more than rounding can explain."""

import math

import torch

from tests.fuzz.noise import Noise
from tests.fuzz.observe import observe

_MOST_NOISY_RUNS = 48
_MARGIN = 2


def _distance(x, y):
    """Infinite where just one of the two is NaN."""
    return torch.where((x == y) | (x.isnan() & y.isnan()), 0, (x - y).abs().nan_to_num(math.inf, math.inf))


class Oracle:
    """For one call of a program. Making one raises whatever eager raises."""

    def __init__(self, module, device, call):
        self._run = lambda: observe(module, module.function, device, call)
        self._runs, self._is_exact = 0, False
        self._eager = self._run()
        self._spread = {name: torch.zeros_like(x) for name, x in self._eager.tensors.items()}
        if not all(x.isfinite().all() for name, x in self._eager.tensors.items() if name.startswith("gradient")):
            raise OverflowError("a gradient overflows, which it need not do in a compiled program")

    def _widen(self):
        """Adds a noisy run to the spread of each element, if that could still change it."""
        if self._is_exact or self._runs == _MOST_NOISY_RUNS:
            return False
        with Noise(self._runs) as noise:
            noisy = self._run()
        for name, x in noisy.tensors.items():
            self._spread[name] = self._spread[name].maximum(_distance(x, self._eager.tensors[name]))
        self._runs, self._is_exact = self._runs + 1, not noise.doubtful
        return True

    def _wrong_values(self, name, got):
        eager = self._eager.tensors[name]
        distance = _distance(got, eager)
        while (wrong := distance > _MARGIN * (self._spread[name] + self._spread[name].median())).any():
            if not self._widen():
                at = tuple(wrong.nonzero()[0].tolist())
                return f"{int(wrong.sum())} of {wrong.numel()} differ; at {at}, {got[at]:g} is not {eager[at]:g}"
        return None

    def differences(self, seen):
        """A description of each, under the name of what differs."""
        found = {
            name: f"{seen.facts.get(name)} is not {fact}"
            for name, fact in self._eager.facts.items()
            if seen.facts.get(name) != fact
        }
        for name, eager in self._eager.tensors.items():
            comparable = name in seen.tensors and seen.tensors[name].shape == eager.shape
            if wrong := self._wrong_values(name, seen.tensors[name]) if comparable else "missing, or of another size":
                found[f"values of {name}"] = wrong
        return found
