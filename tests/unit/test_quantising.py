"""How Inductor's kernels quantise the operands of an FP8 GEMM."""

import pytest
import torch

from cutlass_backend.inductor.lower import quantising
from tests.support import cpu
from tests.support.cases import r
from tests.support.quantised import BF16, E4M3, by_amax, weights_gradient


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(quantising, "_LEAST_BYTES", 1024)
    monkeypatch.setattr(quantising, "_MANY_COLUMNS", 48)
    monkeypatch.setattr(quantising, "_PIECE_ROWS", 16)


def stored(fusion_pass):
    """For each tensor that Inductor is made to store, whether its kernel does nothing else."""
    (graph,) = fusion_pass.graphs
    return sorted(node.args[1] for node in graph.find_nodes(op="call_function", target=quantising._OP))


@pytest.mark.parametrize(("dynamic", "amaxes"), [(False, 3), (True, 2)])
def test_a_transposed_operand_has_a_kernel_of_its_own(dynamic, amaxes):
    compiled, fusion_pass = cpu.compiled(weights_gradient)
    untouched, _ = cpu.compiled(lambda *arguments: weights_gradient(*arguments), codegen=False, epilogue_fusion=False)
    for rows in (128, 80)[: 1 + dynamic]:
        dy, x = r(rows, 32), r(rows, 64)
        x[5, 7] = torch.nan
        for each in (dy, x) * dynamic:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        torch.testing.assert_close(compiled(dy, x), untouched(dy, x), equal_nan=True)
    assert stored(fusion_pass) == [False, False, True, True]
    assert fusion_pass.leftovers.count("amax") == amaxes  # x has many columns, so its amax is taken in pieces


def _times(a, w):
    one = torch.ones(())
    return torch._scaled_mm(a, w.to(E4M3).T, one, one, out_dtype=BF16)


NEAR_MISSES = {
    "not transposed": (lambda x, w: _times(by_amax(x, 1)[0], w), [False]),
    "one scale": (lambda x, w: _times((x / x.abs().amax()).to(E4M3).T.contiguous(), w), []),
    "given scales": (lambda x, w: _times((x * w[:1]).to(E4M3).T.contiguous(), w), []),
    "no operand": (lambda x, w: (by_amax(x, 0)[0].T.contiguous().float(), x @ w.T), []),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_kernel(name):
    function, expected = NEAR_MISSES[name]
    module, fusion_pass = cpu.rewritten(function, arguments := (r(64, 64), r(32, 64)))
    torch.testing.assert_close(module(*arguments), function(*arguments))
    assert stored(fusion_pass) == expected
