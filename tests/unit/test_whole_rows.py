"""Norms and their gradients in a GEMM's epilogue: what is matched, what is left alone, and that both stay right."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import INDUCTOR, Decision, Trial
from cutlass_backend.codegen import across
from cutlass_backend.inductor.plan import alternatives, baseline
from cutlass_backend.inductor.single import plan_whole
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import heads
from cutlass_backend.kernels import FAMILIES
from tests.support import cpu, launches, norms
from tests.support.cases import r
from tests.support.forms import with_gradients
from tests.support.numerics import assert_right


def widths(fusion_pass):
    return [fusion.row_width for fusion in fusion_pass.fusions if fusion.row_width]


def plans_for(function, arguments, dynamic=False, **options):
    fusion_pass = cpu.cpu_pass(**options)
    return fusion_pass.plan(trace(function, arguments, dynamic).graph, fusion_pass.options)


@pytest.mark.parametrize("name", norms.CASES)
def test_it_is_one_launch(name):
    function, arguments = norms.CASES[name]()
    module, fusion_pass = cpu.rewritten(function, arguments)
    if "tokens first" not in name:  # eager draws another mask
        assert_right(function, module, arguments)
    (fusion,) = fusion_pass.fusions
    assert fusion.row_width
    finishing = {"sum"} if any(output.reduction for output in fusion.outputs) else set()
    assert set(fusion_pass.leftovers) - {"inductor_seeds"} == finishing


@pytest.mark.parametrize("name", norms.NORMS)
def test_training_takes_the_norm_and_its_gradients(name):
    function, plain = norms.sublayer(norms.NORMS[name]), norms.sublayer_arguments()
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    for arguments in (plain, norms.with_large_means(*plain), norms.with_outliers(*plain)):
        assert_right(with_gradients(function), with_gradients(compiled), arguments)
    assert widths(fusion_pass) == [norms.WIDTH] * 2
    backward = next(fusion for fusion in reversed(fusion_pass.fusions) if fusion.row_width)
    assert sum(bool(output.reduction) for output in backward.outputs) == (2 if name == "layer_norm" else 1)


def test_dynamic_rows_at_named_sizes():
    function = norms.sublayer(norms.layer_norm)
    compiled, fusion_pass = cpu.compiled(function, codegen=False, tune_sizes=[4096])
    for tokens in (32, 7):
        ours = with_gradients(norms.with_dynamic_tokens(compiled))
        assert_right(with_gradients(function), ours, norms.sublayer_arguments(tokens))
    assert widths(fusion_pass) == [norms.WIDTH] * 2


def test_a_transformer_encoder_keeps_no_norm_between_its_gemms():
    """Its attention has the tokens first, so both orders of the rows meet in each norm."""
    layer = torch.nn.TransformerEncoderLayer(64, 2, 256, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).bfloat16()

    def function(x):
        return torch.func.functional_call(model, {k: v.to(x.dtype) for k, v in model.named_parameters()}, x)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(with_gradients(function), with_gradients(compiled), [r(16, 32, 64)])
    fusions = [fusion for fusion in fusion_pass.fusions if fusion.row_width]
    assert len(fusions) == 7  # the gradient of the last norm comes from the caller
    assert any(read.run_rows for fusion in fusions for read in fusion.inputs)
    assert any(output.by_head and output.by_head.tokens_first for fusion in fusions for output in fusion.outputs)
    assert "var_mean" not in fusion_pass.leftovers


def test_the_mask_of_a_transposed_result_is_drawn_in_the_products_order():
    function, arguments = norms.CASES["layer norm, tokens first"]()
    hidden, down, residual, gain, shift = arguments
    y, mean, _, mask = cpu.rewritten(function, arguments)[0](*arguments)
    x = residual + F.linear(hidden, down).transpose(0, 1) * mask
    assert 0.79 < mask.float().mean() < 0.81
    torch.testing.assert_close((y, mean), (norms.layer_norm(x, gain, shift), x.mean(-1, True)), rtol=0.01, atol=0.01)


NEAR_MISSES = {
    "over rows": lambda y: y - y.mean(0, keepdim=True),
    "over two dimensions": lambda y: F.layer_norm(y.view(4, 20, 64), (20, 64)),
    "of half of each row": lambda y: y - y[:, :32].mean(-1, keepdim=True),
    "a sum that goes to another row": lambda y: y[:64] - y[:64].sum(-1),
    "after a rotation": lambda y: F.layer_norm(y + torch.cat((y[:, 32:], y[:, :32]), -1), (64,)),
    "only stored": lambda y: y.sum(-1).rsqrt(),
    "a product": lambda y: y * y.sigmoid().prod(-1, keepdim=True),
    "with no degrees of freedom": lambda y: y / torch.var_mean(y, -1, correction=64, keepdim=True)[0],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.filterwarnings("ignore:var_mean")
def test_a_near_miss_is_left_alone(name):
    def function(x, w):
        return NEAR_MISSES[name](F.linear(x, w))

    arguments = r(80, 32), r(64, 32)
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert_right(function, module, arguments)
    assert (len(fusion_pass.fusions), widths(fusion_pass)) == (1, [])


@pytest.mark.parametrize(
    ("rows", "width", "dynamic", "options"),
    [
        (64, 64, False, {}),
        (80, 72, False, {}),
        (80, 8208, False, {}),
        (80, 64, True, {}),
        (80, 64, False, {"min_gemm_size": 1}),
        (80, 64, False, {"epilogue_fusion": False}),
        (80, 64, False, {"contenders": ["sm80", "inductor"]}),
    ],
    ids=["few rows", "odd", "too wide", "a fallback to lose", "small", "no epilogues", "no such kernels"],
)
def test_it_is_not_offered(rows, width, dynamic, options):
    def function(x, w):
        return F.layer_norm(F.linear(x, w), (width,))

    (plan,) = plans_for(function, (r(rows, 32), r(width, 32)), dynamic, **options)
    assert not any(choice.fusion.row_width for choice in plan.layouts)


@pytest.mark.parametrize(("speedup", "is_kept"), [(1.04, False), (1.08, True)])
def test_it_must_save_more_time_than_the_gemms_own_kernel(speedup, is_kept):
    def decided(microseconds, speedup):
        return Decision(0, speedup=speedup, trials=(Trial(INDUCTOR, "", own.sizes, microseconds, final=True),))

    with_norm, own = plans_for(*norms.CASES["layer norm"]())
    kept = alternatives.keep_best({with_norm: decided(200, speedup), own: decided(100, 1.1)})
    assert list(kept) == [with_norm if is_kept else own]


def test_inductors_code_in_the_race_has_the_norms_gradient_and_its_sums():
    with_norm, _ = plans_for(*norms.CASES["layer norm's gradient"]())
    code = baseline._Extraction(with_norm.baseline_region, {})
    results = code.module(*Tensors(torch.device("cpu")).take(code.requests))
    assert sorted(result.numel() for result in results) == [336, 336, norms.BATCH * norms.TOKENS * 336]


def test_later_passes_do_not_load_the_residual_again():
    spec = launches.trial("layer norm").spec
    epilogue = across.with_kept_value(spec.problem.epilogue)
    nodes, full = across.nodes_in(epilogue), 1 << [read.suits_tma for read in spec.problem.inputs].index(True)
    reads = [bool(int(across.needs(epilogue, node.args), 16) & full) for node in nodes.values()]
    assert (reads, int(across.needs(epilogue, epilogue.results), 16) & full) == ([True, False, False], 0)
    assert len(heads.nodes_in(epilogue)) == 2
    assert any(FAMILIES["lean"].configure(spec.problem, spec.tiling, 90).tma_inputs)


def test_a_failed_kernel_shows_although_the_gemms_own_plan_is_kept():
    with_norm, own = plans_for(*norms.CASES["layer norm"]())
    failed = Trial("a kernel", "whole rows", own.sizes, failure="wrong result")
    assert alternatives.keep_best({with_norm: Decision(trials=(failed,)), own: Decision(0)}) == {
        own: Decision(0, trials=(failed,))
    }


def test_a_statistic_for_each_row_is_not_taken_for_a_transposed_output():
    def function(x, w):
        return torch.native_layer_norm(F.linear(x, w).float(), (64,), None, None, 1e-5)

    spec = launches.trial_of(function, (r(80, 32), r(64, 32)), seed=0).spec
    assert FAMILIES["lean"].configure(spec.problem, spec.tiling, 90).tma_outputs == (True, False, False)


def test_a_gemm_with_its_norm_is_a_single_kernel_for_tune():
    plan = plan_whole(trace(*norms.CASES["layer norm"]()), cpu.cpu_pass().options, any_device=True)
    assert plan.layouts[0].fusion.row_width == norms.WIDTH


@pytest.mark.parametrize(("layers", "offered"), [(1, 0), (2, 2)])
def test_it_races_only_where_its_gemms_are_a_twentieth_of_the_graph(layers, offered):
    def function(x, w, large):
        return *(F.layer_norm(F.linear(x + layer, w), (1024,)) for layer in range(layers)), F.linear(x, large)

    arguments = [torch.empty(rows, 1024, dtype=torch.bfloat16) for rows in (4096, 1024, 30 * 1024)]
    assert sum(bool(plan.instead_of) for plan in plans_for(function, arguments, min_gemm_size=None)) == offered
