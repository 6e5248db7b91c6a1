"""Who competes for a GEMM: cuBLASLt, the backup variant and the families, around a fake GPU."""

import sys
from dataclasses import replace

import pytest

from cutlass_backend import config
from cutlass_backend.autotune import cublaslt as contender
from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.task import Overhead, Task, Variant
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.reporting import Entry, Report
from cutlass_backend.runtime import cublaslt
from tests.support import fake_cublaslt
from tests.support.tuning import NO_OVERHEAD, FakeGpu, decide, inject, screened, task, winner, workload

pytestmark = pytest.mark.usefixtures("fake_gpu")

SMALL = {"m": 64, "n": 64, "k": 64}
ALL = {"contenders": "lean cublaslt inductor", "max_candidates": 1}


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(contender, "_host_microseconds", lambda _: 10)
    return fake_cublaslt.install(monkeypatch, FakeGpu().device)


def with_backup(*regular):
    variants = [Variant(f"variant {index}", (each,), NO_OVERHEAD) for index, each in enumerate(regular)]
    return Task((*variants, Variant("plain", (workload(op=None, **SMALL),), (Overhead(10**6),), True)), NO_OVERHEAD)


def test_cublaslt_competes_under_max_autotune_or_where_no_family_has_a_kernel(library):
    assert ("lean" in winner(decide(task(**SMALL), **ALL)), library.calls) == (True, [])
    decision = decide(task(dynamic=True, **SMALL), max_autotune=True, **ALL)
    assert (winner(decision), decision.choices[0].algorithm.rank, decision.speedup) == ("cublaslt", 1, 10)
    assert decide(task(dynamic=True, **SMALL), max_autotune=True, frozen=True, **ALL) == decision
    entry = Entry("here", "mm", "bfloat16", None, None, winner(decision), trials=decision.trials)
    assert [trial.contender.split("_")[0] for trial in entry.finalists] == ["cublaslt", "cutlass", "inductor"]
    assert "1 on cuBLASLt" in str(Report((entry,)))
    for dtype in (DType.F64, DType.C64):
        assert winner(decide(task(op=None, dtype=dtype, **SMALL), **ALL)) == "cublaslt"
    assert len(screened()) == 2


@pytest.mark.parametrize(("cuda_graphs", "expected"), [(False, None), (True, "cublaslt")])
def test_its_host_time_counts_without_cuda_graphs(library, monkeypatch, cuda_graphs, expected):
    monkeypatch.setattr(contender, "_host_microseconds", lambda _: 75)
    each = replace(task(**SMALL), cuda_graphs=cuda_graphs)
    assert winner(decide(each, inductor=60, contenders="cublaslt inductor")) == expected


def test_it_must_keep_nan_and_leaves_the_rest_to_its_plain_gemm(library):
    library.drops_nan = True
    decision = decide(with_backup(workload(**SMALL), workload(op="neg", **SMALL)), contenders="cublaslt inductor")
    assert (decision.variant, winner(decision)) == (2, "cublaslt")
    assert [trial.failure for trial in decision.trials if trial.failure] == ["its activation does not keep NaN"]


@pytest.mark.parametrize(("contenders", "warned"), [("cublaslt inductor", True), ("lean cublaslt inductor", False)])
def test_without_nvmath_only_those_who_asked_for_it_are_warned(monkeypatch, caplog, contenders, warned):
    cublaslt.bindings.cache_clear()
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    decision = decide(task(op=None, dtype=DType.F64), contenders=contenders)
    assert ("pip install" in decision.reason, decision.cacheable, bool(caplog.text)) == (True, not warned, warned)


def test_the_backup_is_tuned_only_if_no_other_kernel_exists_or_survives():
    assert (decide(with_backup(workload(**SMALL)), max_candidates=1).variant, len(screened())) == (0, 1)
    unaligned = workload(64, 64, 63)
    assert (decide(with_backup(unaligned), max_candidates=1).variant, len(screened())) == (1, 2)
    inject({"relu": "wrong result"})
    assert (decide(with_backup(workload(128, 64, 64)), max_candidates=1).variant, len(screened())) == (1, 4)


def test_variants_of_several_forms_are_compared_at_the_sizes_of_the_first():
    one = workload(**SMALL)
    fusion = replace(one.fusion, product=replace(one.fusion.product, form=Form.SIBLINGS, parts=2))
    siblings = replace(one, fusion=replace(fusion, outputs=fusion.outputs * 2), layouts=one.layouts * 2)
    each = Task((Variant("both", (siblings,), NO_OVERHEAD), Variant("one", (one,), (Overhead(10**8),))), NO_OVERHEAD)
    won, lost = decide(replace(each, dynamic=True), max_candidates=1), decide(each, inductor=1, max_candidates=1)
    assert (won.variant, won.pointwise.spec.problem.product) == (0, one.fusion.product)
    assert {(trial.variant, trial.sizes.n) for trial in won.trials} == {("both", 128), ("one", 128), ("", 128)}
    assert (lost.variant, lost.choices, lost.cacheable, "Inductor" in lost.reason) == (None, (), True, True)
    assert decide(each, frozen=True, max_candidates=1) == lost


@pytest.mark.parametrize(
    ("options", "k", "working", "tried"),
    [
        ({"max_autotune": True}, 256, "lean collective sm80", "lean collective"),
        ({"max_autotune": True}, 256, "sm80", "lean collective sm80"),
        ({"max_autotune": True}, 255, "sm80", "sm80"),
        ({"deny_kernels": "lean"}, 256, "collective sm80", "sm80"),
        ({"deny_kernels": "lean"}, 256, "collective", "sm80 collective"),
        ({"deny_kernels": "lean", "max_autotune": True}, 256, "collective sm80", "collective"),
        ({"contenders": "collective sm80"}, 256, "collective sm80", "collective"),
    ],
)
def test_the_order_of_the_families(options, k, working, tried):
    search, families = WorkloadSearch(workload(k=k), True, config.current(**options), FakeGpu().device), []
    while candidates := search.next_round():
        families.append(candidates[0].spec.family)
        candidates[0].times = {TileOrder(): 1} if families[-1] in working else {}
    assert families == tried.split()
