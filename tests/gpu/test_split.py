"""Split-K and stream-K on data whose sums round, so that any change of order would show."""

import functools

import pytest
import torch

from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.kernels import lean
from cutlass_backend.kernels.spec import STREAM_K, KernelSpec, Schedule, TileOrder, Tiling
from tests.support.cases import r
from tests.support.gpu import loaded
from tests.support.numerics import assert_as_accurate
from tests.support.tuning import workload

TILINGS = [
    Tiling(Schedule.PING_PONG, 128, 128, 2, 1, splits_k=True),
    Tiling(Schedule.COOPERATIVE, 128, 32, splits_k=True),
]

each_split = pytest.mark.parametrize("splits", [STREAM_K, 2, 5])
each_tiling = pytest.mark.parametrize("tiling", TILINGS, ids=str)


def prepared(tiling, splits, m=1100, n=2200, k=4104):
    each = workload(m, n, k)
    geometry = geometry_of(each)
    spec = KernelSpec("lean", lean.FAMILY.accept(classify(each.fusion, geometry), 90), tiling, fast_math=True)
    launch = loaded(spec).bind(each.fusion, geometry, TileOrder(splits=splits))
    a, b = r(m, k), r(n, k).T

    def run(out):
        launch([a.data_ptr(), b.data_ptr(), out.data_ptr()])

    first = a.new_empty(m, n)
    run(first)
    assert_as_accurate(first, (a @ b).relu(), (a.double() @ b.double()).relu())
    return run, first


def differences(outputs, expected):
    return sum(output.ne(expected).sum().item() for output in outputs)


@each_split
@each_tiling
def test_a_dirty_workspace_changes_no_bit(tiling, splits):
    run, expected = prepared(tiling, splits)
    outputs = [torch.full_like(expected, torch.nan) for _ in range(4)]
    torch.cuda.empty_cache()
    for output, (low, high) in zip(outputs, ((0, 1), (255, 256), (1, 2), (0, 256)), strict=True):
        torch.randint(low, high, (2**27,), dtype=torch.uint8, device="cuda")  # the allocator hands this out next
        run(output)
    assert differences(outputs, expected) == 0


@each_split
@each_tiling
def test_two_streams_and_a_graph_at_once(tiling, splits):
    run, expected = prepared(tiling, splits)
    outputs = [torch.full_like(expected, torch.nan) for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(outputs[2])
    work = [functools.partial(run, outputs[0]), functools.partial(run, outputs[1]), graph.replay]
    streams = [torch.cuda.Stream() for _ in work]
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, step in zip(streams, work, strict=True):
            with torch.cuda.stream(stream):
                step()
    torch.cuda.synchronize()
    assert differences(outputs, expected) == 0


def test_the_workspace_is_sized_for_the_call():
    def peak(m, n):
        run, out = prepared(TILINGS[1], 4, m, n)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(out)
        return torch.cuda.max_memory_allocated() - before

    pieces = 4 * 128 * 32 * 4  # bytes, for one tile
    assert pieces < peak(128, 32) <= pieces + 512
    assert 10 * pieces < peak(256, 160) <= 10 * pieces + 1536
