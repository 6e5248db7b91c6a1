"""Which nodes are fused, and that the rewritten graph computes what the original did."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS, MAX_OUTPUTS
from tests.support import cases, cpu
from tests.support.numerics import assert_right

BF16 = torch.bfloat16
TOO_SLOW_ON_A_CPU = ("write_back_into_operand", "dynamic_long_k", "vector_bias")
BREAK_THE_GRAPH = ("strides_reach_the_caller", "variance_at_a_large_mean")


r = cases.r


def fuse(function, *arguments, **options):
    module, fusion_pass = cpu.rewritten(function, arguments, **options)
    assert_right(function, module, arguments)
    return fusion_pass


def epilogues(fusion_pass):
    return [str(fusion.epilogue) for fusion in fusion_pass.fusions]


@pytest.mark.parametrize("case", [c for c in cases.CASES if c.name not in TOO_SLOW_ON_A_CPU], ids=lambda c: c.name)
def test_case(case):
    for index, arguments in enumerate(case.calls()):
        if case.name in BREAK_THE_GRAPH:
            compiled, fusion_pass = cpu.compiled(case.fn, contenders="lean")
            assert_right(case.fn, compiled, arguments)
        else:
            fusion_pass = fuse(case.fn, *arguments, dynamic=case.dynamic)
        if index == 0 and case.ours:
            assert fusion_pass.fusions
        if index == 0 and case.fused:
            assert fusion_pass.leftovers == []


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (F.gelu, "mul(acc, normal_cdf(acc))"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh(acc)"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3.0)))), "gelu_tanh(acc)"),
        (F.silu, "mul(acc, sigmoid(acc))"),
        (torch.erf, "erf(acc)"),
    ],
)
def test_decomposed_activations_get_their_fast_forms(activation, expected):
    assert epilogues(fuse(lambda a, b: activation(a @ b), r(32, 16), r(16, 24))) == [expected]


@pytest.mark.parametrize(
    ("backward", "ops"),
    [
        (torch.ops.aten.gelu_backward, {"normal_cdf": 1, "exp2": 1, "mul": 4, "add": 2}),
        (
            lambda g, x: torch.ops.aten.gelu_backward(g, x, approximate="tanh"),
            {"tanh": 1, "mul": 9, "add": 4, "sub": 1},
        ),
        (torch.ops.aten.silu_backward, {"sigmoid": 1, "mul": 3, "add": 1, "sub": 1}),
    ],
)
def test_derivatives_get_their_short_forms(backward, ops):
    arguments = ((r(32, 16) * 8).round(), (r(16, 24) * 8).round() / 8, r(32, 24, dtype=torch.float32) * 10)

    def function(a, b, x):
        return backward((a @ b).to(x.dtype), x)

    module, fusion_pass = cpu.rewritten(function, arguments)
    torch.testing.assert_close(module(*arguments), function(*arguments), rtol=1e-5, atol=2e-5)
    assert Counter(fusion_pass.fusions[0].epilogue.ops) == ops


ACTIVATIONS = {
    name: getattr(F, name)
    for name in (
        *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "gelu", "silu", "mish", "softplus", "softsign"),
        *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink", "logsigmoid", "rrelu"),
        *("tanh", "sigmoid"),
    )
} | {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.1, -2.0),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.25)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_fuses_forward_and_backward(name):
    def function(x, up, down):
        return ACTIVATIONS[name](x @ up) @ down

    def with_gradients(forward):
        def run(*arguments):
            leaves = [argument.detach().requires_grad_() for argument in arguments]
            y = forward(*leaves)
            return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))

        return run

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    exact_products = ((r(64, 16) * 8).round() / 4, (r(16, 32) * 8).round() / 8)  # so that none is rounded across a kink
    assert_right(with_gradients(function), with_gradients(compiled), (*exact_products, r(32, 256)))
    assert len(fusion_pass.fusions) == 6
    assert fusion_pass.leftovers == []


UNARY = """abs neg reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh erf erfc erfinv lgamma ceil floor round trunc frac sign sgn signbit isnan isinf isfinite isposinf
isneginf logical_not square nan_to_num"""
BINARY = """add sub rsub mul div true_divide floor_divide pow fmod remainder atan2 nextafter minimum maximum fmin fmax
copysign hypot eq ne lt le gt ge logical_and logical_or logical_xor"""
INTEGER = """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd floor_divide remainder fmod
pow add mul maximum div"""
POINTWISE = (
    {name: lambda y, c, name=name: getattr(torch, name)(y) for name in UNARY.split()}
    | {name: lambda y, c, name=name: getattr(torch, name)(y, c) for name in BINARY.split()}
    | {
        f"int {name}": lambda y, c, name=name: getattr(torch, name)(y.int(), c.abs().long() + 1)
        for name in INTEGER.split()
    }
    | {
        "erfcinv": lambda y, c: torch.special.ndtri(y.float().sigmoid()),
        "not": lambda y, c: (~(y > c), ~y.int()),
        "shifts": lambda y, c: (y.int() << 3) >> 1,
        "div trunc": lambda y, c: torch.div(y, c, rounding_mode="trunc"),
        "where": lambda y, c: torch.where(c > 0, y, 0.25),
        "masked_fill": lambda y, c: y.masked_fill(c > 0, float("-inf")),
        "lerp": lambda y, c: (torch.lerp(y, c, 0.3), torch.lerp(c, y, c)),
        "clamp": lambda y, c: (y.clamp(c, c + 1), y.clamp(max=0.5), y.clamp_min(0)),
        "powers": lambda y, c: y**2 + y**3 + y.abs() ** 0.5 + (y.abs() + 1) ** -2 + 2**y,
        "scalars": lambda y, c: (1 - y) / 3 + 2 / (c.abs() + 1) + torch.add(y, c, alpha=-2),
        "addcmul": lambda y, c: torch.addcmul(c, y, y, value=0.5) + torch.addcdiv(y, y, c.abs() + 1),
        "promotion": lambda y, c: (y + c.float(), (y > 0) * c.int(), y.half() * c),
        "compares as rounded": lambda y, c: (y * 0.1 == 0.1, y * 0.3 > 0.3),
    }
)


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_op_fuses_with_eagers_types_and_special_values(name):
    def function(a, b, c):
        return POINTWISE[name](a @ b, c)

    a, c = (r(64, 8) * 16).round() / 2, (r(64, 8) * 16).round() / 2 + 0.25
    if not any(word in name for word in ("int ", "not", "shifts", "promotion", "signbit")):
        a[:3, 0] = torch.tensor([float("nan"), float("inf"), -float("inf")])
    arguments = (a, torch.eye(8, dtype=BF16), c)
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert fusion_pass.leftovers == []
    torch.testing.assert_close(module(*arguments), function(*arguments), equal_nan=True, rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("aux", "view", "axes"),
    [
        ((6, 32), lambda c: c, ((), ((), (0,)), ((1,),))),  # position embeddings
        ((4, 32), lambda c: c[:, None], ((), ((0,), ()), ((2,),))),  # a scale for each sample
        ((32, 6, 4), lambda c: c.permute(2, 1, 0), ((), ((0,), (1,)), ((2,),))),
        ((4, 6, 70), lambda c: c[..., 3:67:2], ((), ((0, 1),), ((2,),))),
        ((1, 1, 32), lambda c: c.expand(4, 6, 32), ((), (), ((2,),))),
    ],
)
def test_an_input_is_indexed_by_its_strides(aux, view, axes):
    fusion_pass = fuse(lambda x, w, c: F.linear(x, w) * view(c), r(4, 6, 16), r(32, 16), r(*aux))
    assert [read.axes for read in fusion_pass.fusions[0].inputs] == [axes]


def test_an_attention_mask_is_broadcast_over_heads():
    fusion_pass = fuse(
        lambda q, k, mask: (q @ k.mT).masked_fill(mask, -9), r(2, 3, 8, 16), r(2, 3, 8, 16), r(2, 1, 8, 8) > 0
    )
    assert fusion_pass.fusions[0].inputs[0].axes[0] == ((0,), ())


def test_a_transposed_result_is_written_column_major():
    fusion_pass = fuse(lambda a, b, c: ((a @ b).T + c).contiguous(), r(32, 16), r(16, 32), r(32))
    (fusion,) = fusion_pass.fusions
    assert (fusion.outputs[0].column_major, fusion.inputs[0].axes, fusion_pass.leftovers) == (
        True,
        ((), ((0,),), ()),
        [],
    )


def test_a_value_that_depends_on_the_product_is_no_input():
    def function(a, b):
        y = (a @ b).relu()
        return y, y - y.mean(1, keepdim=True)

    assert epilogues(fuse(function, r(32, 16), r(16, 32))) == ["relu(acc)"]


def test_a_scalar_that_depends_on_the_product_is_no_input():
    def function(a, b):
        y = a @ b
        return y * (y > 0).sum().item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled, fusion_pass = cpu.compiled(function, codegen=False)
        assert_right(function, compiled, ((r(32, 16) * 4).round(), (r(16, 32) * 4).round()))
    assert epilogues(fusion_pass) == ["acc"]


def test_two_gemms_cannot_wait_for_each_other():
    def function(a, b, c):
        x, y = a @ b, a @ c
        return x * y.flip(0), y * x.flip(0)

    for contenders in ("lean", "collective"):
        fusions = fuse(function, r(32, 16), r(16, 32), r(16, 32), contenders=contenders).fusions
        assert sum(fusion.product.parts for fusion in fusions) == 2


def test_nothing_moves_across_a_mutation():
    def function(a, b, c):
        y = a @ b
        c.mul_(2)
        return y + c

    assert epilogues(fuse(function, r(32, 16), r(16, 32), r(32, 32))) == ["acc"]


def test_the_later_gemm_takes_a_gate_of_another_input():
    fusion_pass = fuse(lambda x, y, g, u: F.silu(x @ g) * (y @ u), r(32, 16), r(32, 16), r(16, 32), r(16, 32))
    assert (epilogues(fusion_pass), fusion_pass.leftovers) == (["acc", "mul(acc, bf16(mul(in0, sigmoid(in0))))"], [])


def test_a_residual_before_a_norm_is_raced_against_letting_it_ride():
    fusion_pass = fuse(lambda a, b, c: F.layer_norm(a @ b + c, (32,)), r(64, 16), r(16, 32), r(64, 32))
    task = fusion_pass.plans[0].task
    assert [str(variant.workloads[0].fusion.epilogue) for variant in task.variants] == ["add(acc, in0)", "acc"]
    assert [variant.overheads[0].bytes for variant in task.variants] == [0, 64 * 32 * 2]
    assert task.rival == task.variants[1].overheads


def test_widening_for_a_reduction_is_left_to_the_reduction():
    assert epilogues(fuse(lambda a, b: (a @ b).float().square().argmax(1), r(64, 16), r(16, 32))) == ["acc"]


def test_fusion_does_not_raise_peak_memory():
    def function(a, b, c):
        y = a.cumsum(0) @ b  # the operand dies here, before the two results are made
        return y.exp() @ c, y.sin() @ c

    assert len(fuse(function, r(256, 256) / 8, r(256, 128), r(128, 8)).fusions[0].outputs) == 1


def test_an_outer_product_of_computed_scales_is_never_stored():
    def function(a, b):
        rows, columns = (x.double().amax(dim, keepdim=True).float().exp() for x, dim in ((a, 1), (b, 0)))
        return ((a @ b) * (rows * columns)).to(a.dtype)

    (fusion,) = fuse(function, r(64, 32) / 8, r(32, 48) / 8).fusions
    assert [read.is_full for read in fusion.inputs] == [False, False]


def test_an_input_that_inductor_would_not_store_counts_for_memory_and_time():
    def function(a, b, table, ballast):
        return ((a @ b) * table.repeat(16, 1)).to(a.dtype), ballast.cumsum(0).sum()

    def plan(ballast):
        return fuse(function, r(256, 16), r(16, 256), r(16, 256).float(), r(ballast)).plans[0]

    assert plan(8).layouts[0].fusion.inputs == ()
    roomy = plan(2**20)
    assert len(roomy.layouts[0].fusion.inputs) == 1
    assert roomy.task.variants[0].overheads[0].bytes == 2 * 256 * 256 * 4


def test_a_result_counts_for_as_long_as_it_lives():
    def function(a, b, c):
        y = a @ b
        gated = y.exp() * y.sin()  # Inductor would compute it only after the peak, which is at the last product
        return (c @ c @ c @ c).softmax(0) @ c * gated.softmax(1), y

    plan = fuse(function, r(128, 16) / 8, r(16, 128), r(128, 128) / 16).plans[0]
    assert [len(choice.region.results) for choice in plan.layouts] == [1] * len(plan.layouts)


def test_epilogues_are_cut_at_the_limits():
    def long(a, b):
        y = a @ b
        kept = []
        for step in range(1, 1000):
            y = -y
            kept += [y] * (step in (MAX_OPS, MAX_OPS + 1, 999))
        return kept

    assert len(fuse(long, r(16, 16), r(16, 16)).fusions[0].epilogue.ops) == MAX_OPS
    wide = fuse(lambda a, b, *cs: sum(cs, a @ b), r(16, 16), r(16, 16), *(r(16, 16) for _ in range(40)))
    assert len(wide.fusions[0].inputs) == MAX_INPUTS
    many = fuse(lambda a, b: [y + i for y in [a @ b] for i in range(1, 9)], r(16, 16), r(16, 16))
    assert len(many.fusions[0].outputs) == MAX_OUTPUTS


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"epilogue_fusion": False}, "add(acc, in0)"), ({"aux_inputs": False}, "relu(add(acc, in0))")],
)
def test_switches(options, expected):
    def function(x, w, bias, c):
        y = F.linear(x, w, bias).relu()
        return y, y * c

    assert epilogues(fuse(function, r(32, 16), r(8, 16), r(8), r(32, 8), **options)) == [expected]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_complex_and_double_values_end_the_epilogue(dtype):
    _, fusion_pass = cpu.rewritten(
        lambda a, b, c: (y := (a @ b).relu(), y * c), (r(16, 16), r(16, 16), r(16, dtype=dtype))
    )
    assert epilogues(fusion_pass) == ["relu(acc)"]


@pytest.mark.parametrize(
    ("a", "options", "reason"),
    [
        (lambda: r(16, 16, dtype=torch.float32), {}, "torch.float32"),
        (lambda: r(16, 16), {"min_gemm_size": 4097}, "4096 is below min_gemm_size"),
        (lambda: r(16, 16), {"contenders": "inductor"}, "only contender"),
    ],
)
def test_a_declined_gemm_has_a_reason(a, options, reason):
    _, fusion_pass = cpu.rewritten(torch.mm, (a(), r(16, 16, dtype=a().dtype)), **options)
    assert reason in fusion_pass.plans[0].reason
    assert fusion_pass.leftovers == ["mm"]


def test_a_size_past_the_limit_is_declined_at_once():
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((2**31, 8), (8, 8)))
    assert "past the limit" in cpu.rewritten(torch.mm, (a, b))[1].plans[0].reason
