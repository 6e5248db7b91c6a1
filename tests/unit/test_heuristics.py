"""The rankers."""

import random
import sys

import pytest

from cutlass_backend import config
from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.kernels.ranking import rank
from cutlass_backend.kernels.spec import Device, Schedule, Tiling
from tests.support.tuning import workload

H200 = Device("NVIDIA H200", 90, 132)


def shortlist(each, device=H200, **options):
    return [c.spec.tiling for c in WorkloadSearch(each, True, config.current(**options), device).next_round()]


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32])
def test_nvmatmulheuristics_orders_our_tilings_by_the_real_sizes(dtype, caplog):
    pytest.importorskip("nvMatmulHeuristics")
    large, few_rows = workload(8192, 4096, 1024, dtype=dtype), workload(48, 5120, 5120, dtype=dtype)
    theirs, ours = (shortlist(large, max_candidates="all", ranker=name) for name in ("nvmatmulheuristics", "model"))
    assert (set(theirs), len(ours) > 20) == (set(ours), True)
    assert theirs != ours
    small = shortlist(few_rows, ranker="nvmatmulheuristics")[0]
    assert small.tile_m * small.tile_n < 128 * 128 <= theirs[0].tile_m * theirs[0].tile_n
    assert caplog.text == ""


def test_our_own_model_stands_in_with_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nvMatmulHeuristics", None)
    for each in (workload(8192, 4096, 1024), workload()):
        assert shortlist(each, ranker="nvmatmulheuristics") == shortlist(each)
    assert ["pip install" in record.message for record in caplog.records] == [True]


def test_another_version_is_refused(tmp_path, monkeypatch, caplog):
    from cutlass_backend.autotune import heuristics
    from cutlass_backend.process import Keeper

    (tmp_path / "nvMatmulHeuristics.py").touch()
    (tmp_path / "nvidia_matmul_heuristics-0.2.0.dist-info").mkdir()
    (tmp_path / "nvidia_matmul_heuristics-0.2.0.dist-info/METADATA").write_text("Version: 0.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(heuristics, "_workers", Keeper(idle_seconds=1))
    assert shortlist(workload(), ranker="nvmatmulheuristics") == shortlist(workload())
    assert ["is 0.2.0" in record.message for record in caplog.records] == [True]


def test_a_ranking_keeps_every_tiling_and_clear_leads():
    rng = random.Random(0)
    tilings = [Tiling(schedule, 128, n, cluster) for schedule in Schedule for n in (64, 128) for cluster in (1, 2)]
    for _ in range(20):
        rng.shuffle(tilings)
        assert rank({tiling: 1.2**place for place, tiling in enumerate(tilings)}) == tilings
    twin, other = Tiling(Schedule.PING_PONG, 128, 64, 2), Tiling(Schedule.PING_PONG, 128, 96)
    assert rank({Tiling(Schedule.PING_PONG, 128, 64): 1, twin: 1, other: 1.01})[1:] == [other, twin]
