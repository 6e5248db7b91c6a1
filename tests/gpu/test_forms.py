"""Each operand type, form of product and reduction, end to end, with the kernel that ran."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_backend
from tests.support import forms, in_place, quantised, slices
from tests.support.cases import r
from tests.support.forms import BY_NAME, F32, K, M, N
from tests.support.gpu import forced
from tests.support.numerics import assert_right, kernels_run_by, relative_error

DYNAMIC = ("fp8_rows", "chunked", "summed", "siblings", "row_max", "mean_alone", "loss")
GRAPHED = ("swiglu", "siblings_with_biases", "fp8_amax")


def assert_ran(words, function, arguments, family="lean", alone=False):
    names = kernels_run_by(function, *arguments)
    ours = [name for name in names if name.startswith(f"cutlass_backend_{family}")]
    report = cutlass_backend.report()
    assert [word for word in words if not any(word in name for name in ours)] == [], (names, str(report))
    assert not alone or not any("triton" in name for name in names), names
    assert [trial.failure for entry in report for trial in entry.trials if trial.failure] == []


@pytest.mark.parametrize("case", forms.CASES, ids=lambda case: case.name)
def test_case(case):
    wrap = forms.with_gradients if case.backward else lambda function: function
    compiled, arguments = wrap(forced(case.function)), case.arguments(M)
    eager = (lambda x, w: case.function(x, w.T.contiguous().T)) if case.name == "int8_n_major" else case.function
    assert_right(wrap(eager), compiled, arguments)  # cuBLAS lacks that layout at these sizes
    assert_ran(case.words, compiled, arguments, alone=case.alone)


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_rows(name):
    case, arguments = BY_NAME[name], BY_NAME[name].arguments(M)
    compiled = forced(case.function)
    for argument in arguments:
        for dim in (dim for dim, size in enumerate(argument.shape) if size in (M, M // 2)):
            torch._dynamo.maybe_mark_dynamic(argument, dim)
    assert_right(case.function, compiled, arguments)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (48, 1040):
            assert_right(case.function, compiled, case.arguments(rows))
            assert_ran(case.words, compiled, case.arguments(rows))


@pytest.mark.parametrize("name", GRAPHED)
def test_under_cuda_graphs(name):
    case = BY_NAME[name]
    compiled, skips = forced(case.function, **{"triton.cudagraphs": True}), torch._dynamo.utils.counters["inductor"]
    before = skips["cudagraph_skips"]
    for _ in range(4):
        assert_right(case.function, compiled, case.arguments(M))
    assert_ran(case.words, compiled, case.arguments(M))
    assert skips["cudagraph_skips"] == before


def test_tf32():
    def function(x, w, bias):
        return F.linear(x, w, bias).relu()

    arguments = (r(M, K, dtype=F32), r(N, K, dtype=F32), r(N, dtype=F32))
    torch.set_float32_matmul_precision("high")
    try:
        compiled = forced(function)
        assert relative_error(compiled(*arguments), function(*(x.double() for x in arguments))) < 2**-9
        assert_ran(["lean_f32"], compiled, arguments, alone=True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["int8_weights", "swiglu", "summed", "siblings", "column_min"])
def test_a_race_against_inductor_runs_to_its_end(name):
    case = BY_NAME[name]
    compiled = forced(case.function, contenders=["lean", "inductor"])
    assert_right(case.function, compiled, case.arguments(M))
    for entry in cutlass_backend.report():
        assert "inductor" in {trial.contender for trial in entry.finalists}, entry.reason
        assert [trial.failure for trial in entry.trials if trial.failure] == []


def test_few_rows_race_swapped():
    arguments = (r(8, 1024), r(2048, 1024), r(2048))
    assert_right(F.linear, forced(F.linear, contenders=["lean", "inductor"]), arguments)
    (entry,) = cutlass_backend.report()
    assert "whole, swapped" in {trial.variant for trial in entry.finalists}
    assert [trial.failure for trial in entry.trials if trial.failure] == []


@pytest.mark.parametrize("rows", [16, 208])
@pytest.mark.parametrize("name", quantised.CASES)
def test_quantised_operands_agree_with_torchs_own_kernels(name, rows):
    function, arguments, word = quantised.CASES[name]
    compiled, arguments = forced(function), arguments(rows)
    assert_right(function, compiled, arguments)
    assert_ran([word], compiled, arguments, alone="nibbles" not in name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", in_place.CASES)
def test_a_product_is_stored_in_place(name, dtype):
    compiled, arguments = forced(in_place.CASES[name]), in_place.arguments(dtype)
    in_place.assert_same_effect(in_place.CASES[name], compiled, arguments)
    assert_ran(["bf16"], compiled, arguments, alone=True)


@pytest.mark.parametrize("name", slices.CASES)
def test_a_piece_of_a_cat_is_stored_in_place(name):
    function, pieces = slices.CASES[name]
    compiled, arguments = forced(function), slices.arguments()
    assert_right(function, compiled, arguments)
    assert_ran(["bf16"], compiled, arguments, alone=pieces == 2)


def test_operands_that_are_scaled_by_column_are_quantised_by_tiled_kernels():
    """The scales are powers of two, so both sides multiply the same FP8 values."""
    compiled, arguments = forced(quantised.weights_gradient), (r(2048, 1024), r(2048, 8192))
    assert relative_error(compiled(*arguments), quantised.weights_gradient(*arguments)) < 0.005
    assert_ran(["e4m3"], compiled, arguments)
    assert [each.places for each in cutlass_backend.report().graphs[0].rewrites] == [2]
