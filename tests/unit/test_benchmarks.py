"""The benchmarks need a GPU. These tests keep their plumbing, and their one hook on the tuner, in working order."""

import fcntl
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from cutlass_backend.autotune.measure.gpu import Gpu

BENCHMARKS = Path(__file__).parents[2] / "scripts/benchmarks"


def test_the_tuner_takes_the_benchmarks_lock(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    lock = importlib.import_module("gpu_lock").GpuLock(tmp_path / "lock")
    with lock.around_inductor(), lock.around_our_tuner(), (tmp_path / "lock").open("a") as other:
        with Gpu.exclusive(None), lock.held(), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_real_suite_measures_a_tiny_model(tmp_path):
    options = ["--tiny", "--cold-only", "--contenders", "eager", "aot_eager", "--json", tmp_path / "real.json"]
    subprocess.run([sys.executable, BENCHMARKS, "real", "bert_train", *options], check=True)
    rows = json.loads((tmp_path / "real.json").read_text())["rows"]
    assert rows["bert_train"]["speedup"] > 0
    assert rows["bert_train"]["profile"]["aot_eager"]["kernels"]
    assert rows["bert_no_dropout"]["error_ratio"] == pytest.approx(1, abs=0.2)


def test_the_experts_suite_measures_a_tiny_block(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    sustained = importlib.import_module("sustained")
    monkeypatch.setattr(sustained, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(sustained, "under_load", functools.partial(sustained.under_load, turn_seconds=0))
    row = importlib.import_module("experts").measure((16, 32, 16, 4, 2), True, ["eager"], device="cpu")
    assert 0 < row["error"]["eager"] < 0.02
    assert row["share_of_bmm_rate"]["eager"] > 0
