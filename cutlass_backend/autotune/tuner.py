"""Decides a graph's tasks: from the cache where it can, and otherwise by tuning them all together."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from cutlass_backend import kernels
from cutlass_backend.autotune import journal
from cutlass_backend.autotune.contest import Contest
from cutlass_backend.autotune.gpu import Gpu, Worker
from cutlass_backend.autotune.rotation import Entrant
from cutlass_backend.autotune.search import Heat, Search
from cutlass_backend.autotune.task import Baseline, Decision, Task
from cutlass_backend.errors import CutlassBackendError, UnsupportedError, log, warn_once
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.options import Options
from cutlass_backend.runtime.kernel import obtain
from cutlass_backend.runtime.library import pointwise_problem


def decide(tasks: Mapping[Task, Baseline | None], options: Options, gpu: Gpu) -> dict[Task, Decision]:
    """A decision for every task. A failure of ours becomes a decision for Inductor that does not last."""
    cache = Cache(options.cache_dir)
    keys = {task: task.key(options, gpu.device) for task in tasks}
    decisions: dict[Task, Decision] = {}

    def recall() -> list[Task]:
        """Reads what is stored, and returns the tasks that are still open."""
        for task in tasks.keys() - decisions.keys():
            if stored := cache.load(Kind.DECISION, keys[task], Decision):
                log.debug("found the decision %s", keys[task])
                decisions[task] = _with_binaries(stored, options)
        return [task for task in tasks if task not in decisions]

    reason = "frozen=True, and no decision is stored for it"
    try:
        cache.check_readable()
        if (open_tasks := recall()) and not options.frozen:
            with Pool(options) as pool, contextlib.ExitStack() as locks:
                for key in sorted(keys[task] for task in open_tasks):  # one order, so that ranks cannot deadlock
                    locks.enter_context(cache.lock(key))
                for task, decision in _tune({task: tasks[task] for task in recall()}, pool, gpu).items():
                    if decision.lasting:
                        cache.store(Kind.DECISION, keys[task], decision)
                    elif decision.reason:
                        warn_once(f"a GEMM runs on Inductor, and will be tuned again next time: {_cause(decision)}")
                    if options.autotune_log:
                        journal.append(options.autotune_log, task, decision, gpu.device)
                    decisions[task] = decision
            housekeeping.prune(cache, options.cache_size_limit, spare_recent=True)
    except CutlassBackendError as error:
        reason = str(error)
        warn_once(f"GEMMs that have no stored kernel run on Inductor: {reason}")
    return {task: decisions.get(task) or Decision(reason=reason, lasting=False) for task in tasks}


def _cause(decision: Decision) -> str | None:
    """A lost race is run again only if a candidate failed before it, so that failure is named too."""
    failure = next((trial.failure for trial in decision.trials if trial.failure), None)
    if decision.speedup and failure:
        return f"{decision.reason}, but a candidate was dropped: {failure}"
    return decision.reason


def _with_binaries(decision: Decision, options: Options) -> Decision:
    try:
        choices = tuple(replace(c, binary=c.binary and obtain(c.binary, options)) for c in decision.choices)
        return replace(decision, choices=choices, pointwise=decision.pointwise and obtain(decision.pointwise, options))
    except CutlassBackendError as error:
        warn_once(f"GEMMs that have no stored kernel run on Inductor: {error}")
        return Decision(reason=f"its kernel is missing from the cache, and {error}", lasting=False)


def _in_background(work: Callable[[], None]) -> Future[None]:
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cutlass_backend_search", daemon=True).start()
    return future


def _tune(tasks: Mapping[Task, Baseline | None], pool: Pool, gpu: Gpu) -> dict[Task, Decision]:
    options = pool.options
    preferred = {workload for task in tasks for workload in task.variants[0].workloads}
    workloads = dict.fromkeys(w for task in tasks for variant in task.variants for w in variant.workloads)
    heats = {workload: Heat(workload, workload in preferred, options, gpu.device) for workload in workloads}
    contests = [Contest(task, heats, options) for task in tasks]
    decisions = {contest.task: refusal for contest in contests if (refusal := contest.refusal())}
    if not (contests := [contest for contest in contests if contest.task not in decisions]):
        return decisions

    log.debug("tuning %d GEMMs on %s", len(contests), gpu.device.name)
    rivals: dict[Contest, list[Entrant]] = {}
    with _searching(contests, pool, gpu):
        for contest in contests:  # Inductor must compile on this thread
            try:
                rivals[contest] = _compile_rival(contest.task, tasks[contest.task], gpu, options)
            except UnsupportedError as error:
                decisions[contest.task] = Decision(reason=str(error), lasting=False)

    for contest, entrants in rivals.items():
        task, decision = contest.task, contest.decide(entrants, gpu)
        if decision.variant is not None and task.dynamic and not all(c.algorithm for c in decision.choices):
            problem = pointwise_problem(task.variants[decision.variant].workloads[0])
            pointwise = pool.binary(kernels.pointwise(problem, gpu.device, options)) if problem else None
            decision = replace(decision, pointwise=pointwise)
        decisions[task] = decision
    return decisions


@contextlib.contextmanager
def _searching(contests: Sequence[Contest], pool: Pool, gpu: Gpu) -> Iterator[None]:
    """Builds and screens kernels in the background. Leaving the block waits for that."""

    def search(worker: Worker) -> None:
        for _ in range(2):  # the second pass has the reserve of the tasks whose other candidates all failed
            Search(pool, worker, gpu.device).run([heat for contest in contests for heat in contest.heats])

    if not any(heat.hopeful for contest in contests for heat in contest.heats):
        yield
        return
    with Worker(gpu, pool.options.autotune_timeout).running() as worker:
        finished = _in_background(lambda: search(worker))
        yield
        finished.result()


def _compile_rival(task: Task, baseline: Baseline | None, gpu: Gpu, options: Options) -> list[Entrant]:
    if not task.rival or not baseline:
        return []
    with gpu.exclusive() if options.max_autotune else contextlib.nullcontext():  # it then times its own templates
        entrants = [baseline(size) for size in range(len(task.rival))]
    gpu.rehearse(entrants[0])
    return entrants
