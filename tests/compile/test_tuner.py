"""The real tuner, compilers, worker protocol and cache, around a fake GPU."""

import json
import logging
import shutil
from dataclasses import replace

import pytest

from cutlass_backend import config
from cutlass_backend.autotune import effort, tuner
from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.task import Overhead, Task, Variant
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import Schedule, TileOrder
from tests.support.tuning import THREE, FakeGpu, decide, inject, screened, task, winner, workload

pytestmark = pytest.mark.usefixtures("fake_gpu")


def cache():
    return Cache(config.cache_dir)


def test_the_fastest_wins_and_is_remembered_even_without_a_compiler(tmp_path, caplog):
    decision = decide(autotune_log=tmp_path / "logs/tuning.jsonl")
    assert "128x32" in winner(decision)
    assert decision.speedup == pytest.approx(500 / 104.196, rel=1e-3)
    lines = [json.loads(line) for line in (tmp_path / "logs/tuning.jsonl").read_text().splitlines()]
    assert len(lines) == len(decision.trials)
    assert (lines[0]["arch"], lines[0]["problem"]["m"], lines[0]["compile_seconds"] > 0) == ("sm_90", 512, True)

    shutil.move(config.cache_dir, tmp_path / "moved")
    assert decide(cache_dir=tmp_path / "moved", cuda_home=tmp_path) == decision
    assert decide(cache_dir=tmp_path / "moved", frozen=True) == decision
    assert (len(screened()), caplog.text) == (3, "")


def test_inductor_keeps_what_it_does_as_fast():
    decision = decide(inductor=104.5)
    assert (decision.variant, decision.cacheable) == (None, True)
    assert "Inductor" in decision.reason
    assert "128x32" in winner(decide(task(rival=None), inductor=1))


def test_overheads_choose_among_variants():
    variants = [Variant(op, (workload(op=op),), (Overhead(size),)) for op, size in (("relu", 50 * 10**6), ("neg", 0))]
    assert decide(Task(tuple(variants), (Overhead(10**6),)), inductor=100, max_candidates=1).variant is None
    assert decide(Task(tuple(variants), (Overhead(10**8),)), inductor=100, max_candidates=1).variant == 1


@pytest.mark.parametrize(
    ("has_fallback", "inductor", "winners"),
    [(True, (50, 150), [False, True]), (False, (50, 150), []), (False, (100, 150), [True, True])],
)
def test_a_loss_at_one_size_counts_only_if_that_size_has_no_fast_fallback(has_fallback, inductor, winners, monkeypatch):
    """Our kernel takes 104 microseconds at both sizes."""
    monkeypatch.setattr(Fusion, "has_fast_fallback", has_fallback)
    free = (Overhead(), Overhead())
    each = Task((Variant("whole", (workload(m=256), workload(m=512)), free),), free, dynamic=True)
    decisions = tuner.decide({each: lambda size: lambda _: inductor[size]}, config.current(**THREE), FakeGpu())
    assert [bool(choice.winner) for choice in decisions[each].choices] == winners


def test_one_worker_serves_all_tasks_and_dynamic_ones_get_a_pointwise_kernel():
    tasks = [task(m=512, rival=None), task(m=1024, rival=None, dynamic=True)]
    decisions = tuner.decide(dict.fromkeys(tasks), config.current(**THREE), FakeGpu())
    assert [bool(decisions[each].pointwise) for each in tasks] == [False, True]
    assert (len(screened()), len({line["pid"] for line in screened()})) == (6, 1)
    assert len(cache().keys(Kind.BINARY)) == 3 + 2  # and the launcher


def test_a_task_gets_no_more_effort_because_the_rest_of_its_graph_is_decided(monkeypatch):
    """A graph is planned again after a change is withdrawn, and then has only a few new tasks."""
    monkeypatch.setattr(effort, "_BUILD_SECONDS", 6)
    large, small = task(m=8192, rival=None), task(m=256, rival=None)
    for graph in ([large], [large, small]):
        tuner.decide(dict.fromkeys(graph), config.current(**THREE), FakeGpu())
    assert len(screened()) == 3 + 2


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "SIGSEGV"), ("hang", "timed out"), ("wrong result", "wrong result")]
)
def test_a_bad_candidate_is_dropped_and_leaves_a_reproducer(fault, message, caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")
    inject({"128x32": fault})
    decision = decide(autotune_timeout=3)
    assert "128x64" in winner(decision)
    assert [message in trial.failure for trial in decision.trials if trial.failure] == [True]
    (source,) = cache().root.glob("standalone/*128x32*.cu")
    assert f"'{source}' -o" in caplog.text.split("To reproduce it:")[1]


@pytest.mark.parametrize(("fault", "cacheable"), [("out of memory", False), ("crash", False), ("wrong result", True)])
def test_only_a_repeatable_failure_is_remembered(fault, cacheable):
    inject({"lean": fault})
    decision = decide(max_candidates=1)
    assert (decision.variant, decision.cacheable) == (None, cacheable)
    inject({})
    assert (decide(max_candidates=1).variant is None) == cacheable


@pytest.mark.parametrize(
    ("options", "advice"), [({"cuda_home": "/nowhere"}, "pip install"), ({"cache_dir": "/dev/null/x"}, "cache_dir")]
)
def test_what_is_missing_gets_one_warning(options, advice, caplog):
    decisions = [decide(task(m=m), **options) for m in (512, 1024)]
    assert [(decision.variant, decision.cacheable) for decision in decisions] == [(None, False)] * 2
    assert [advice in record.message for record in caplog.records if record.name == "cutlass_backend"] == [True]


def test_frozen_never_tunes():
    assert "frozen" in decide(frozen=True).reason
    assert (screened(), cache().keys(Kind.BINARY)) == ([], [])


def test_damage_and_deletion_are_repaired():
    first = decide(max_candidates=1)
    binary = cache().path(Kind.BINARY, first.choices[0].binary.key)
    binary.write_bytes(binary.read_bytes()[:1000])
    assert decide(max_candidates=1, cuda_home="/nowhere").variant is None
    assert (decide(max_candidates=1), len(screened())) == (first, 1)
    assert cache().read(Kind.BINARY, binary.name)

    cache().path(Kind.DECISION, *cache().keys(Kind.DECISION)).write_text('{"variant": 0')
    assert (winner(decide(max_candidates=1)), len(screened())) == (winner(first), 2)
    shutil.rmtree(config.cache_dir)
    assert (winner(decide(max_candidates=1)), len(screened())) == (winner(first), 3)


@pytest.mark.parametrize(
    ("max_autotune", "lean_works", "competes"), [(False, True, False), (False, False, True), (True, True, True)]
)
def test_when_collective_competes(max_autotune, lean_works, competes):
    options = config.current(max_autotune=max_autotune, max_candidates="all")
    search = WorkloadSearch(workload(), True, options, FakeGpu().device)
    favourite = replace(search.next_round()[0].spec.tiling, schedule=Schedule.COOPERATIVE, tile_m=256, tile_n=128)
    for candidate in search.candidates if lean_works else ():
        candidate.times = {TileOrder(): 1 if candidate.spec.tiling == favourite else 2}
    second = search.next_round()
    assert {candidate.spec.family for candidate in second} == ({"collective"} if competes else set())
    assert not (competes and lean_works) or second[0].spec.tiling == favourite
