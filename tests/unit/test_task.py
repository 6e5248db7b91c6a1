"""A decision is reused only for the task, the options and the machine that it was made for."""

import dataclasses
import json
from dataclasses import replace

import pytest
import torch

from cutlass_backend import config, serial
from cutlass_backend.autotune import task as task_module
from cutlass_backend.autotune.task import Decision, Overhead
from cutlass_backend.kernels.spec import Device
from tests.support.tuning import task, workload

H100 = Device("H100", 90, 132)
TASK = task()

OTHER_DEVICES = {"name": "H200", "arch": 89, "sm_count": 114}
OTHER_VARIANTS = {"label": "short", "workloads": (workload(m=1024),), "overheads": (Overhead(1),), "backup": True}
OTHER_TASKS = {"variants": TASK.variants * 2, "rival": None, "dynamic": True, "cuda_graphs": True}
OTHER_OPTIONS = {
    "max_autotune": True,
    "contenders": "lean inductor",
    "max_candidates": 2,
    "split_k": False,
    "ranker": "nvmatmulheuristics",
    "allow_kernels": "pingpong",
    "deny_kernels": "pingpong",
    "fast_math": False,
    "optimization_level": 1,
    "line_info": True,
}


def key(each=TASK, device=H100, **options):
    return each.key(config.current(**options), device)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(H100)])
def test_the_key_covers_the_device(name):
    assert key(device=replace(H100, **{name: OTHER_DEVICES[name]})) != key()


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(TASK)])
def test_the_key_covers_the_task(name):
    assert key(replace(TASK, **{name: OTHER_TASKS[name]})) != key()


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(TASK.variants[0])])
def test_the_key_covers_each_variant(name):
    assert key(replace(TASK, variants=(replace(TASK.variants[0], **{name: OTHER_VARIANTS[name]}),))) != key()


@pytest.mark.parametrize("name", OTHER_OPTIONS)
def test_the_key_covers_the_options_that_change_the_search_or_the_code(name):
    assert key(**{name: OTHER_OPTIONS[name]}) != key()


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(torch, "__version__", "9.9.9"), (task_module, "fingerprint", lambda: "edited")]
)
def test_the_key_covers_torch_and_our_own_source(monkeypatch, owner, name, value):
    before = key()
    monkeypatch.setattr(owner, name, value)
    assert key() != before


def test_the_key_is_the_same_on_a_machine_that_only_deploys(tmp_path):
    assert key(task(), frozen=True, cache_dir=tmp_path, cuda_home=tmp_path, compile_threads=1) == key()


def test_a_renamed_field_keeps_its_stored_name():
    text = serial.dumps(Decision(cacheable=False))
    assert (json.loads(text)["lasting"], serial.loads(Decision, text).cacheable) == (False, False)
