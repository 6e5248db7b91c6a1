"""The benchmarks need a GPU. These tests keep their plumbing, and their one hook on the tuner, in working order."""

import fcntl
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cutlass_backend.autotune.measure.gpu import Gpu
from tests.support import cpu, quantised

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


@pytest.mark.parametrize("kind", ["int8", "int4", "block_fp8"])
def test_the_quantised_suites_reference_is_what_its_op_computes(suite, kind, monkeypatch):
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", _packed)
    function, arguments, (x, w) = suite("quantised").KINDS[kind](32, 256, 512, "cpu")
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert (module(*arguments) - x @ w.T).norm() < 0.01 * (x @ w.T).norm()
    assert (len(fusion_pass.fusions), fusion_pass.leftovers) == (1, [])


def _packed(data, _inner_tiles):
    return quantised.packed(torch.stack((data >> 4, data & 15), -1).flatten(1).long())
