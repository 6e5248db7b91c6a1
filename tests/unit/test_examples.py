"""The examples at their small sizes. The pass takes every GEMM that it can, and graphs are interpreted."""

import importlib.util
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx as compiler
from torch._inductor.codecache import AotCodeCompiler

from cutlass_backend import config
from cutlass_backend.inductor.single import plan_whole
from cutlass_backend.inductor.trace import trace
from tests.support import cpu, packages
from tests.support.cases import r
from tests.support.takeover import take_every_gemm

for package in ("accelerate", "peft", "torchao", "transformers"):
    if not importlib.util.find_spec(package):
        pytest.skip("needs the `examples` extra", allow_module_level=True)

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns an example's variables, and for each graph the fusions that replaced its GEMMs."""
    graphs = take_every_gemm(monkeypatch)
    stock = compiler.compile_fx
    monkeypatch.setattr(
        compiler, "compile_fx", lambda *given, **named: stock(*given, **{"inner_compile": cpu._without_codegen} | named)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)

    def call(name):
        with config.patch(min_gemm_size=0), mock.patch.dict(os.environ):  # Trainer sets variables
            variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert list(tmp_path.iterdir()) == []
        return variables, [[plan.layouts[0].fusion for plan in plans if plan.task] for plans in graphs if plans]

    return call


def test_aoti_package(monkeypatch):
    """It stops where Inductor would compile the package. tests/compile/test_packages.py goes on from there."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with config.patch(min_gemm_size=0), packages.tuner(packages.unbuilt), pytest.raises(packages.Generated) as source:
        monkeypatch.setattr(AotCodeCompiler, "compile", packages.stop_compiling)
        runpy.run_path(str(EXAMPLES / "aoti_package.py"), run_name="__main__")
    assert source.value.args[0].count("invocation.launch(") == 2


def test_finetune(run):
    variables, (forward, backward) = run("finetune.py")
    assert (len(forward) >= 7, len(backward) >= 7) == (True, True)
    assert variables["losses"][-1] < variables["losses"][0]


def test_generate(run):
    variables, (step,) = run("generate.py")
    eager = variables["model"](variables["tokens"][:, :-1]).logits[:, 7:]
    chosen = eager.gather(2, variables["tokens"][:, 8:, None])[..., 0]
    assert (len(step) >= 5, chosen.shape) == (True, (2, 16))
    torch.testing.assert_close(chosen, eager.amax(2), atol=0.02, rtol=0)


def test_mixture_of_experts(run):
    variables, (model,) = run("mixture_of_experts.py")
    assert (len(model) >= 4, variables["error"] < 0.02) == (True, True)


def test_quantised(run):
    variables, (model,) = run("quantised.py")
    assert [str(fusion.product) for fusion in model] == ["bf16xi8"] * 2
    assert variables["error"] < 0.02


def test_the_standalone_kernel_fuses_whole_and_asks_for_a_gpu(run):
    layer = runpy.run_path(str(EXAMPLES / "standalone_kernel.py"))["layer"]
    module = trace(layer, (r(16, 16), r(32, 16), r(32)))
    assert "normal_cdf" in str(plan_whole(module, config.current(min_gemm_size=0), True).layouts[0].fusion.epilogue)
    with pytest.raises(SystemExit, match="needs a GPU"):
        run("standalone_kernel.py")
