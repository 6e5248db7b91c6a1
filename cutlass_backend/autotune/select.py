"""Sends the best screened kernels and cuBLASLt into the final race, and makes a task's decision from the outcome."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutlass_backend.autotune import cublaslt, final
from cutlass_backend.autotune.final import Finalist, Method
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.search import Candidate, WorkloadSearch
from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Decision, RunFactory, Task, Trial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT
from cutlass_backend.runtime.program import Choice

_FINALISTS = 3  # for each variant that could win; any other sends its best
_WITHIN = 1.08  # of the best screening time; those times were not interleaved, and can be this far off
_SHORT_MICROSECONDS = 60  # in a shorter call, the gaps between kernels count for more than the card's clock


def _best(search: WorkloadSearch, limit: float) -> list[Candidate]:
    """Those whose time is within the limit, and the best of each family in any case."""
    ranked = sorted((candidate for candidate in search.candidates if candidate.times), key=lambda c: c.best_time)
    best = [candidate for candidate in ranked[:_FINALISTS] if candidate.best_time <= limit]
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
        is_minor: bool,
    ) -> None:
        self._task, self._offers, self._gpu, self._options = task, offers, gpu, options
        self._searches = [[searches[workload] for workload in variant.workloads] for variant in task.variants]
        self._is_minor, self._trials = is_minor, list[Trial]()

    def run(self, rivals: Sequence[RunFactory], variants: Sequence[int]) -> Decision:
        """`rivals` has Inductor's code for each size, or nothing if it does not compete."""
        sizes = range(len(self._searches[0]))
        for variant in variants:
            for size in sizes:
                self._record_screening(variant, size)
        able = [variant for variant in variants if any(self._finalists(variant, size) for size in sizes)]
        if not able:
            return self._lost(f"no candidate survived: {next(t.failure for t in self._trials if t.failure)}")
        races = [self._race(size, able if rivals else able[:1], rivals) for size in sizes]

        def gain(variant: int) -> float:
            return math.prod(race[variant].speedup or 1 for race in races if race[variant].winner)

        winner = max(able, key=gain) if rivals else able[0]
        choices = tuple(race[winner] for race in races)
        if not any(choice.winner for choice in choices) or (rivals and gain(winner) < MARGIN):
            best = max(choice.speedup or 0 for race in races for choice in race.values())
            return self._lost("Inductor's code is as fast or faster", best)
        speedup = max(choice.speedup or 0 for choice in choices) or None
        return Decision(winner, speedup=speedup, choices=choices, trials=tuple(self._trials))

    def _lost(self, reason: str, speedup: float | None = None) -> Decision:
        cacheable = all(c.cacheable for searches in self._searches for search in searches for c in search.candidates)
        return Decision(reason=reason, speedup=speedup, trials=tuple(self._trials), cacheable=cacheable)

    def _best_time(self, size: int) -> float:
        """In screening, of any variant with its overhead."""
        return min(
            self._with_overhead(searches[size].best_time, variant, size)
            for variant, searches in enumerate(self._searches)
        )

    def _method(self, size: int) -> Method:
        if self._best_time(size) > _SHORT_MICROSECONDS:
            return Method.IN_BURSTS if self._is_minor else Method.UNDER_LOAD
        # Inductor's code for a grouped GEMM may wait for the device, which a capture forbids.
        can_capture = not self._searches[0][size].problem.product.groups
        return Method.IN_GRAPHS if self._task.cuda_graphs and can_capture else Method.IN_BURSTS

    def _finalists(self, variant: int, size: int) -> dict[Finalist, Choice]:
        search, found = self._searches[variant][size], {}
        overhead = self._gpu.microseconds(self._task.variants[variant].overheads[size])
        for place, candidate in enumerate(_best(search, self._best_time(size) * _WITHIN - overhead)):
            assert candidate.binary
            for order in sorted(candidate.times, key=candidate.weighted_time)[: 1 if place else 2]:
                factory = self._gpu.factory(candidate.binary, search.workload, order, self._options)
                trial, slowdown = self._kernel_trial(variant, size, candidate, order), candidate.slowdowns[order]
                finalist = Finalist(factory, trial, overhead, family=candidate.spec.family, slowdown=slowdown)
                found[finalist] = Choice(search.sizes, candidate.binary, order)
        offer = self._offers.get(search.workload, cublaslt.Offer())
        host = 0 if self._task.cuda_graphs else offer.host_microseconds
        for algorithm in offer.algorithms:
            factory, trial = cublaslt.factory(search.workload, algorithm), self._trial(CUBLASLT, variant, size)
            found[Finalist(factory, trial, overhead, host)] = Choice(search.sizes, algorithm=algorithm)
        return found

    def _race(self, size: int, variants: Sequence[int], rivals: Sequence[RunFactory]) -> dict[int, Choice]:
        """Each variant's best at one size."""
        finalists = {variant: self._finalists(variant, size) for variant in variants}
        rival = None
        if self._task.rival:
            trial = Trial(INDUCTOR, "", self._searches[0][size].sizes)
            rival = Finalist(rivals[size], trial, self._gpu.microseconds(self._task.rival[size]))
        outcome = final.run([each for own in finalists.values() for each in own], rival, self._gpu, self._method(size))
        self._trials += outcome.trials

        choices = {}
        for variant, own in finalists.items():
            best = next((each for each in outcome.ranking if each in own), None)
            speedup = round(outcome.times[rival] / outcome.times[best], 4) if rival and best else None
            wins = speedup is None or speedup >= MARGIN or self._runs_at_every_size(variant)
            choice = own[best] if best and wins else Choice(self._searches[variant][size].sizes)
            choices[variant] = replace(choice, speedup=speedup)
        return choices

    def _runs_at_every_size(self, variant: int) -> bool:
        """If so it keeps its best kernel where it loses too, and those losses count against it."""
        return self._task.dynamic and not self._task.variants[variant].workloads[0].fusion.has_fast_fallback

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
