"""Kernels that read across columns: alone against float64, and end to end."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Sample
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.runtime import kernel
from tests.gpu.test_forms import assert_ran
from tests.gpu.test_standalone import assert_right_and_clean, program
from tests.gpu.test_sweep import assert_agrees, assert_guards_intact, guarded
from tests.support import heads
from tests.support.gpu import forced, loaded
from tests.support.numerics import assert_right

every_case = pytest.mark.parametrize("name", heads.CASES)


@every_case
def test_kernel_agrees_with_float64(name):
    for seed in range(3):
        trial = heads.trial(name, seed)
        ((workload, order),) = trial.runs
        fusion, count = workload.fusion, len(workload.layouts)
        arguments = Tensors(torch.device("cuda:0")).arguments(workload)
        outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
        launch = loaded(trial.spec).bind(fusion, geometry_of(workload), order)
        launch(kernel.data_of(fusion, [*arguments[:count], *outputs]))
        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            assert_agrees(output, exact, fusion.product)
        assert_guards_intact(outputs, raws)


@every_case
def test_it_runs_on_our_kernel(name):
    function, arguments = heads.CASES[name][0]()
    compiled = forced(function)
    assert_right(function, compiled, arguments)
    assert_ran(["_heads"], compiled, arguments)


def test_a_standalone_program_checks_itself_and_is_clean_under_the_sanitizer():
    trial = heads.trial("centred norm")
    assert_right_and_clean(program(Sample(trial.spec, *trial.runs[0])))


def test_kernels_with_and_without_heads_race_inductor():
    function, arguments = heads.attention_inputs(heads.normed)
    compiled = torch.compile(function, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(function, compiled, arguments)
    trials = [trial for entry in cutlass_backend.report() for trial in entry.trials]
    assert [trial.failure for trial in trials if trial.failure] == []
    assert {"inductor"} < {trial.contender for trial in trials}
    assert any("_heads" in trial.contender for trial in trials)
