"""Spends the tuner's time where a graph spends its own, so that a model with many kinds of GEMM still tunes quickly."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.task import Task
from cutlass_backend.ir.fusion import Workload

_BUILD_SECONDS = 64  # of one core, for a whole graph. Screening what they build takes about five seconds
_NODES_PER_SECOND = 12
_FEWEST = 2  # for any workload, however many there are
_LATER_VARIANT = 0.4  # its weight beside the first, which usually wins
_MINOR_SHARE = 0.03
_LONG_CALL = 2**39  # multiply-adds, which take over a millisecond


def shares(counts: Mapping[Task, int], searches: Mapping[Workload, WorkloadSearch]) -> dict[Task, float]:
    """Each task's share of the time of all of them, by the cost model. `counts` says how often the graph has each."""
    times = {
        task: count * max(searches[workload].estimate for workload in task.variants[0].workloads)
        for task, count in counts.items()
    }
    total = sum(times.values())
    return {task: time / total if time else 1 for task, time in times.items()}


def is_minor(share: float) -> bool:
    """Whether a decision that is a few percent wrong would not show in the graph's time."""
    return share < _MINOR_SHARE


def _build_seconds(search: WorkloadSearch) -> float:
    """For one candidate: a second for the main loop, and more for each node of the unrolled epilogue."""
    return 1 + len(search.workload.fusion.epilogue.nodes) / _NODES_PER_SECOND


def shorten_shortlists(shares: Mapping[Task, float], searches: Mapping[Workload, WorkloadSearch]) -> None:
    """Each further candidate gains less than the one before. It goes to the workload where it should gain most."""
    weights = defaultdict[WorkloadSearch, float](float)
    for task, share in shares.items():
        for index, variant in enumerate(task.variants):
            for workload in () if variant.backup else variant.workloads:
                weights[searches[workload]] += share * (_LATER_VARIANT if index else 1)
    claims = [(weights[search] / rank**2, search) for search in weights for rank in range(_FEWEST, search.length)]
    left, further = _BUILD_SECONDS - _FEWEST * sum(map(_build_seconds, weights)), Counter[WorkloadSearch]()
    for _, search in sorted(claims, key=lambda claim: -claim[0] / _build_seconds(claim[1])):
        left -= _build_seconds(search)
        further[search] += left >= 0
    for search in weights:
        search.length = min(search.length, _FEWEST + further[search])


def in_order(searches: Iterable[WorkloadSearch]) -> list[WorkloadSearch]:
    """Those that are slow to screen come first, to keep the GPU busy. Of the others, the slowest to build do."""
    quickest_first = sorted(searches, key=_build_seconds)
    long = [search for search in quickest_first if search.sizes.volume >= _LONG_CALL]
    return long + [search for search in reversed(quickest_first) if search not in long]
