"""Kernels whose tiles reduce whole rows together: end to end, and beside other work on the card."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Sample
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.runtime import kernel
from tests.gpu.test_standalone import assert_right_and_clean, program
from tests.support import launches, norms
from tests.support.forms import with_gradients
from tests.support.gpu import forced, loaded
from tests.support.numerics import assert_right, kernels_run_by


def count_of_row_kernels(function, arguments):
    return sum("_rows" in name for name in kernels_run_by(function, *arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", norms.NORMS)
def test_training_is_accurate_with_large_means_and_outliers(name, dtype):
    function, plain = norms.sublayer(norms.NORMS[name]), norms.sublayer_arguments(200, 1040, dtype)
    compiled = with_gradients(forced(function))
    for arguments in (plain, norms.with_large_means(*plain), norms.with_outliers(*plain)):
        assert_right(with_gradients(function), compiled, arguments)
    assert count_of_row_kernels(compiled, plain) == 2


@pytest.mark.parametrize("name", norms.NORMS)
def test_the_number_of_rows_may_be_dynamic(name):
    function = norms.sublayer(norms.NORMS[name])
    compiled = with_gradients(norms.with_dynamic_tokens(forced(function)))
    for tokens in (50, 2, 4001):
        arguments = norms.sublayer_arguments(tokens)
        assert_right(with_gradients(function), compiled, arguments)
        assert count_of_row_kernels(compiled, arguments) == 2


def test_a_cuda_graph_replays_it_on_new_data():
    function = norms.sublayer(norms.layer_norm)
    compiled = forced(function, **{"triton.cudagraphs": True})
    for _ in range(4):
        assert_right(function, compiled, arguments := norms.sublayer_arguments())
    assert count_of_row_kernels(compiled, arguments) == 1


@pytest.mark.parametrize("seed", range(4))
def test_several_streams_share_the_card(seed):
    function, _ = norms.CASES["layer norm"]()
    trial = launches.trial_of(function, norms.sublayer_arguments(2000, 2048)[:-1], seed)
    ((workload, order),) = trial.runs
    launch = loaded(trial.spec).bind(workload.fusion, geometry_of(workload), order)
    calls = {torch.cuda.Stream(): Tensors(torch.device("cuda", 0)).arguments(workload) for _ in range(3)}
    torch.cuda.synchronize()
    for stream, arguments in [*calls.items()] * 20:
        with torch.cuda.stream(stream):
            launch(kernel.data_of(workload.fusion, arguments))
    torch.cuda.synchronize()
    assert [check.mismatch(workload.fusion, arguments) for arguments in calls.values()] == [None] * 3


@pytest.mark.parametrize("name", ["layer norm, tokens first", "layer norm's gradient"])
def test_a_standalone_program_checks_itself_and_is_clean_under_the_sanitizer(name):
    trial = launches.trial(name)
    assert_right_and_clean(program(Sample(trial.spec, *trial.runs[0])))


def test_it_races_inductor_and_the_gemms_own_kernel():
    function, arguments = norms.sublayer(norms.layer_norm), norms.sublayer_arguments(200)
    compiled = torch.compile(function, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(with_gradients(function), with_gradients(compiled), arguments)
    assert [trial.failure for entry in cutlass_backend.report() for trial in entry.trials if trial.failure] == []
