"""What one machine tuned serves another: Inductor's cache, torch's artifacts, archives, `frozen`, and progress."""

import base64
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from cutlass_backend import config
from cutlass_backend.autotune import head_start
from cutlass_backend.autotune.measure import gpu
from cutlass_backend.autotune.task import Decision
from cutlass_backend.cli import main
from cutlass_backend.errors import FrozenError
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.jit import artifacts, folders, housekeeping
from cutlass_backend.jit.cache import Cache, Kind, pack
from cutlass_backend.process import Keeper
from cutlass_backend.runtime.program import Program, binary_keys, decode
from tests.support import tuning
from tests.support.served import OPTIONS, arguments, layer, on_the_fake_gpu, serve
from tests.support.tuning import FakeGpu, inject, screened

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"cuda_home": "/nowhere"}


def bare(x, w):
    """Where this is left to Inductor, it needs no C++ compiler, which saves seconds."""
    return x @ w.T


def move_to(folder, patch):
    """From here on, the process has the empty caches of a new machine."""
    (folder / "gpu").mkdir(parents=True)
    patch.setenv("FAKE_GPU", str(folder / "gpu"))
    patch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(folder / "ours é"))
    patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    patch.setattr(gpu, "_workers", Keeper(idle_seconds=1))
    patch.setattr(folders, "_used", {})
    CacheArtifactManager.clear()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """What a machine leaves that has tuned the layer at 1024 rows, with static shapes and with dynamic ones."""
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        move_to(folder, patch)
        ((winner, cache_dir),) = serve().launched
        assert serve(arguments(dynamic=True)).launched == [(winner, cache_dir)]
        (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
        housekeeping.export(cache(), folder / "kernels.zip")
        serve(function=bare)  # only for its binary
    return SimpleNamespace(winner=winner, folder=folder, cache_dir=cache_dir, archive=folder / "kernels.zip")


@pytest.fixture(autouse=True)
def new_machine(tuned, tmp_path, monkeypatch):
    move_to(tmp_path / "machine", monkeypatch)


@pytest.fixture
def imported(tuned):
    housekeeping.import_(cache(), tuned.archive)


@pytest.fixture
def built(tuned):
    """The binaries without the decisions, so that tuning is quick."""
    shutil.copytree(tuned.cache_dir / "v1/binaries", cache().root / "binaries")


def cache():
    return Cache(config.cache_dir)


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "cutlass_backend"]


def copy_inductors_cache(tuned):
    shutil.copytree(tuned.folder / "inductor", os.environ["TORCHINDUCTOR_CACHE_DIR"], dirs_exist_ok=True)


# Artifacts and archives

ELSEWHERE = """
import sys, torch
assert torch.compiler.load_cache_artifacts(open(sys.argv[1], "rb").read()).inductor_artifacts
assert "cutlass_backend" not in sys.modules
from tests.support.served import FusionPass, arguments, serve
from cutlass_backend import config
options = {"cache_dir": sys.argv[2], "cuda_home": "/nowhere", "compile_threads": 1, "frozen": "strict"}
seen = serve(arguments(1000, dynamic=True), **options)
print(*seen.launched[0], seen.report[0].winner)
print(FusionPass(config.current(**options)).uuid())
"""


def test_artifacts_warm_a_process_that_has_not_imported_us_yet(tuned, tmp_path):
    command = [sys.executable, "-c", ELSEWHERE, tuned.folder / "artifacts", tmp_path / "given"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert ("cutlass_backend:" in done.stderr, screened(), cache().root.exists()) == (False, [], False)
    served = f"{tuned.winner} {tmp_path / 'given'} {tuned.winner}"
    # Inductor's own key depends on which module imported torch first, so only our part of it can be compared.
    assert done.stdout.splitlines() == [served, FusionPass(config.current()).uuid()], done.stderr


def test_artifacts_hold_the_decisions_for_graphs_that_inductor_compiles_again(tuned, monkeypatch):
    torch.compiler.load_cache_artifacts((tuned.folder / "artifacts").read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr("cutlass_backend.jit.pool.warm_up", None)
        head_start.take(config.current(), FakeGpu())
    seen = serve(arguments(1000, dynamic=True), fx_graph_cache=False, **NO_COMPILER)
    assert (seen.passes > 0, seen.launched, screened()) == (True, [(tuned.winner, config.cache_dir)], [])


def test_a_program_names_no_folder_and_finds_its_kernel_without_the_pass(tuned, tmp_path):
    source = Cache(tuned.cache_dir)
    stored = (source.load(Kind.DECISION, key, Decision) for key in source.keys(Kind.DECISION))
    decision = next(each for each in stored if each.pointwise)
    program = Program(tuning.workload().fusion, decision.choices, decision.pointwise, config.current(line_info=True))
    elsewhere = config.current(line_info=True, cache_dir=tmp_path, cuda_home=tmp_path, compile_threads=1)
    text = replace(program, options=elsewhere).encode()
    assert text == program.encode()
    folders._used.clear()
    torch.compiler.load_cache_artifacts((tuned.folder / "artifacts").read_bytes())
    assert decode(text) == program
    assert cache().keys(Kind.BINARY) == sorted({*binary_keys(program.choices, program.pointwise)})


@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("inductor", [500, 1], ids=["won", "lost"])
def test_a_graph_from_inductors_cache_is_saved_with_its_entries(inductor, tmp_path, monkeypatch):
    function = layer if inductor > 1 else bare
    cold = serve(function=function, inductor=inductor)
    CacheArtifactManager.clear()
    assert serve(function=function).passes == 0
    saved, _ = torch.compiler.save_cache_artifacts()
    move_to(tmp_path / "third", monkeypatch)
    torch.compiler.load_cache_artifacts(saved)
    warm = serve(function=function, frozen="strict", **NO_COMPILER)
    assert (warm.passes, warm.report, len(warm.launched)) == (0, cold.report, inductor > 1)
    assert len(cache().keys(Kind.DECISION)) == 1


def artifact(*entries, format=1):
    return {"format": format, "entries": {name: base64.b64encode(content).decode() for name, content in entries}}


GOOD = pack(Kind.BINARY, "a" * 32, b"kernel")
BAD_ARTIFACTS = {
    "climbs out": artifact(GOOD, ("v1/binaries/../../../escaped", GOOD[1])),
    "absolute": artifact(GOOD, ("/v1/binaries/" + "a" * 32, GOOD[1])),
    "unknown folder": artifact(GOOD, ("v1/../" + "a" * 32, GOOD[1])),
    "damaged": artifact(GOOD, ("v1/binaries/" + "b" * 32, GOOD[1])),
    "newer": artifact(GOOD, format=2),
    "not base64": {"format": 1, "entries": {GOOD[0]: 7}},
    "a list": [],
}


@pytest.mark.parametrize("name", BAD_ARTIFACTS)
def test_a_bad_artifact_writes_nothing_and_spoils_no_other(name, tmp_path, caplog):
    CacheArtifactManager.record_artifact("autotune", f"{artifacts.FOLDER}/{'0' * 32}", BAD_ARTIFACTS[name])
    other = artifact(pack(Kind.REPORT, "c" * 32, b"report"))
    CacheArtifactManager.record_artifact("autotune", f"{artifacts.FOLDER}/{'1' * 32}", other)
    torch.compiler.load_cache_artifacts(torch.compiler.save_cache_artifacts()[0])
    before = set(tmp_path.rglob("*"))
    artifacts.receive(cache())
    written = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
    assert written == [cache().path(Kind.REPORT, "c" * 32)]
    assert ["0" * 32 in message for message in warnings(caplog)] == [True]


@pytest.mark.usefixtures("imported")
def test_an_imported_cache_serves_a_copy_of_inductors(tuned, capsys):
    copy_inductors_cache(tuned)
    seen = serve(**NO_COMPILER)
    assert (seen.passes, seen.launched, seen.report[0].winner) == (0, [(tuned.winner, config.cache_dir)], tuned.winner)
    assert (screened(), capsys.readouterr().err) == ([], "")


@pytest.mark.usefixtures("built")
def test_a_backward_graph_finds_its_cache_after_another_model_was_compiled(tuned, tmp_path):
    def step(between=lambda: None):
        torch._dynamo.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        x, w = arguments(grad=True)
        with on_the_fake_gpu() as seen:
            result = torch.compile(bare, backend="cutlass", options=options)(x, w)
            between()
            result.backward(torch.ones_like(result))
        torch.testing.assert_close(w.grad, torch.ones_like(result).T @ x)
        return seen.passes, [folder for _, folder in seen.launched]

    def another_model():
        torch.compile(lambda x: x @ x, backend="cutlass", options={"cache_dir": tmp_path / "other"})(torch.ones(2, 2))

    options = OPTIONS | {"cache_dir": shutil.move(config.cache_dir, tmp_path / "given")}
    assert step(another_model) == (3, [tmp_path / "given"] * 2)
    options |= {"cache_dir": shutil.move(tmp_path / "given", tmp_path / "moved"), **NO_COMPILER}
    assert step(another_model) == (0, [tmp_path / "moved"] * 2)


# When a graph in Inductor's cache is not used


@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("bundled", [False, True], ids=["named", "bundled"])
def test_a_passing_failure_does_not_stay_in_torchs_caches(bundled):
    with torch._functorch.config.patch(bundled_autograd_cache=bundled):
        inject({"lean": "out of memory"})
        assert serve(function=bare).launched == []
        inject({})
        retried, warm = (serve(function=bare) for _ in range(2))
    assert [(seen.passes, len(seen.launched)) for seen in (retried, warm)] == [(1, 1), (0, 1)]


@pytest.mark.usefixtures("built")
def test_a_cache_that_lacks_the_decision_is_filled_though_inductors_is_warm(tuned):
    copy_inductors_cache(tuned)
    assert (serve().passes, len(screened()), len(cache().keys(Kind.DECISION))) == (1, 1, 1)


@pytest.mark.usefixtures("imported")
def test_a_replaced_decision_reaches_the_graph(tuned):
    copy_inductors_cache(tuned)
    for key in cache().keys(Kind.DECISION):
        cache().store(Kind.DECISION, key, replace(cache().load(Kind.DECISION, key, Decision), speedup=9.0))
    assert serve().report[0].speedup == 9.0


# frozen


@pytest.mark.usefixtures("imported")
@pytest.mark.parametrize("rows", [8, 5000])
def test_frozen_uses_the_stored_sizes_whatever_comes_first(tuned, rows, caplog):
    def renamed(tokens, weight):
        return torch.relu(tokens @ weight.T)

    seen = serve(arguments(rows, dynamic=True), renamed, frozen=True, **NO_COMPILER)
    assert (seen.report[0].winner, warnings(caplog), screened()) == (tuned.winner, [], [])
    assert rows < 1000 or seen.launched == [(tuned.winner, config.cache_dir)]


@pytest.mark.usefixtures("imported")
@pytest.mark.parametrize("frozen", [False, "strict"])
def test_cuda_graphs_use_a_decision_that_was_made_without_them(tuned, frozen):
    seen = serve(frozen=frozen, **{"triton.cudagraphs": True})
    assert (seen.launched, screened()) == ([(tuned.winner, config.cache_dir)], [])


@pytest.mark.usefixtures("built")
def test_a_miss_is_told_in_every_run_and_ends_when_the_decision_arrives(tuned, caplog):
    cold, warm = (serve(function=bare, frozen=True) for _ in range(2))
    assert (cold.passes, warm.passes, warm.launched) == (1, 0, [])
    assert ["no decision at all" in message for message in warnings(caplog)] == [True, True]
    with pytest.raises(Exception, match=r"FrozenError: .*no decision at all"):
        serve(function=bare, frozen="strict")
    assert len(serve(function=bare).launched) == len(serve(function=bare, frozen=True).launched) == 1


MISSES = {
    "sizes (512x512x256 there, 1000x512x256 here)": ({"m": 1000}, {}),
    "shapes (static there, dynamic here)": ({"dynamic": True}, {}),
    "epilogue (relu(acc) there, neg(acc) here)": ({"op": "neg"}, {}),
    "fast_math (True there, False here)": ({}, {"fast_math": False}),
    "the ops around the GEMM, or its tensors' types or alignment": ({"rival": None}, {}),
}


@pytest.mark.usefixtures("imported")
def test_a_miss_names_what_differs_from_the_nearest_decision(caplog, monkeypatch):
    tuning.decide(max_candidates=1)
    for difference, (changes, options) in MISSES.items():
        for _ in range(2):
            decision = tuning.decide(tuning.task(**changes), max_candidates=1, frozen=True, **options)
        assert decision.reason.endswith(f"differs in {difference}")
        assert warnings(caplog)[-1].endswith(decision.reason)
    assert "2000x512x256" in tuning.decide(tuning.task(m=2000), max_candidates=1, frozen=True).reason
    assert len(warnings(caplog)) == len(MISSES)
    monkeypatch.setattr(torch, "__version__", "9.9")
    with pytest.raises(FrozenError, match=r"differs in torch \(.* there, 9.9 here\)"):
        tuning.decide(max_candidates=1, frozen="strict")


@pytest.mark.usefixtures("imported")
def test_strict_raises_for_a_kernel_that_is_lost(tuned):
    copy_inductors_cache(tuned)
    shutil.rmtree(cache().root / "binaries")
    with pytest.raises(Exception, match=r"FrozenError: .*/nowhere"):
        serve(frozen="strict", **NO_COMPILER)


# Progress


@pytest.mark.usefixtures("built")
def test_tuning_opens_and_closes_with_a_line_and_the_command_in_it_works(tuned, capsys):
    serve()
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first.startswith("cutlass_backend: tuning 1 GEMM on Fake H100")
    command = re.fullmatch(r"cutlass_backend: took 1 of 1 GEMM, tuned in [\d.]+ s\. .*: cutlass-backend (.*)", last)[1]
    with config.patch(cache_dir="/nowhere"):
        assert not main(shlex.split(command))
    assert "relu(acc)" in capsys.readouterr().out


@pytest.mark.usefixtures("built")
def test_progress_can_be_silenced(capsys, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_PROGRESS", "0")
    monkeypatch.setattr("cutlass_backend.jit.progress._PAUSES", (0.001,))
    assert (len(serve().launched), len(screened()), capsys.readouterr().err) == (1, 1, "")
