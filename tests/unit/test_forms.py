"""Operand types, several products and reductions: what is matched, what it is charged, and that it is right."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.inductor_prims import prepare_softmax_online
from torch._inductor.utils import run_and_get_code

from cutlass_backend import config
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import INDUCTOR, Decision, Overhead, Trial
from cutlass_backend.inductor.plan import alternatives, planner
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir.fusion import Half
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels import candidates
from cutlass_backend.kernels.spec import Device
from tests.support import cpu, forms
from tests.support.cases import r
from tests.support.forms import BF16, BY_NAME, E4M3, F32, K, M, N
from tests.support.numerics import assert_right


def fuse(function, *arguments, **options):
    module, fusion_pass = cpu.rewritten(function, arguments, **options)
    assert_right(function, module, arguments)
    return fusion_pass


def plans_for(function, *arguments, **options):
    fusion_pass = cpu.cpu_pass(**options)
    return fusion_pass.plan(trace(function, arguments).graph, fusion_pass.options)


def labels(plan):
    return [variant.label for variant in plan.task.variants]


def forms_of(fusion_pass):
    return [fusion.product.form for fusion in fusion_pass.fusions]


def lean_name(plan):
    workload = plan.task.variants[0].workloads[0]
    geometry = geometry_of(workload)
    problem = classify(workload.fusion, geometry)
    return candidates("lean", problem, geometry.sizes, Device("H100", 90, 132), config.current())[0].name


@pytest.mark.parametrize("case", forms.CASES, ids=lambda case: case.name)
def test_case(case):
    compiled, fusion_pass = cpu.compiled(case.function, codegen=False, contenders="lean")
    wrap = forms.with_gradients if case.backward else lambda function: function
    assert_right(wrap(case.function), wrap(compiled), case.arguments(M))
    assert [plan.reason for plan in fusion_pass.plans if not plan.task] == []
    names = [*map(lean_name, fusion_pass.kept)]
    assert [word for word in case.words if not any(word in name for name in names)] == [], names
    assert fusion_pass.leftovers == [] or not case.alone


@pytest.mark.parametrize(
    "name", ["fp8_rows", "int8_weights", "swiglu", "chunked", "summed", "siblings", "row_max", "mean_alone", "loss"]
)
def test_dynamic_rows_add_no_guard(name):
    case = BY_NAME[name]
    compiled, fusion_pass = cpu.compiled(case.function, codegen=False, contenders="lean")
    for rows in (M, 70, 36):
        with torch._dynamo.config.patch(error_on_recompile=rows == 36):
            assert_right(case.function, compiled, case.arguments(rows))
    static, dynamic = fusion_pass.fusions
    assert dynamic.product == static.product
    assert dynamic.outputs == static.outputs


@pytest.mark.parametrize(("reduce", "partials"), [(torch.mean, 1), (torch.var, 0)])
def test_a_variance_over_dynamic_rows_is_left_alone(reduce, partials):
    def function(x, w):
        return reduce(F.linear(x, w).float(), 0)

    compiled, fusion_pass = cpu.compiled(function, codegen=bool(partials), contenders="lean")
    for rows in (70, 16, 3):  # Inductor must not tell one partial result from several
        torch._dynamo.mark_dynamic(x := r(rows, K), 0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(function, compiled, (x, r(N, K)))
    (fusion,) = fusion_pass.fusions
    assert sum(bool(output.reduction) for output in fusion.outputs) == partials


def halves_and_moments(x, w, bias):
    y = F.linear(x, w, bias)
    return y, F.glu(y), F.layer_norm(y, (2 * N,)), y.prod(-1)


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_halves_and_partial_results_are_lowered(cpp_wrapper):
    compiled, fusion_pass = cpu.compiled(halves_and_moments, inductor={"cpp_wrapper": cpp_wrapper}, contenders="lean")
    arguments = BY_NAME["chunked"].arguments(32)
    _, (code,) = run_and_get_code(compiled, *arguments)
    assert_right(halves_and_moments, compiled, arguments)
    assert fusion_pass.fusions[0].product.form is Form.GATED
    assert [out.half for out in fusion_pass.fusions[0].outputs if not out.reduction] == [None, Half.LEFT, Half.RIGHT]
    assert cpp_wrapper or f"empty_strided_cpu(({K}, {N})" not in code  # no copy of the weight


@pytest.mark.parametrize("name", ["fp8_e5m2", "geglu", "summed", "siblings_with_biases"])
def test_the_rival_computes_the_same_from_the_same_tensors(name, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda module, *_, **__: module)
    plan = plans_for(BY_NAME[name].function, *BY_NAME[name].arguments(M))[0]
    tensors, workload = Tensors(torch.device("cpu")), plan.task.variants[0].workloads[0]
    expected = cpu.interpreted(workload, tensors)
    for got, right in zip(plan.baseline(0)(tensors)(), expected, strict=True):
        assert (got.double().view(right.shape) - right).norm() < 0.02 * right.norm()


# Types


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x, w, one: torch._scaled_mm(x, w.T, one, one, None, one, E4M3), "scale_result"),
        (
            lambda x, w, one: torch._scaled_mm(
                x, w.T, *[one.expand(256 * 8).contiguous().to(torch.float8_e8m0fnu)] * 2, out_dtype=BF16
            ),
            "not fp32",
        ),
    ],
)
def test_a_scaled_gemm_that_we_cannot_match_has_a_reason(call, reason):
    x = torch.empty(256, 256, dtype=E4M3, device="meta")
    assert reason in plans_for(call, x, x.clone(), torch.empty((), device="meta"))[0].reason


def test_the_second_interface_of_scaled_mm():
    def function(x, w, x_scale, w_scale):
        rows = F.ScalingType.RowWise
        return F.scaled_mm(x, w.T, x_scale, rows, w_scale, rows, use_fast_accum=True)

    (plan,) = plans_for(function, *(x.to("meta") for x in forms.fp8(M)))
    fusion = plan.layouts[0].fusion
    assert (str(fusion.epilogue), fusion.product.fast_accumulation) == ("mul(mul(acc, in0), in1)", True)


def test_a_cast_to_fp8_saturates():
    module, _ = cpu.rewritten(lambda a: (a @ a).to(E4M3), (a := torch.full((16, 16), 8, dtype=BF16),))
    assert module(a).float().unique().tolist() == [448]


def test_a_cast_of_weights_is_raced_both_ways():
    (plan,) = plans_for(BY_NAME["int8_weights"].function, *BY_NAME["int8_weights"].arguments(M))
    assert labels(plan) == ["whole", "whole, cast apart", "plain"]
    assert [v.overheads[0] for v in plan.task.variants[:2]] == [Overhead(), Overhead(3 * N * K, launches=1)]
    assert [variant.backup for variant in plan.task.variants] == [False, False, True]


@pytest.mark.parametrize(
    "allow",
    [
        functools.partial(torch.set_float32_matmul_precision, "high"),
        functools.partial(setattr, torch.backends.cuda.matmul, "allow_tf32", True),
        functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        functools.partial(setattr, torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_fp32_is_taken_only_where_tf32_is_allowed(allow):
    arguments = (r(M, K, dtype=F32), r(K, N, dtype=F32))
    assert "TF32" in plans_for(torch.mm, *arguments)[0].reason
    try:
        allow()
        (plan,), (alone,) = plans_for(torch.mm, *arguments), plans_for(torch.mm, *arguments, contenders="lean")
    finally:
        torch.set_float32_matmul_precision("highest")
        for module in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            module.fp32_precision = "none"
    assert (labels(plan), labels(alone)) == (["whole, operands realigned", "whole"], ["whole, operands realigned"])
    assert plan.task.variants[0].workloads[0].layouts[1].strides == (1, K)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_double_and_complex_need_cublaslt(dtype, monkeypatch):
    def function(a, b, bias):
        return torch.addmm(bias, a, b).exp()

    arguments = [torch.randn(shape, dtype=dtype) / 4 for shape in ((16, 8), (8, 24), (24,))]
    monkeypatch.setattr(planner.importlib.util, "find_spec", lambda name: True)
    module, fusion_pass = cpu.rewritten(function, arguments)
    torch.testing.assert_close(module(*arguments), function(*arguments))
    assert (str(fusion_pass.fusions[0].epilogue), fusion_pass.leftovers) == ("add(acc, in0)", ["exp"])
    assert "cublaslt" in plans_for(function, *arguments, contenders="lean")[0].reason


def test_few_rows_are_also_tried_swapped():
    assert labels(plans_for(F.linear, r(16, K), r(N, K))[0]) == ["whole", "whole, swapped"]
    assert labels(plans_for(F.linear, r(M, K), r(16, K))[0]) == ["whole"]


# Several products


@pytest.mark.parametrize("name", ["swiglu", "chunked", "summed", "siblings"])
def test_without_lean_each_gemm_is_alone(name):
    assert set(forms_of(fuse(BY_NAME[name].function, *BY_NAME[name].arguments(M), contenders="collective"))) == {
        Form.SINGLE
    }


@pytest.mark.parametrize("name", ["chunked", "summed", "siblings", "int8_weights", "row_max"])
def test_a_lost_race_leaves_the_graph_as_it_was(name, monkeypatch):
    monkeypatch.setattr(cpu.CpuPass, "decide", lambda self, plans, options: [Decision() for _ in plans])
    module = trace(BY_NAME[name].function, BY_NAME[name].arguments(M))
    before = str(module.graph)
    cpu.cpu_pass()(module.graph)
    assert str(module.graph) == before


def test_inductors_node_for_int8_weights_is_put_back():
    case = BY_NAME["int8_weights"]
    compiled, fusion_pass = cpu.compiled(case.function, contenders="inductor", dynamic=True)
    assert_right(case.function, compiled, case.arguments(M))
    assert (len(fusion_pass.plans), fusion_pass.leftovers) == (1, [])


def test_the_rival_for_int8_weights_compiles():
    (plan,) = plans_for(BY_NAME["int8_weights"].function, *BY_NAME["int8_weights"].arguments(M))
    assert plan.baseline(0)(Tensors(torch.device("cpu")))()[0].shape == (2, M // 2, N)


def test_a_gate_is_found_through_separate_casts():
    def function(x, gate, up):
        return F.silu(F.linear(x.to(gate.dtype), gate)) * F.linear(x.to(up.dtype), up)

    fusion_pass = fuse(function, r(2, 32, K, dtype=F32), r(N, K), r(N, K))
    assert (forms_of(fusion_pass), len(fusion_pass.leftovers)) == ([Form.GATED], 1)


@pytest.mark.parametrize("function", [lambda x, w, v: F.silu(x @ w) * (x @ v.T), lambda x, w, v: x @ w + x @ v.T])
def test_with_unlike_layouts_the_later_gemm_reads_the_earlier_product(function):
    fusion_pass = fuse(function, r(M, K), r(K, N), r(N, K))
    assert (forms_of(fusion_pass), fusion_pass.leftovers) == ([Form.SINGLE] * 2, [])


def test_a_product_that_is_needed_on_its_own_is_not_summed():
    fusion_pass = fuse(lambda a, b, c: (y := a @ b, y + c @ b), r(32, 16), r(16, 32), r(32, 16))
    assert forms_of(fusion_pass) == [Form.SINGLE] * 2


def test_four_terms_are_one_and_three():
    fusion_pass = fuse(lambda w, *xs: sum(x @ w for x in xs), r(16, 32), *(r(32, 16) for _ in range(4)))
    assert ([fusion.product.parts for fusion in fusion_pass.fusions], fusion_pass.leftovers) == ([1, 3], [])


def test_siblings_do_not_cross_a_mutation_or_raise_peak_memory():
    def mutating(x, w, v):
        y = x @ w
        x.mul_(2)
        return y, x @ v

    def in_turn(x, w, v):
        return (x @ w).cumsum(0)[-1] + 1, (x @ v).cumsum(0)[-1] + 1

    for function in (mutating, in_turn):
        assert forms_of(fuse(function, r(256, 16), r(16, 256), r(16, 256))) == [Form.SINGLE] * 2


@pytest.mark.parametrize(("together", "kept"), [(1.2, 1), (1.1, 2), (None, 2)])
def test_siblings_must_beat_our_own_separate_kernels(together, kept):
    plans = plans_for(forms.projections, *forms.gated(M))
    race = (Trial(INDUCTOR, "", plans[0].sizes, 10.0, final=True),)
    joint = Decision(0, speedup=together) if together else Decision(speedup=0.9)
    decisions = [joint, Decision(0, speedup=1.25, trials=race), Decision(speedup=0.8, trials=race)]  # 1.11 apart
    assert len(alternatives.keep_best(dict(zip(plans, decisions, strict=True)))) == kept


# Reductions


def test_a_reduction_is_raced_with_a_charge_on_each_side():
    (plan,) = plans_for(forms.reduced(lambda y: y.sum((0, 1))), *forms.linear(M))
    assert labels(plan) == ["reduced", "whole"]
    a_pass = Overhead(M * N * 3, launches=1)  # half as much again as its bytes
    assert [variant.overheads[0] for variant in plan.task.variants] == [Overhead(M // 16 * N * 6, 1), a_pass]
    assert plan.task.rival == (a_pass,)


@pytest.mark.parametrize("seed", range(12))
def test_any_reduction_that_spans_whole_groups_of_rows_is_taken(seed):
    rng = random.Random(seed)
    shape = [2, rng.choice([1, 3]), rng.choice([16, 48]), rng.choice([1, 2]), 40]
    dims = [dim for dim in range(5) if dim == 2 or rng.random() < 0.4]
    reduce, keepdim = rng.choice([torch.sum, torch.mean, torch.amin]), rng.random() < 0.5

    def function(x, w):
        return reduce((x @ w).view(shape), dims, keepdim)

    arguments = r(2, shape[1] * shape[2], K), r(*rng.choice([(), (2,)]), K, shape[3] * 40)
    (fusion,) = fuse(function, *arguments, contenders="lean").fusions
    assert [bool(output.reduction) for output in fusion.outputs] == [True]


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_norms_statistics_are_not_raced(name):
    assert "reduced" not in labels(plans_for(BY_NAME[name].function, *BY_NAME[name].arguments(M))[0])


@pytest.mark.parametrize(
    ("reduce", "dtype"),
    [
        (lambda y: (y > 0).sum(), BF16),
        (lambda y: y.sum(1), BF16),  # 104 rows end within a group
        (lambda y: y.view(16, 13, N).sum(0), BF16),
        (lambda y: y.view(13, 16, N).var(1), BF16),
        (lambda y: y.max(-1), BF16),
        (lambda y: y.sum(-1, dtype=torch.float64), BF16),
    ],
)
def test_other_reductions_are_left_alone(reduce, dtype):
    (plan,) = plans_for(forms.reduced(reduce), *(x.to(dtype) for x in forms.linear(M)), contenders="lean")
    assert "reduced" not in labels(plan)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("dims", [(0, 1), -1, None])
@pytest.mark.parametrize("shape", [(2, 1024, 128), (2, 37, 72)], ids=["whole groups", "ragged groups"])
def test_a_variance_survives_a_large_mean(shape, dims, dtype):
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        return y, *torch.var_mean(y.float(), dims)

    *rows, n = shape
    arguments = r(*rows, K, dtype=dtype), r(n, K, dtype=dtype), r(n, dtype=dtype) + 500
    module, fusion_pass = cpu.rewritten(function, arguments, contenders="lean")
    y, *moments = module(*arguments)
    assert "var_mean" not in fusion_pass.leftovers
    torch.testing.assert_close(moments, [x.float() for x in torch.var_mean(y.double(), dims)], rtol=1e-3, atol=1e-6)


def test_a_variance_over_two_ragged_halves():
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        return F.glu(y), *torch.var_mean(y.float(), -1)

    module, fusion_pass = cpu.rewritten(
        function, arguments := (r(M, K).round(), r(144, K).round(), r(144) + 100), contenders="lean"
    )
    (_, *moments), y = module(*arguments), F.linear(*arguments)
    assert Half.RIGHT in [out.half for out in fusion_pass.fusions[0].outputs if out.reduction]
    torch.testing.assert_close(moments, [x.float() for x in torch.var_mean(y.double(), -1)], rtol=1e-3, atol=1e-6)


def test_with_sm80_alone_operands_stay_as_they_are():
    (plan,) = plans_for(lambda a, b: (a @ b).relu(), r(M, 37), r(37, 99), contenders="sm80")
    assert labels(plan) == ["whole", "plain"]
    assert all(arrangement.is_natural for arrangement in plan.layouts)


def _statistics(logits):
    return prepare_softmax_online(logits.float(), -1)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y * 300,
        lambda y: (y / 30).tanh() * 30,
        lambda y: y.masked_fill(torch.arange(1001) < 200, -torch.inf),
    ],
    ids=["large", "soft-capped", "masked"],
)
def test_a_softmaxs_statistics_come_from_the_epilogue(change):
    fusion_pass = fuse(lambda x, w: _statistics(change(F.linear(x, w))), r(M, K), r(1001, K), contenders="lean")
    (fusion,) = fusion_pass.fusions
    assert [out.reduction.combine.value for out in fusion.outputs if out.reduction] == ["amax", "sumexp"]


def test_a_loss_saves_a_pass_over_the_logits_and_a_whole_softmax_does_not():
    def softmax(x, w, _):
        largest, total = _statistics(logits := F.linear(x, w))
        return (logits - largest).exp() / total

    arguments = r(2, M // 2, K), r(4096, K), torch.randint(4096, (M,))
    assert "reduced" in labels(*plans_for(forms.loss, *arguments))
    assert "reduced" not in labels(*plans_for(softmax, *arguments))


def test_a_softmax_over_the_rows_is_left_alone():
    fusion_pass = fuse(lambda x, w: prepare_softmax_online(F.linear(x, w), 0), r(M, K), r(N, K), contenders="lean")
    assert "prepare_softmax_online" in fusion_pass.leftovers


CATS = {
    "read elsewhere": lambda a, b, w: ((both := torch.cat([a, b], 1)) @ w, both.sum()),
    "of rows": lambda a, b, w: torch.cat([a, b]) @ w[:K],
    "reshaped across its pieces": lambda a, b, w: torch.cat([a, b], 1).view(-1, K) @ w[:K],
    "of odd widths": lambda a, b, w: torch.cat([a[:, :5].relu(), b], 1) @ w[: K + 5],
}


@pytest.mark.parametrize("name", CATS)
def test_a_cat_that_is_no_sum_of_products_is_left_alone(name):
    fusion_pass = fuse(CATS[name], r(M, K), r(M, K), r(2 * K, N))
    assert (forms_of(fusion_pass), "cat" in fusion_pass.leftovers) == ([Form.SINGLE], True)


def test_a_kernel_that_reads_the_pieces_races_one_that_reads_the_cat():
    (plan,) = plans_for(lambda a, b, w: torch.cat([a, b], 1) @ w, r(M, K), r(M, K), r(2 * K, N))
    pieces, whole = plan.task.variants
    assert (pieces.overheads, whole.label) == ((Overhead(),), "whole, cat apart")
    assert whole.overheads == (Overhead(2 * M * 2 * K * 2, launches=1),)
