"""How the tuner divides its time among a graph's GEMMs."""

import random

import pytest

from cutlass_backend import config
from cutlass_backend.autotune import effort
from cutlass_backend.autotune.ahead import device_for
from cutlass_backend.autotune.search import WorkloadSearch
from tests.support.tuning import task, workload


def shortlists(counts):
    """Each task's share, and how many kernels are built for it."""
    workloads = [each.variants[0].workloads[0] for each in counts]
    searches = {each: WorkloadSearch(each, True, config.current(), device_for(90)) for each in workloads}
    shares = effort.shares(counts, searches)
    effort.shorten_shortlists(shares, searches)
    return [*shares.values()], [len(search.next_round()) for search in searches.values()]


def test_a_graph_with_few_gemms_keeps_whole_shortlists():
    shares, lengths = shortlists({task(m=8192, n=8192, k=4096): 4, task(m=16, n=512): 1})
    assert lengths == [6, 6]
    assert [*map(effort.is_minor, shares)] == [False, True]


@pytest.mark.parametrize(("count", "builds"), [(20, 54), (40, 80)])
def test_a_graph_with_many_spends_its_builds_on_those_that_take_longest(count, builds):
    draw = random.Random(count)
    shares, lengths = shortlists(
        {task(m=m, n=4096, k=4096): draw.randint(1, 8) for m in draw.sample(range(8, 9000), count)}
    )
    in_order = [length for _, length in sorted(zip(shares, lengths, strict=True))]
    assert (sum(lengths), in_order[0], sum(shares)) == (builds, 2, pytest.approx(1))
    assert in_order == sorted(in_order)


def test_long_calls_are_built_first_and_then_long_epilogues():
    huge = {"m": 8192, "n": 65536, "k": 2048}
    workloads = [workload(op=None, **huge), workload(**huge), workload(), workload(op=None)]
    searches = [WorkloadSearch(each, True, config.current(), device_for(90)) for each in workloads]
    assert effort.in_order(searches[::-1]) == searches
