"""The final: screened kernels race Inductor's own code, and we take the GEMM only if we win."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from cutlass_backend.autotune.gpu import Entrant, Gpu
from cutlass_backend.autotune.search import Candidate, Heat
from cutlass_backend.autotune.task import INDUCTOR, Decision, Task, Trial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.kernels.spec import Walk
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Choice

_MARGIN = 1.01  # a smaller lead is within the noise of the race
_FINALISTS, _WALKS_EACH = 3, 2  # for each variant
_WITHIN = 1.15  # of the best screening time; those times were not interleaved, and can be this far off

OUT_OF_MEMORY = "there was too little free GPU memory to tune"


@dataclass(frozen=True)
class _Finalist:
    variant: int
    candidate: Candidate
    walk: Walk


def _finalists(variant: int, heat: Heat) -> list[_Finalist]:
    ranked = sorted((candidate for candidate in heat.candidates if candidate.times), key=lambda c: c.best_time)
    best = [candidate for candidate in ranked[:_FINALISTS] if candidate.best_time <= ranked[0].best_time * _WITHIN]
    best_of_family = {candidate.spec.family: candidate for candidate in reversed(ranked)}
    best += [candidate for candidate in best_of_family.values() if candidate not in best]
    return [
        _Finalist(variant, candidate, walk)
        for candidate in best
        for walk in sorted(candidate.times, key=candidate.times.__getitem__)[:_WALKS_EACH]
    ]


class Final:
    def __init__(self, task: Task, heats: Mapping[Workload, Heat], gpu: Gpu, options: Options) -> None:
        self._task, self._gpu, self._options = task, gpu, options
        self._heats = [[heats[workload] for workload in variant.workloads] for variant in task.variants]
        self._trials: list[Trial] = []

    def decide(self, rivals: Sequence[Entrant]) -> Decision:
        """`rivals` has Inductor's code for each size, or nothing if it does not compete."""
        for variant, heats in enumerate(self._heats):
            for size, heat in enumerate(heats):
                for candidate in heat.candidates:
                    for walk, time in candidate.times.items() or [(None, None)]:
                        self._record(variant, size, candidate, walk, time, final=False)
        if any(heat.out_of_memory for heats in self._heats for heat in heats):
            return Decision(reason=OUT_OF_MEMORY, lasting=False)
        able = [v for v, heats in enumerate(self._heats) if any(c.times for heat in heats for c in heat.candidates)]
        if not able:
            return self._lost(f"no candidate survived: {next(t.failure for t in self._trials if t.failure)}")
        try:
            races = [self._race(size, able if rivals else able[:1], rivals) for size in range(len(self._heats[0]))]
        except torch.OutOfMemoryError:
            return Decision(reason=OUT_OF_MEMORY, lasting=False)

        def gain(variant: int) -> float:
            return math.prod(race[variant].speedup or 1 for race in races if race[variant].binary)

        winner = max(able, key=gain) if rivals else able[0]
        choices = tuple(race[winner] for race in races)
        if not any(choice.binary for choice in choices):
            best = max(choice.speedup or 0 for race in races for choice in race.values())
            return self._lost("Inductor's code is as fast or faster", best)
        speedup = max(choice.speedup or 0 for choice in choices) or None
        return Decision(winner, speedup=speedup, choices=choices, trials=tuple(self._trials))

    def _lost(self, reason: str, speedup: float | None = None) -> Decision:
        lasting = all(c.lasting for heats in self._heats for heat in heats for c in heat.candidates)
        return Decision(reason=reason, speedup=speedup, trials=tuple(self._trials), lasting=lasting)

    def _race(self, size: int, variants: Sequence[int], rivals: Sequence[Entrant]) -> dict[int, Choice]:
        """Each variant's best at one size."""
        finalists = [finalist for v in variants for finalist in _finalists(v, self._heats[v][size])]
        entrants = [
            self._gpu.entrant(f.candidate.binary, self._heats[f.variant][size].workload, f.walk, self._options)
            for f in finalists
            if f.candidate.binary
        ]
        times = self._gpu.race([*entrants, *rivals[size : size + 1]])
        rival = None
        if self._task.rival:
            rival = times.pop() + self._gpu.microseconds(self._task.rival[size])
            self._trials.append(Trial(INDUCTOR, "", self._heats[0][size].sizes, round(rival, 2), final=True))

        choices = {variant: Choice(self._heats[variant][size].sizes) for variant in variants}
        for time, finalist in sorted(zip(times, finalists, strict=True), key=lambda pair: -pair[0]):
            total = self._record(finalist.variant, size, finalist.candidate, finalist.walk, time, final=True)
            speedup = round(rival / total, 4) if rival and total else None
            binary = finalist.candidate.binary if speedup is None or speedup >= _MARGIN else None
            choices[finalist.variant] = Choice(choices[finalist.variant].sizes, binary, finalist.walk, speedup)
        return choices

    def _record(
        self, variant: int, size: int, candidate: Candidate, walk: Walk | None, time: float | None, final: bool
    ) -> float | None:
        """Notes a trial, and returns its time with the surcharge."""
        entry = self._task.variants[variant]
        total = time and round(time + self._gpu.microseconds(entry.surcharges[size]), 2)
        key = candidate.binary.key if candidate.binary else None
        sizes, seconds = self._heats[variant][size].sizes, candidate.compile_seconds
        self._trials.append(
            Trial(candidate.spec.name, entry.label, sizes, total, final, walk, key, seconds, candidate.failure)
        )
        return total
