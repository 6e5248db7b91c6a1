"""The final race. The best screened kernels and cuBLASLt are timed beside Inductor's code, and must beat it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cutlass_backend.autotune import cublaslt
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.search import Candidate, WorkloadSearch
from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Decision, RunFactory, Task, Trial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT
from cutlass_backend.runtime.program import Choice

_FINALISTS, _ORDERS_EACH = 4, 2  # for each variant
_WITHIN = 1.15  # of the best screening time; those times were not interleaved, and can be this far off


@dataclass(frozen=True)
class _Finalist:
    variant: int
    choice: Choice
    factory: RunFactory
    trial: Trial  # without its time
    host_microseconds: float = 0  # calls cannot follow each other faster than this


def _best(search: WorkloadSearch) -> list[Candidate]:
    ranked = sorted((candidate for candidate in search.candidates if candidate.times), key=lambda c: c.best_time)
    best = [candidate for candidate in ranked[:_FINALISTS] if candidate.best_time <= ranked[0].best_time * _WITHIN]
    best_of_family = {candidate.spec.family: candidate for candidate in reversed(ranked)}
    return best + [candidate for candidate in best_of_family.values() if candidate not in best]


class Selection:
    """Picks a task's variant and kernels. Trials of every variant carry the first variant's sizes, to be comparable."""

    def __init__(
        self,
        task: Task,
        searches: Mapping[Workload, WorkloadSearch],
        offers: Mapping[Workload, cublaslt.Offer],
        gpu: Gpu,
        options: Options,
    ) -> None:
        self._task, self._offers, self._gpu, self._options = task, offers, gpu, options
        self._searches = [[searches[workload] for workload in variant.workloads] for variant in task.variants]
        self._trials: list[Trial] = []

    def run(self, rivals: Sequence[RunFactory], variants: Sequence[int]) -> Decision:
        """`rivals` has Inductor's code for each size, or nothing if it does not compete."""
        sizes = range(len(self._searches[0]))
        for variant in variants:
            for size in sizes:
                self._record_screening(variant, size)
        able = [variant for variant in variants if any(any(self._finalists(variant, size)) for size in sizes)]
        if not able:
            return self._lost(f"no candidate survived: {next(t.failure for t in self._trials if t.failure)}")
        races = [self._race(size, able if rivals else able[:1], rivals) for size in sizes]

        def gain(variant: int) -> float:
            return math.prod(race[variant].speedup or 1 for race in races if race[variant].winner)

        winner = max(able, key=gain) if rivals else able[0]
        choices = tuple(race[winner] for race in races)
        if not any(choice.winner for choice in choices):
            best = max(choice.speedup or 0 for race in races for choice in race.values())
            return self._lost("Inductor's code is as fast or faster", best)
        speedup = max(choice.speedup or 0 for choice in choices) or None
        return Decision(winner, speedup=speedup, choices=choices, trials=tuple(self._trials))

    def _lost(self, reason: str, speedup: float | None = None) -> Decision:
        cacheable = all(c.cacheable for searches in self._searches for search in searches for c in search.candidates)
        return Decision(reason=reason, speedup=speedup, trials=tuple(self._trials), cacheable=cacheable)

    def _finalists(self, variant: int, size: int) -> Iterator[_Finalist]:
        search = self._searches[variant][size]
        for candidate in _best(search):
            assert candidate.binary
            for order in sorted(candidate.times, key=candidate.times.__getitem__)[:_ORDERS_EACH]:
                factory = self._gpu.factory(candidate.binary, search.workload, order, self._options)
                trial = self._kernel_trial(variant, size, candidate, order)
                yield _Finalist(variant, Choice(search.sizes, candidate.binary, order), factory, trial)
        offer = self._offers.get(search.workload, cublaslt.Offer())
        host = 0 if self._task.cuda_graphs else offer.host_microseconds
        for algorithm in offer.algorithms:
            choice, factory = Choice(search.sizes, algorithm=algorithm), cublaslt.factory(search.workload, algorithm)
            yield _Finalist(variant, choice, factory, self._trial(CUBLASLT, variant, size), host)

    def _race(self, size: int, variants: Sequence[int], rivals: Sequence[RunFactory]) -> dict[int, Choice]:
        """Each variant's best at one size."""
        finalists = [finalist for variant in variants for finalist in self._finalists(variant, size)]
        times = self._gpu.race([*(finalist.factory for finalist in finalists), *rivals[size : size + 1]])
        rival = None
        if self._task.rival:
            rival = times.pop() + self._gpu.microseconds(self._task.rival[size])
            self._trials.append(Trial(INDUCTOR, "", self._searches[0][size].sizes, round(rival, 2), final=True))

        times = [max(time, finalist.host_microseconds) for time, finalist in zip(times, finalists, strict=True)]
        choices = {variant: Choice(self._searches[variant][size].sizes) for variant in variants}
        for time, finalist in sorted(zip(times, finalists, strict=True), key=lambda pair: -pair[0]):
            total = self._with_overhead(time, finalist.variant, size)
            self._trials.append(replace(finalist.trial, microseconds=total, final=True))
            speedup = round(rival / total, 4) if rival and total else None
            choice = finalist.choice if speedup is None or speedup >= MARGIN else Choice(finalist.choice.sizes)
            choices[finalist.variant] = replace(choice, speedup=speedup)
        return choices

    def _with_overhead(self, time: float, variant: int, size: int) -> float:
        return round(time + self._gpu.microseconds(self._task.variants[variant].overheads[size]), 2)

    def _trial(self, contender: str, variant: int, size: int) -> Trial:
        return Trial(contender, self._task.variants[variant].label, self._searches[0][size].sizes)

    def _kernel_trial(self, variant: int, size: int, candidate: Candidate, order: TileOrder | None) -> Trial:
        trial, key = self._trial(candidate.spec.name, variant, size), candidate.binary.key if candidate.binary else None
        return replace(trial, walk=order, key=key, compile_seconds=candidate.compile_seconds, failure=candidate.failure)

    def _record_screening(self, variant: int, size: int) -> None:
        search = self._searches[variant][size]
        for candidate in search.candidates:
            for order, time in candidate.times.items() or [(None, None)]:
                total = time and self._with_overhead(time, variant, size)
                self._trials.append(replace(self._kernel_trial(variant, size, candidate, order), microseconds=total))
        if (offer := self._offers.get(search.workload)) and offer.failure:
            self._trials.append(replace(self._trial(CUBLASLT, variant, size), failure=offer.failure))
