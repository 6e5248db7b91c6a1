"""Builds and screens candidates. Each is timed as soon as it is built, while the others are still compiling."""

import functools
import math
import queue
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from cutlass_backend import kernels
from cutlass_backend.autotune import heuristics
from cutlass_backend.autotune.measure.gpu import Worker
from cutlass_backend.autotune.measure.screening import Request
from cutlass_backend.autotune.standalone import leave_reproducer
from cutlass_backend.autotune.task import Sample
from cutlass_backend.errors import BuildError, ChildError, ToolchainError, UnsupportedError, log
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.jit.cache import Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.jit.pool import Build, Pool
from cutlass_backend.kernels.spec import Binary, Device, KernelSpec, TileOrder
from cutlass_backend.options import Options

_TILE_ORDERS = 4  # are timed for each candidate, but under max-autotune all that its family offers


@dataclass
class Candidate:
    """A kernel on a workload's shortlist, and what building and screening it showed."""

    spec: KernelSpec
    binary: Binary | None = None
    compile_seconds: float | None = None
    times: dict[TileOrder, float] = field(default_factory=dict)  # in microseconds; empty unless it passed the check
    slowdowns: dict[TileOrder, float] = field(default_factory=dict)  # see Family.slowdown
    failure: str | None = None
    cacheable: bool = True  # False if the failure may not recur

    def weighted_time(self, order: TileOrder) -> float:
        """For comparing kernels as they would run under sustained load."""
        return self.times[order] * self.slowdowns.get(order, 1)

    @property
    def best_time(self) -> float:
        return min(map(self.weighted_time, self.times), default=math.inf)


class WorkloadSearch:
    """The candidates for one workload, tried in rounds of one family each.

    The search ends with the first family that has a working kernel. Under max-autotune it goes on to the next family
    if the workload is `preferred`, which means that it belongs to the first variant of some task.
    """

    def __init__(self, workload: Workload, preferred: bool, options: Options, device: Device) -> None:
        self.workload, self.preferred = workload, preferred
        self.candidates: list[Candidate] = []
        self.out_of_memory = False
        self._options, self._device = options, device
        geometry = geometry_of(workload)
        self.sizes, self.problem = geometry.sizes, classify(workload.fusion, geometry)
        reasons, self._families = [], list[str]()  # those that are still to be tried
        for family in (name for name in kernels.FAMILIES if name in options.contenders):
            try:
                kernels.check(family, self.problem, device, options)
                self._families.append(family)
            except UnsupportedError as error:
                reasons.append(f"{family}: {error}")
        self.refusal = None if self._families else "; ".join(reasons) or "no kernel family is among the contenders"
        # When the card's first choice declines, every quick family is tried before one that takes minutes to build.
        first = kernels.first_choice(device.arch)
        if first and first.name in options.contenders and first.name not in self._families and not options.max_autotune:
            self._families.sort(key=lambda name: kernels.FAMILIES[name].slow_to_build)
        self.length = kernels.shortlist_length(self._families[0], options) if self._families else 0  # of round one
        self._ranked = functools.cache(self._rank)

    def _rank(self, family: str) -> list[KernelSpec]:
        ranker = heuristics.revise if self._options.ranker == "nvmatmulheuristics" else None
        return kernels.candidates(family, self.problem, self.sizes, self._device, self._options, ranker)

    @property
    def estimate(self) -> float:
        """The cycles that the next round's most promising kernel should take, or 0 if there is none."""
        if not self._families:
            return 0
        spec = self._ranked(self._families[0])[0]
        assert spec.tiling
        return kernels.FAMILIES[spec.family].estimate(spec.problem, self.sizes, spec.tiling, self._device)

    @property
    def survived(self) -> bool:
        return any(candidate.times for candidate in self.candidates)

    @property
    def best_time(self) -> float:
        return min((candidate.best_time for candidate in self.candidates), default=math.inf)

    @property
    def viable(self) -> bool:
        """Whether a candidate has passed screening, or a family is still to be tried."""
        return self.survived or bool(self._families)

    def end_round(self) -> None:
        """If none of a family's kernels built, the toolchain may be the cause, so their failures are not stored."""
        built = {candidate.spec.family for candidate in self.candidates if candidate.binary}
        for candidate in self.candidates:
            candidate.cacheable &= candidate.spec.family in built

    def next_round(self) -> list[Candidate]:
        """The next family's candidates, if the search is to go on. Tilings that have done well come first."""
        if not self._families or self.out_of_memory:
            return []
        family = self._families[0]
        goes_on = self._options.max_autotune and self.preferred and not kernels.FAMILIES[family].last_resort
        if self.survived and not goes_on:
            return []
        measured = {candidate.spec.tiling: candidate.best_time for candidate in self.candidates}
        specs = sorted(self._ranked(self._families.pop(0)), key=lambda spec: measured.get(spec.tiling, math.inf))
        length = kernels.shortlist_length(family, self._options) if self.candidates else self.length
        added = [Candidate(spec) for spec in specs[:length]]
        self.candidates += added
        return added


def _refuse(candidate: Candidate, error: ToolchainError) -> None:
    """Drops a candidate that needs nvcc, which is optional. Any other toolchain error is raised, and ends tuning."""
    if not Job.kernel(candidate.spec).needs_nvcc:
        raise error
    family = candidate.spec.family
    candidate.failure, candidate.cacheable = f"{family} needs nvcc, or to be left out of contenders: {error}", False
    log.info("dropped %s: %s", candidate.spec.name, candidate.failure)


_Built = tuple[WorkloadSearch, Candidate, Future[Build]]


class Searcher:
    """Runs many searches at once: the pool builds their candidates, and the worker screens each as it is ready."""

    def __init__(self, pool: Pool, worker: Worker, device: Device) -> None:
        self._pool, self._worker, self._device = pool, worker, device
        self._built: queue.SimpleQueue[_Built] = queue.SimpleQueue()
        self._ready: list[_Built] = []
        self._outstanding: dict[WorkloadSearch, int] = {}

    def run(self, searches: Iterable[WorkloadSearch]) -> None:
        for search in dict.fromkeys(searches):
            self._start_round(search)
        if any(self._outstanding.values()):
            self._worker.prepare()
        last = None
        while any(self._outstanding.values()):
            search, candidate, build = self._next(last)
            last = search
            if not search.out_of_memory:
                try:
                    self._screen(search, candidate, build)
                except ToolchainError as error:
                    _refuse(candidate, error)
            self._outstanding[search] -= 1
            if not self._outstanding[search]:
                search.end_round()
                self._start_round(search)

    def _next(self, last: WorkloadSearch | None) -> _Built:
        """The worker keeps one workload's tensors and its right result. So it changes workloads as seldom as it can."""
        while not self._ready or not self._built.empty():
            self._ready.append(self._built.get())
        counts = Counter(search for search, _, _ in self._ready)
        chosen = last if last in counts else min(counts, key=lambda search: self._outstanding[search] - counts[search])
        return self._ready.pop(next(index for index, (search, _, _) in enumerate(self._ready) if search is chosen))

    def _start_round(self, search: WorkloadSearch) -> None:
        candidates = search.next_round()
        self._outstanding[search] = len(candidates)
        for candidate in candidates:
            self._pool.start(candidate.spec).add_done_callback(functools.partial(self._finished, search, candidate))

    def _finished(self, search: WorkloadSearch, candidate: Candidate, build: Future[Build]) -> None:
        self._built.put((search, candidate, build))

    def _screen(self, search: WorkloadSearch, candidate: Candidate, future: Future[Build]) -> None:
        spec, cache = candidate.spec, self._pool.cache
        assert spec.tiling
        sample = Sample(spec, search.workload)
        try:
            build, binary = future.result(), self._pool.binary(spec)
        except (BuildError, ChildError) as error:
            candidate.failure, candidate.cacheable = f"build failed: {error}", isinstance(error, BuildError)
        else:
            candidate.binary, candidate.compile_seconds = binary, build.seconds
            family, kernel = kernels.FAMILIES[spec.family], (spec.problem, search.sizes, spec.tiling)
            orders = tuple(family.tile_orders(*kernel, self._device))
            orders = orders if self._pool.options.max_autotune else orders[:_TILE_ORDERS]
            candidate.slowdowns = {order: family.slowdown(*kernel, order, self._device) for order in orders}
            cache.store(Kind.KERNEL, build.key, sample)
            result = self._worker.screen(Request(candidate.binary, search.workload, orders, cache.directory))
            if result.unloadable:
                cause = str(result.failure).removeprefix(spec.name)  # so that all kernels give the same warning
                raise ToolchainError(f"a kernel{cause}; `cutlass-backend doctor` compares the driver with the toolkit")
            candidate.times = dict(zip(orders, result.microseconds, strict=False))
            candidate.failure, candidate.cacheable = result.failure, result.cacheable
            search.out_of_memory = result.out_of_memory
        if not candidate.failure:
            log.debug("%s at %s: %.1f us", spec.name, search.sizes, min(candidate.times.values()))
        elif not search.out_of_memory:
            how = leave_reproducer(sample, self._pool)
            log.info("dropped %s at %s: %s. To reproduce it: %s", spec.name, search.sizes, candidate.failure, how)
