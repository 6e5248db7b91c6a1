"""The tuner's entry point. It looks a graph's tasks up in the cache, and tunes the remaining ones together."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from cutlass_backend import kernels
from cutlass_backend.autotune import effort, journal, misses
from cutlass_backend.autotune.measure.gpu import Gpu, Worker
from cutlass_backend.autotune.search import Searcher, WorkloadSearch
from cutlass_backend.autotune.task import Baseline, Decision, RunFactory, Task
from cutlass_backend.autotune.task_tuning import TaskTuning
from cutlass_backend.errors import CutlassBackendError, FrozenError, UnsupportedError, log, warn_once
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.jit.receipt import can_tune
from cutlass_backend.kernels.spec import Binary, Device
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT
from cutlass_backend.runtime.fallback import pointwise_problem
from cutlass_backend.runtime.kernel import obtain

_SWITCH_SECONDS = 0.0005


def stored_decision(task: Task, options: Options, device: Device) -> Decision | None:
    """CUDA graphs change only what cuBLASLt is charged in a race, so a decision usually holds with and without them."""
    cache = Cache(options.cache_dir)
    if own := cache.load(Kind.DECISION, task.key(options, device), Decision):
        return own
    twin = cache.load(Kind.DECISION, replace(task, cuda_graphs=not task.cuda_graphs).key(options, device), Decision)
    if twin and any(trial.contender == CUBLASLT for trial in twin.trials) and can_tune(options):
        return None
    return twin


def decide(
    tasks: Mapping[Task, Baseline | None], options: Options, gpu: Gpu, counts: Mapping[Task, int] | None = None
) -> dict[Task, Decision]:
    """A decision for every task. If tuning fails, the task stays with Inductor, and that decision is not stored.

    `counts` says how often the graph has each task, if not once.
    """
    cache = Cache(options.cache_dir)
    keys = {task: task.key(options, gpu.device) for task in tasks}
    decisions: dict[Task, Decision] = {}

    def recall() -> list[Task]:
        """Loads the stored decisions, and returns the tasks that have none."""
        for task in tasks.keys() - decisions.keys():
            if stored := stored_decision(task, options, gpu.device):
                log.debug("found the decision %s", stored.key)
                decisions[task] = _with_binaries(stored, options)
        return [task for task in tasks if task not in decisions]

    reason = None
    try:
        cache.check_readable()
        if (open_tasks := recall()) and options.frozen:
            decisions |= _missed(open_tasks, options, gpu.device)
        elif open_tasks:
            with Pool(options) as pool, contextlib.ExitStack() as locks:
                pool.progress.announce_tuning(len(open_tasks), gpu.device.name)
                pool.progress.is_waiting = True
                for key in sorted(keys[task] for task in open_tasks):  # one order, so that ranks cannot deadlock
                    locks.enter_context(cache.lock(key))
                pool.progress.is_waiting = False
                in_graph = {task: (counts or {}).get(task, 1) for task in tasks}
                for task, decision in _tune({task: tasks[task] for task in recall()}, in_graph, pool, gpu).items():
                    if decision.cacheable:
                        decision = replace(decision, key=keys[task], facts=misses.facts(task, options, gpu.device))
                        cache.store(Kind.DECISION, keys[task], decision)
                    elif decision.reason:
                        warn_once(f"a GEMM runs on Inductor, and will be tuned again next time: {_cause(decision)}")
                    if options.autotune_log:
                        journal.append(options.autotune_log, task, decision, gpu.device)
                    decisions[task] = decision
            housekeeping.prune(cache, options.cache_size_limit, spare_recent=True)
    except FrozenError:
        raise
    except CutlassBackendError as error:
        reason = str(error)
        _go_without(reason, options)
    return {task: decisions.get(task) or Decision(reason=reason, cacheable=False) for task in tasks}


def _go_without(reason: str, options: Options, topic: str | None = None) -> None:
    """Warns that a GEMM stays with Inductor for want of a stored kernel, or raises if the user has forbidden that."""
    if options.frozen == "strict":
        raise FrozenError(
            f"a GEMM has no stored kernel: {reason}. Tune it in a run without frozen and ship that cache, "
            'or set frozen=True in place of "strict" to leave it to Inductor'
        )
    warn_once(f"GEMMs that have no stored kernel run on Inductor: {reason}", topic)


def _missed(tasks: Sequence[Task], options: Options, device: Device) -> dict[Task, Decision]:
    """Under `frozen`. Misses of one kind share a warning, and each has its own reason in the report."""
    stored, decisions = misses.Misses(options, device), {}
    for task in tasks:
        miss = stored.explain(task)
        reason = f"frozen={options.frozen!r}, and no decision is stored for it; {miss.reason}"
        _go_without(reason, options, topic=miss.kinds)
        decisions[task] = Decision(reason=reason, cacheable=False)
    return decisions


def _cause(decision: Decision) -> str | None:
    """Why a decision is not stored. After a lost race, that is because a candidate failed and could not take part."""
    failure = next((trial.failure for trial in decision.trials if trial.failure), None)
    if decision.speedup and failure:
        return f"{decision.reason}, but a candidate was dropped: {failure}"
    return decision.reason


def _with_binaries(decision: Decision, options: Options) -> Decision:
    """A stored decision, with any binary that the cache has lost rebuilt."""
    try:
        choices = tuple(replace(c, binary=c.binary and obtain(c.binary, options)) for c in decision.choices)
        return replace(decision, choices=choices, pointwise=decision.pointwise and obtain(decision.pointwise, options))
    except CutlassBackendError as error:
        _go_without(str(error), options)
        return Decision(reason=f"its kernel is missing from the cache, and {error}", cacheable=False)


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


@contextlib.contextmanager
def _switching_threads_often() -> Iterator[None]:
    """After each system call, the search would wait 5 ms for the thread on which Inductor is compiling."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _tune(
    tasks: Mapping[Task, Baseline | None], counts: Mapping[Task, int], pool: Pool, gpu: Gpu
) -> dict[Task, Decision]:
    """`counts` has all of the graph's tasks. A task gets the same effort, however many others are decided already."""
    options = pool.options
    preferred = {workload for task in counts for workload in task.variants[0].workloads}
    workloads = dict.fromkeys(w for task in counts for variant in task.variants for w in variant.workloads)
    searches = {
        workload: WorkloadSearch(workload, workload in preferred, options, gpu.device) for workload in workloads
    }
    tunings = [TaskTuning(task, searches, options) for task in tasks]
    decisions = {tuning.task: refusal for tuning in tunings if (refusal := tuning.refusal())}
    if not (tunings := [tuning for tuning in tunings if tuning.task not in decisions]):
        return decisions

    log.debug("tuning %d GEMMs on %s", len(tunings), gpu.device.name)
    shares = effort.shares({task: count for task, count in counts.items() if task not in decisions}, searches)
    is_sparing = not (options.max_autotune or options.max_candidates)
    if is_sparing:
        effort.shorten_shortlists(shares, searches)

    rivals: dict[Task, list[RunFactory]] = {}

    @contextlib.contextmanager
    def unless_unsupported(task: Task) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            decisions[task] = Decision(reason=str(error), cacheable=False)

    with _searching(tunings, pool, gpu):
        for task in (tuning.task for tuning in tunings):  # Inductor must compile on this thread
            with unless_unsupported(task):
                rivals[task] = _compile_rival(task, tasks[task], gpu, options)
        for task in (task for task in rivals if rivals[task]):  # meanwhile, its workers have built their kernels
            with unless_unsupported(task):
                gpu.rehearse(rivals[task][0])

    try:
        for tuning in (tuning for tuning in tunings if tuning.task not in decisions):
            task = tuning.task
            with unless_unsupported(task):
                decision = tuning.conclude(rivals[task], gpu, is_sparing and effort.is_minor(shares[task]))
                decisions[task] = replace(decision, pointwise=_pointwise(task, decision, pool, gpu.device))
            pool.progress.count(timed=1)
    finally:
        gpu.free_memory()
    return decisions


def _pointwise(task: Task, decision: Decision, pool: Pool, device: Device) -> Binary | None:
    """The epilogue alone, if some calls may go to cuBLAS."""
    if decision.variant is None or not task.dynamic or all(choice.algorithm for choice in decision.choices):
        return None
    problem = pointwise_problem(task.variants[decision.variant].workloads[0])
    return pool.binary(kernels.pointwise(problem, device, pool.options)) if problem else None


@contextlib.contextmanager
def _searching(tunings: Sequence[TaskTuning], pool: Pool, gpu: Gpu) -> Iterator[None]:
    """Builds and screens kernels in the background. Leaving the block waits until that is done."""

    def run_searches(worker: Worker) -> None:
        for _ in range(2):  # a task whose candidates all fail in the first pass brings its backup variant to the second
            searches = (search for tuning in tunings for search in tuning.searches)
            Searcher(pool, worker, gpu.device).run(effort.in_order(searches))

    if not any(search.viable for tuning in tunings for search in tuning.searches):
        yield
        return
    with Worker(gpu, pool.options.autotune_timeout).running() as worker, _switching_threads_often():
        finished = _in_background(lambda: run_searches(worker))
        yield
        finished.result()


def _compile_rival(task: Task, baseline: Baseline | None, gpu: Gpu, options: Options) -> list[RunFactory]:
    """Inductor's code for each of the task's sizes, or nothing if it does not compete."""
    if not task.rival or not baseline:
        return []
    # Under max-autotune, Inductor times its own templates as it compiles, so it needs the GPU to itself.
    with gpu.exclusive() if options.max_autotune else contextlib.nullcontext():
        return [baseline(size) for size in range(len(task.rival))]
