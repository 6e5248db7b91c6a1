"""Spends the tuner's time where a graph spends its own, so that a model with many kinds of GEMM still tunes quickly."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.task import Task
from cutlass_backend.ir.fusion import Workload

_BUILD_SECONDS = 64  # of one core, for a whole graph. Screening what they build takes about five seconds
_NODES_PER_SECOND = 12
_FEWEST = 2  # for any workload, however many there are
_LATER_VARIANT = 0.4  # its weight beside the first, which usually wins
_MINOR_SHARE = 0.03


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


def build_seconds(search: WorkloadSearch) -> float:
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
    left, further = _BUILD_SECONDS - _FEWEST * sum(map(build_seconds, weights)), Counter[WorkloadSearch]()
    for _, search in sorted(claims, key=lambda claim: -claim[0] / build_seconds(claim[1])):
        left -= build_seconds(search)
        further[search] += left >= 0
    for search in weights:
        search.length = min(search.length, _FEWEST + further[search])
