"""AOTInductor packages, in a process that has only torch and from a C++ program. torch needs CUDA_HOME to build one."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import cutlass_backend
from tests.support import packages
from tests.support.numerics import assert_as_accurate, assert_ours, assert_right, kernels_run_by
from tests.support.packages.models import Layer, mlp

FORCED = {"min_gemm_size": 0, "contenders": ["lean"], "max_candidates": 1, "shape_padding": False}
BATCHES = (8, 1, 3, 33)

# name: the model, an input's length and width, whether its batch is dynamic, options, and words in its kernels' names
MODELS = {
    "mlp": (mlp, (128, 512), True, {}, ["lean", "normal_cdf"]),
    "static mlp": (mlp, (128, 512), False, {}, ["lean", "normal_cdf"]),
    "layer": (Layer, (128, 512), True, {"tune_sizes": [128, 4096]}, ["gated", "siblings"]),
    "norm": (lambda n: nn.Sequential(nn.Linear(n, n), nn.LayerNorm(n)), (128, 512), False, {}, ["rows"]),
    "sm80": (mlp, (128, 512), True, {"contenders": ["sm80"]}, ["sm80"]),
    "workspace": (lambda width: nn.Linear(width, 256), (16, 8192), True, {"allow_kernels": "splitk"}, ["splitk"]),
}


def package(model, x, dynamic, path, options):
    with torch.no_grad():
        program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim("batch", max=64)},) if dynamic else None)
        settings = cutlass_backend.aoti_configs(**options)
        return torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)


@torch.no_grad()
def check(model, x, y):
    assert_as_accurate(y, model(x), copy.deepcopy(model).double()(x.double()))


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    @functools.cache
    def make(name):
        """The model, its inputs, its package, and what serve_on_gpu.py made of them."""
        build, (length, width), dynamic, options, _ = MODELS[name]
        folder, model = tmp_path_factory.mktemp("package"), build(width).to("cuda", torch.bfloat16).eval()
        inputs = [torch.randn(n, length, width, device="cuda").bfloat16() for n in BATCHES[: None if dynamic else 1]]
        path = package(model, inputs[0], dynamic, folder / "model.pt2", FORCED | options)
        assert all(entry.taken for entry in cutlass_backend.report(clear=True).entries)
        torch.save(inputs, folder / "inputs.pt")
        script = Path(packages.__file__).with_name("serve_on_gpu.py")
        subprocess.run([sys.executable, "-I", script, path, "inputs.pt", "results.pt"], cwd=folder, check=True)
        return model, inputs, path, torch.load(folder / "results.pt")

    return make


@pytest.mark.parametrize("name", MODELS)
def test_a_package_is_right_on_any_stream_and_in_a_cuda_graph(packaged, name):
    model, inputs, _, results = packaged(name)
    for way in ("plain", "side stream", "cuda graph", "unaligned"):
        for x, y in zip(inputs, results[way], strict=True):
            check(model, x, y)
    for names in results["kernels"]:
        ours = " ".join(each for each in names if each.startswith("cutlass_backend_"))
        assert all(word in ours for word in MODELS[name][-1]), names


def test_a_cpp_program_runs_the_mlp(packaged, tmp_path):
    _, inputs, path, results = packaged("mlp")
    program = packages.build_cpp_example(tmp_path, ["torch", "torch_cpu", "torch_cuda", "c10"])
    torch.save(inputs[2], tmp_path / "x.pt")
    subprocess.run([program, path, "x.pt", "y.pt"], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "y.pt"), results["plain"][2].cpu())


def test_packaging_races_inductor(tmp_path):
    model, x = mlp(1024).to("cuda", torch.bfloat16), torch.randn(16, 512, 1024, device="cuda").bfloat16()
    loaded = torch._inductor.aoti_load_package(package(model, x, True, tmp_path / "model.pt2", {"tune_sizes": [8192]}))
    up, down = cutlass_backend.report().entries
    assert up.taken and up.speedup > 1 and down.speedup
    assert_ours(kernels_run_by(loaded, x))
    check(model, x[:3], loaded(x[:3]))


def test_cpp_wrapper_launches_from_cpp_at_any_size(monkeypatch):
    def function(x, w):
        return (x @ w.T).relu()

    monkeypatch.setattr("cutlass_backend.runtime.dispatch.FusedGemm.__call__", lambda *_: pytest.fail("ran in Python"))
    options = FORCED | {"cpp_wrapper": True}
    compiled, w = torch.compile(function, backend="cutlass", options=options), torch.randn(256, 512).cuda().bfloat16()
    for rows in (200, 333, 64):
        x = torch.randn(rows, 512, device="cuda").bfloat16()
        assert_right(function, compiled, (x, w))
        assert_ours(kernels_run_by(compiled, x, w), alone=True)
