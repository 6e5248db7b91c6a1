"""An RMSNorm between two GEMMs."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.inductor import row_scales
from cutlass_backend.inductor.trace import trace
from tests.support import cpu
from tests.support.forms import normed, normed_arguments, spelled_out_norm
from tests.support.numerics import assert_right


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(row_scales, "_FEWEST_ELEMENTS", 0)


def torchs_norm(x, gain):
    return F.rms_norm(x, x.shape[-1:], gain, 1e-6)


@pytest.mark.parametrize("norm", [spelled_out_norm, torchs_norm])
@pytest.mark.parametrize("scale", [1, 1e-3, 1e6])
def test_the_norm_has_no_pass_of_its_own(norm, scale):
    x, w, residual, *others = normed_arguments(48)
    arguments = (x * scale, w, residual * scale, *others)
    compiled, fusion_pass = cpu.compiled(normed(norm), codegen=False)
    assert_right(normed(norm), compiled, arguments)
    assert [[bool(out.reduction) for out in each.outputs] for each in fusion_pass.fusions] == [[0, 0, 1], [0]]
    assert {"mul", "mean"}.isdisjoint(fusion_pass.leftovers)


def ops_of(module):
    return [(node.target, [x.target for x in node.all_input_nodes]) for node in module.graph.nodes]


def test_it_goes_back_if_a_gemm_stays_with_inductor():
    function, arguments = normed(spelled_out_norm), normed_arguments(48)
    module, _ = cpu.rewritten(function, arguments, min_gemm_size=2**40)
    assert ops_of(module) == ops_of(trace(function, arguments))


@pytest.mark.parametrize(
    ("after", "dtype"),
    [
        (lambda y, w: F.linear(y, w), torch.float16),
        (lambda y, w: (y, F.linear(y, w)), torch.bfloat16),
        (lambda y, w: F.linear(y.relu(), w), torch.bfloat16),
        (lambda y, w: F.linear(y + 1, w), torch.bfloat16),
        (lambda y, w: F.linear(y, w, w.sum(1)), torch.bfloat16),
        (lambda y, w: w @ y.flatten(0, 1).T, torch.bfloat16),
        (lambda y, w: y.reshape(24, -1) @ torch.cat([w, w], 1).T, torch.bfloat16),
        (lambda y, w: F.linear(y, w.repeat(3, 1)), torch.bfloat16),
    ],
    ids=["fp16", "kept", "activation", "shift", "bias", "second operand", "two rows in one", "vocabulary"],
)
def test_what_does_not_commute_stays(after, dtype):
    def function(x, w, residual, gain, up, _):
        return after(spelled_out_norm(F.linear(x, w) + residual, gain), up)

    assert row_scales.move_all(trace(function, [x.to(dtype) for x in normed_arguments(48)]).graph) == []
