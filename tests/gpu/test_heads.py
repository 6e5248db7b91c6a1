"""Kernels that read across columns: end to end."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.task import Sample
from tests.gpu.test_forms import assert_ran
from tests.gpu.test_standalone import assert_right_and_clean, program
from tests.support import heads, launches
from tests.support.gpu import forced
from tests.support.numerics import assert_right


@pytest.mark.parametrize("name", heads.CASES)
def test_it_runs_on_our_kernel(name):
    function, arguments = heads.CASES[name][0]()
    compiled = forced(function)
    assert_right(function, compiled, arguments)
    assert_ran(["_heads"], compiled, arguments)


@pytest.mark.parametrize("name", heads.DYNAMIC)
def test_the_number_of_tokens_may_be_dynamic(name):
    function, static = heads.CASES[name][0]()
    compiled = forced(function)
    for batch, tokens in ((3, 50), (2, 2), (5, 1031)):
        arguments = heads.with_tokens(static, batch, tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(function, compiled, arguments)
            assert_ran(["_heads"], compiled, arguments)


@pytest.mark.parametrize("name", heads.BACKWARD)
def test_the_backward_pass_runs_on_our_kernel(name):
    function, arguments = heads.before_a_gemm(*heads.BACKWARD[name])
    compiled = heads.with_gradient(forced(function))
    assert_right(heads.with_gradient(function), compiled, arguments)
    assert_ran(["_heads"], compiled, arguments)


def test_a_standalone_program_checks_itself_and_is_clean_under_the_sanitizer():
    trial = launches.trial("centred norm")
    assert_right_and_clean(program(Sample(trial.spec, *trial.runs[0])))


def test_kernels_with_and_without_heads_race_inductor():
    function, arguments = heads.attention_inputs(heads.normed)
    compiled = torch.compile(function, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(function, compiled, arguments)
    trials = [trial for entry in cutlass_backend.report() for trial in entry.trials]
    assert [trial.failure for trial in trials if trial.failure] == []
    assert {"inductor"} < {trial.contender for trial in trials}
    assert any("_heads" in trial.contender for trial in trials)
