"""The benchmarks need a GPU. These tests keep their plumbing, and their one hook on the tuner, in working order."""

import contextlib
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

from cutlass_backend.autotune.measure.gpu import Gpu
from tests.support import cpu, quantised

BENCHMARKS = Path(__file__).parents[2] / "scripts/benchmarks"


def is_free(path):
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(path, blocking=False):
        return True
    return False


def test_the_tuner_takes_the_benchmarks_lock(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    lock = importlib.import_module("gpu_lock").GpuLock(tmp_path / "lock")
    with lock.around_inductor(), lock.around_our_tuner():
        with Gpu.exclusive(None), lock.held():
            assert not is_free(tmp_path / "lock")
        assert is_free(tmp_path / "lock")


def test_a_suite_holds_the_lock_except_while_it_compiles(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    gpu_lock, free = importlib.import_module("gpu_lock"), []
    monkeypatch.setattr(gpu_lock, "load_cuda_libraries", lambda _: None)
    monkeypatch.setattr(gpu_lock, "lock_path", lambda: tmp_path / "lock")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def look(*_):
        free.append(is_free(tmp_path / "lock"))

    compiled = torch.compile(lambda x: x @ x, options={"post_grad_custom_post_pass": look})
    with gpu_lock.taking_turns():
        y = compiled(torch.ones(2, 2, requires_grad=True))
        look()
        y.sum().backward()
        look()
    assert free == [True, False, True, False]


def test_the_real_suite_measures_a_tiny_model(tmp_path):
    options = ["--tiny", "--cold-only", "--contenders", "eager", "aot_eager", "--json", tmp_path / "real.json"]
    subprocess.run([sys.executable, BENCHMARKS, "real", "bert_train", *options], check=True)
    rows = json.loads((tmp_path / "real.json").read_text())["rows"]
    assert rows["bert_train"]["speedup"] > 0
    assert rows["bert_train"]["profile"]["aot_eager"]["kernels"]
    assert rows["bert_no_dropout"]["error_ratio"] == pytest.approx(1, abs=0.2)


@pytest.fixture
def suite(monkeypatch):
    """Imports one, and makes its turns short."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    sustained = importlib.import_module("sustained")
    monkeypatch.setattr(sustained, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(sustained, "under_load", functools.partial(sustained.under_load, turn_seconds=0))
    return importlib.import_module


def test_the_experts_suite_measures_a_tiny_block(suite):
    row = suite("experts").measure((16, 32, 16, 4, 2), True, ["eager"], device="cpu")
    assert 0 < row["error"]["eager"] < 0.02
    assert row["share_of_bmm_rate"]["eager"] > 0


def test_the_loss_suite_measures_a_tiny_head(suite):
    row = suite("loss").measure((24, 50, 16), ["eager"], device="cpu")
    assert 0 < row["error"]["eager"] < 0.02
    assert row["time_over_cublas"]["eager"] > 0


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4", "block_fp8"])
def test_the_quantised_suites_reference_is_what_its_op_computes(suite, kind, monkeypatch):
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", _packed)
    function, arguments, (x, w) = suite("quantised").KINDS[kind][0](32, 256, 512, "cpu")
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert (module(*arguments) - x @ w.T).norm() < 0.01 * (x @ w.T).norm()
    assert (len(fusion_pass.fusions), fusion_pass.leftovers) == (1, [])


def _packed(data, _inner_tiles):
    return quantised.packed(torch.stack((data >> 4, data & 15), -1).flatten(1).long())
