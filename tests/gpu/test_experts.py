"""Grouped, gathering and scattering kernels: alone against float64, and in expert blocks end to end."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_backend
from cutlass_backend.autotune.measure.check import bits
from cutlass_backend.autotune.task import Sample
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.runtime import kernel
from tests.gpu.test_forms import assert_ran
from tests.gpu.test_standalone import assert_right_and_clean, program
from tests.gpu.test_sweep import assert_agrees, assert_guards_intact, guarded
from tests.support import experts, quantised, routed
from tests.support.cases import r
from tests.support.gpu import forced, loaded
from tests.support.numerics import assert_right, kernels_run_by

every_block = pytest.mark.parametrize("block", experts.BLOCKS, ids=lambda block: block.__name__)


def with_weights_gradients(block):
    """Inductor adds up a bias's gradient by atomics in bf16, which is less accurate than eager, so that is left out."""
    return lambda *given: [x for x in experts.with_gradients(block)(*given) if x.dim() > 2 or len(x) != experts.EXPERTS]


@pytest.mark.parametrize("seed", range(3 * len(routed.KINDS)))
def test_awkward_routing_agrees_with_float64(seed):
    trial = routed.trial(seed, launches=3, largest=6000)
    for index, routing in enumerate(routed.ROUTINGS):
        workload, order = trial.runs[index % len(trial.runs)]
        fusion, count = workload.fusion, len(workload.layouts)
        arguments = routed.arguments(workload, routing, "cuda:0")
        outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
        launch = loaded(trial.spec).bind(fusion, geometry_of(workload), order)
        data = kernel.data_of(fusion, [*arguments[:count], *outputs])
        launch(data)
        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            assert_agrees(output, exact, fusion.product)

        first = [bits(output).clone() for output in outputs]
        for _ in range(3):
            launch(data)
        assert all(map(torch.equal, map(bits, outputs), first)), "repeated runs differ"
        assert_guards_intact(outputs, raws)


@pytest.mark.parametrize("seed", [2, 3, 15, 17])
def test_a_standalone_program_checks_itself_and_is_clean_under_the_sanitizer(seed):
    trial = routed.trial(seed, 1)
    assert_right_and_clean(program(Sample(trial.spec, *trial.runs[0])))


@every_block
def test_an_expert_block_runs_on_our_kernels(block):
    compiled, arguments = forced(block), experts.arguments(block, 700)
    assert_right(block, compiled, arguments)
    assert_ran(["grouped_gather", "_scatter"], compiled, arguments)


@pytest.mark.parametrize("block", experts.BLOCKS | experts.ADDING_BLOCKS, ids=lambda block: block.__name__)
def test_so_does_its_backward_pass(block):
    compiled, arguments = with_weights_gradients(forced(block)), experts.arguments(block, 700)
    assert_right(with_weights_gradients(block), compiled, arguments)
    assert_ran(["grouped"], compiled, arguments)
    assert [entry.reason for entry in cutlass_backend.report() if entry.reason] == []


def test_any_number_of_tokens_runs_with_no_recompilation_and_no_synchronisation():
    block = experts.one_weight
    compiled, arguments = forced(block), experts.arguments(block, 700)
    for argument in arguments[:3]:
        torch._dynamo.mark_dynamic(argument, 0)
    compiled(*arguments)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 2001):
            arguments = experts.arguments(block, tokens)
            assert_right(block, compiled, arguments)
            assert_ran(["grouped_gather", "_scatter"], compiled, arguments)
            torch.cuda.set_sync_debug_mode("error")
            try:
                compiled(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")


def test_a_cuda_graph_follows_the_routing():
    block = experts.some_elsewhere
    compiled, counters = forced(block, **{"triton.cudagraphs": True}), torch._dynamo.utils.counters["inductor"]
    before = counters["cudagraph_skips"]
    for popularity in [(1,) * 6, (1, 1, 0, 0, 0, 0), (0, 0, 0, 0, 1, 1), (9, 1, 1, 1, 0, 1)]:
        assert_right(block, compiled, experts.arguments(block, 300, popularity))
    assert_ran(["grouped"], compiled, experts.arguments(block, 300))
    assert counters["cudagraph_skips"] == before


def test_inductors_grouped_gemm_takes_part_in_the_race():
    block = experts.with_biases
    compiled = torch.compile(block, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(*map(with_weights_gradients, (block, compiled)), experts.arguments(block, 2048))
    entries = cutlass_backend.report()
    assert [bool(entry.speedup) for entry in entries] == [True] * 6
    assert [trial.failure for entry in entries for trial in entry.trials if trial.failure] == []


def test_fp8_groups_agree_with_torchs_kernel():
    def function(x, w, x_scales, w_scales, ends):
        return F.silu(torch._scaled_grouped_mm(x, w.mT, x_scales, w_scales, ends, out_dtype=torch.bfloat16))

    ends = torch.tensor([48, 48, 400, 512], dtype=torch.int32, device="cuda")
    scales = (torch.rand(shape, device="cuda") for shape in [(512,), (4, 256)])
    arguments = (*(r(*shape, dtype=torch.float8_e4m3fn) for shape in [(512, 384), (4, 256, 384)]), *scales, ends)
    compiled = forced(function)
    torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0.02, atol=0.02)
    (name,) = kernels_run_by(compiled, *arguments)
    assert name.startswith("cutlass_backend_lean_e4m3")


@pytest.mark.parametrize("ragged", ["rows", "terms"])
def test_groups_with_block_scales_are_as_accurate_as_torchaos_op(ragged):
    compiled, arguments = forced(quantised.grouped_blocks), quantised.grouped_blocks_arguments(ragged)
    assert_right(quantised.grouped_blocks, compiled, arguments)
    assert_ran(["grouped_blockscaled"], compiled, arguments, alone=True)
