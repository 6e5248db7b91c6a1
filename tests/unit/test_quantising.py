"""How Inductor's kernels quantise the operands of an FP8 GEMM."""

import pytest
import torch

from cutlass_backend.inductor.aten import amax_scaling
from cutlass_backend.inductor.lower import quantising
from cutlass_backend.inductor.ops.stored import OP as STORED
from cutlass_backend.inductor.trace import trace
from tests.support import cpu
from tests.support.cases import r
from tests.support.numerics import relative_error
from tests.support.quantised import BF16, E4M3, by_amax, weights_gradient


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(amax_scaling, "_LEAST_BYTES", 1024)
    monkeypatch.setattr(quantising, "_MANY_COLUMNS", 48)
    monkeypatch.setattr(quantising, "_PIECE_ROWS", 16)


def stored(fusion_pass):
    """For each tensor that Inductor is made to store, whether its kernel does nothing else."""
    (graph,) = fusion_pass.graphs
    return sorted(node.args[1] for node in graph.find_nodes(op="call_function", target=STORED))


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


def test_scales_are_stored_on_the_stream_that_applies_them():
    module = trace(weights_gradient, (r(128, 32), r(128, 64)))
    for each in amax_scaling.scalings_in(module.graph.nodes):
        each.scales.meta["custom"], each.scaled.meta["custom"] = {"stream": 1}, {"stream": 2}
    quantising.arrange(module.graph)
    added = module.graph.find_nodes(op="call_function", target=STORED)
    assert [node.meta["custom"] for node in added if not node.args[1]] == [{"stream": 2}] * 2


def _times(a, w):
    one = torch.ones(())
    return torch._scaled_mm(a, w.to(E4M3).T, one, one, out_dtype=BF16)


def _both_ways(dy, w):
    return _times(by_amax(dy, 1)[0], w), _times(by_amax(dy, 0)[0].T.contiguous(), w)


def test_a_matrix_that_is_quantised_both_ways_is_computed_once():
    def function(x, w):
        return _both_ways(x.flip(0) * x, w)

    compiled, fusion_pass = cpu.compiled(function)
    torch.testing.assert_close(compiled(*(arguments := (r(64, 64), r(32, 64)))), function(*arguments))
    assert stored(fusion_pass) == [False, False, False, True]  # the matrix, both scales, and the transposed operand


def test_the_gemm_that_makes_such_a_matrix_stores_it_and_can_take_both_amaxes():
    def function(x, v, gate, w):
        return _both_ways((x @ v) * gate, w)

    options = {"contenders": ["lean"]}
    module, fusion_pass = cpu.rewritten(function, arguments := (*(r(64, 64) for _ in "xvg"), r(32, 64)), **options)
    assert all(relative_error(*pair) < 0.05 for pair in zip(module(*arguments), function(*arguments), strict=True))
    assert [out.reduction and out.reduction.over_rows for out in fusion_pass.fusions[0].outputs] == [None, False, True]
    _, fusion_pass = cpu.rewritten(function, arguments)
    assert "short" not in [variant.label for variant in fusion_pass.plans[0].task.variants]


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
