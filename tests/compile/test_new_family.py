"""A family that is registered from outside is planned, built, screened and raced, with no other change."""

import pytest
import torch.nn.functional as F

from cutlass_backend import config, kernels, options
from cutlass_backend.autotune import tuner
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import classify, geometry_of
from tests.support import cpu, samples
from tests.support.cases import r
from tests.support.toy import Toy
from tests.support.tuning import FakeGpu, screened, winner


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(options, "_families", [*options._families])
    kernels.register(Toy())
    yield
    del kernels.FAMILIES["toy"]


def gate(x, w, v):
    return F.silu(x @ w) * (x @ v)


def test_it_is_planned_within_what_it_declares_and_raced(fake_gpu):
    _, fusion_pass = cpu.rewritten(gate, (r(64, 32), r(32, 48), r(32, 48)), contenders="toy inductor")
    assert [fusion.product.parts for fusion in fusion_pass.fusions] == [1, 1]  # it declares no gated form

    task = fusion_pass.plans[-1].task
    decision = tuner.decide({task: lambda size: lambda tensors: 500}, fusion_pass.options, FakeGpu())[task]
    assert winner(decision).startswith("cutlass_backend_toy_bf16_tt_8x8")
    assert {trial.contender.split("_")[-1] == "inductor" for trial in decision.trials if trial.final} == {True, False}
    assert [line["name"].split()[0] for line in screened()] == ["toy", "toy"]


def test_it_competes_by_default_and_before_the_last_resort():
    assert "toy" in config.current().contenders
    assert list(kernels.FAMILIES)[-2:] == ["toy", "sm80"]


@pytest.mark.parametrize(("kind", "reason"), [("gated", "gated form"), ("reductions", "no reductions")])
def test_it_refuses_what_it_has_not_declared(kind, reason):
    _, workload, _ = samples.KINDS[kind]
    with pytest.raises(UnsupportedError, match=reason):
        kernels.FAMILIES["toy"].accept(classify(workload.fusion, geometry_of(workload)), 90)
