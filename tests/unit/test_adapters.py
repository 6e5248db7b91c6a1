"""LoRA's up-projection in the large GEMM: what is folded, what is left alone, and that both stay right."""

import functools

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.joint import scalings, thin
from cutlass_backend.ir.product import Form
from tests.support import cpu, heads
from tests.support.cases import r
from tests.support.forms import (
    BF16,
    F32,
    K,
    M,
    N,
    adapted,
    lora,
    lora_projections,
    lora_swiglu,
    several_adapted,
    with_gradients,
)
from tests.support.numerics import assert_right, relative_error


def fuse(function, *arguments, **options):
    module, fusion_pass = cpu.rewritten(function, arguments, **options)
    assert_right(function, module, arguments)
    return fusion_pass


def depths(fusion_pass):
    """The K of each launch that sums products."""
    return [
        plan.sizes.k for plan in fusion_pass.plans if plan.task and plan.layouts[0].fusion.product.form is Form.SUMMED
    ]


@pytest.mark.parametrize("scale", [2, 0.3, -1.5, 1])
def test_the_scale_goes_into_the_thin_weights_and_not_into_the_kernel(scale):
    fusion_pass = fuse(lambda *xs: lora(*xs, scale), *adapted(M))
    assert (depths(fusion_pass), "mm" in fusion_pass.leftovers) == ([K + 16], False)
    assert [str(fusion.epilogue) for fusion in fusion_pass.fusions] == ["acc", "acc"]


def test_an_fp32_adapter_keeps_more_digits_than_bf16_has():
    def function(x, w, h, up):
        return F.linear(x, w) + F.linear(h, up) * 0.3

    h = torch.randn(M, 16) * 100
    x, w, h, up = r(M, K), r(N, K) * 0, torch.cat([h, -h + torch.randn_like(h)], 1), torch.randn(N, 16).repeat(1, 2)
    compiled, fusion_pass = cpu.compiled(function)
    got, exact = compiled(x, w, h, up), function(x.double(), w.double(), h.double(), up.double())
    assert depths(fusion_pass) == [K + 3 * 32]
    assert relative_error(got, exact) < 0.01 < 0.1 < relative_error(function(x, w, h.bfloat16(), up.bfloat16()), exact)


def test_an_fp32_adapter_keeps_infinities_and_nans():
    def function(x, w, h, up):
        return F.linear(x, w) + F.linear(h, up) * 3

    h, up = torch.randint(1, 4, (M, 16)).float(), torch.randint(1, 4, (N, 16)).float()
    h[0, 0], h[1, 1], up[2, 2] = torch.inf, torch.nan, -torch.inf
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    arguments = r(M, K) * 0, r(N, K), h, up
    torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0.01, atol=0, equal_nan=True)
    assert depths(fusion_pass) == [K + 3 * 16]


def test_fp32_adapters_are_folded_forward_and_backward():
    compiled, fusion_pass = cpu.compiled(lora, codegen=False)
    assert_right(with_gradients(lora), with_gradients(compiled), adapted(M, F32))
    assert depths(fusion_pass) == [K + 48, N + 48]


def test_dynamic_rows():
    compiled, fusion_pass = cpu.compiled(lora, codegen=False)
    for rows in (M, 70):
        arguments = adapted(rows)
        torch._dynamo.mark_dynamic(arguments[0], 1)
        assert_right(lora, compiled, arguments)
    assert depths(fusion_pass) == [K + 16]


def test_adapted_projections_keep_their_rotary_embedding_and_share_the_read_of_x():
    def function(x, cos, sin, *weights):
        q, k, v = (lora(x, *weights[i : i + 3]).unflatten(-1, (-1, 32)).transpose(1, 2) for i in (0, 3, 6))
        return heads.by_halves(q, cos, sin), heads.by_halves(k, cos, sin), v

    weights = [weight for _ in "qkv" for weight in adapted(M)[1:]]
    fusion_pass = fuse(function, r(2, 48, K), r(48, 32), r(48, 32), *weights)
    launches = sorted((fusion.product.form.name, fusion.has_heads) for fusion in fusion_pass.fusions)
    assert launches == [("SIBLINGS", False), ("SIBLINGS", True)]


def ranks(fusion_pass):
    return [(fusion.product.form, fusion.product.rank) for fusion in fusion_pass.fusions if fusion.product.rank]


@pytest.mark.parametrize(("dtype", "scale", "rank"), [(BF16, 1.5, 32), (BF16, 1, 32), (F32, 2, 96)])
def test_adapted_projections_form_a_gate(dtype, scale, rank):
    function = functools.partial(lora_swiglu, scale=scale)
    compiled, fusion_pass = cpu.compiled(function, codegen=dtype is F32)
    assert_right(with_gradients(function), with_gradients(compiled), several_adapted(M, 2, dtype))
    assert ranks(fusion_pass) == [(Form.GATED, rank)]


def test_a_gate_may_have_adapters_of_two_ranks():
    x, *weights = several_adapted(M, 2)
    assert ranks(fuse(lora_swiglu, x, *weights[:4], r(8, K), r(N, 8))) == [(Form.GATED, 24)]


def test_siblings_have_adapters_of_one_rank():
    x, *weights = several_adapted(M, 3)
    assert ranks(fuse(lora_projections, x, *weights)) == [(Form.SIBLINGS, 16)]
    assert ranks(fuse(lora_projections, x, *weights[:7], r(8, K), r(N, 8))) == [(Form.SIBLINGS, 16)]


NOT_GATES = {
    "one has no adapter": lambda x, *ws: F.silu(lora(x, *ws[:3])) * F.linear(x, ws[3]),
    "of another input": lambda x, *ws: F.silu(lora(x, *ws[:3])) * lora(x.flip(0), *ws[3:]),
    "one reads the other": lambda x, *ws: (
        (g := lora(x, *ws[:3])) * (F.linear(x, ws[3]) + F.linear(g[..., :16], ws[5]) * 2)
    ),
}


@pytest.mark.parametrize("name", NOT_GATES)
def test_a_near_miss_of_an_adapted_gate_is_left_alone(name):
    assert ranks(fuse(NOT_GATES[name], *several_adapted(M, 2))) == []


NEAR_MISSES = {
    "the term is read elsewhere": lambda y, z: (y + (term := z * 2), term),
    "the product is read elsewhere": lambda y, z: (y + z * 2, z),
    "a scale for each column": lambda y, z: y + z * torch.arange(N).to(z),
    "both are scaled": lambda y, z: y * 3 + z * 2,
    "subtracted": lambda y, z: y - z * 2,
    "a huge scale": lambda y, z: y + z * 1e6,
    "an activation": lambda y, z: y + z.relu() * 2,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    def function(x, w, down, up):
        return NEAR_MISSES[name](F.linear(x, w), F.linear(F.linear(x, down), up))

    assert depths(fuse(function, *adapted(M))) == []


def test_fp16_has_too_little_range_for_a_scale():
    assert depths(fuse(lora, *(x.half() / 4 for x in adapted(M)))) == []


@pytest.mark.parametrize(("least_bytes", "scaled"), [(0, 0), (2**24, 1)])
def test_a_large_gradient_is_not_copied_to_scale_it(monkeypatch, least_bytes, scaled):
    monkeypatch.setattr(scalings, "_LEAST_BYTES", least_bytes)
    compiled, fusion_pass = cpu.compiled(lora, codegen=False)
    assert_right(with_gradients(lora), with_gradients(compiled), (r(2, 160, K), r(288, K), r(16, K), r(288, 16)))
    products = fusion_pass.graphs[1].find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert sum(node.meta["val"].numel() == 320 * 288 for node in products) == scaled


@pytest.mark.parametrize("codegen", [False, True])
def test_thin_gradients_share_their_reads(monkeypatch, codegen):
    for name in ("_LEAST_BYTES", "_BEYOND_L2"):
        monkeypatch.setattr(thin, name, 2**15)
    monkeypatch.setattr(scalings, "_LEAST_BYTES", 0)
    compiled, fusion_pass = cpu.compiled(lora_projections, codegen=codegen)
    arguments = r(2, 300, K), *(weight for _ in "qkv" for weight in (r(520, K), r(16, K), r(520, 16)))
    assert_right(with_gradients(lora_projections), with_gradients(compiled), arguments)
    assert sum("thin_products" in str(node.target) for node in fusion_pass.graphs[1].nodes) == 3
    assert sum((plan.sizes.m, plan.sizes.n) == (48, K) for plan in fusion_pass.plans) == 1


def test_thin_gemms_that_depend_on_one_another_are_left_alone(monkeypatch):
    class Chained(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, h):
            ctx.save_for_backward(x, h)
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            x, h = ctx.saved_tensors
            across = dy @ (dy.T @ h)
            return across @ (across.T @ x) + h @ ((x @ (h.T @ x).T).T @ x), across

    for name in ("_LEAST_BYTES", "_BEYOND_L2"):
        monkeypatch.setattr(thin, name, 0)
    compiled, fusion_pass = cpu.compiled(lambda x, h: Chained.apply(x, h), codegen=False)
    assert_right(with_gradients(Chained.apply), with_gradients(compiled), (r(M, K), r(M, 16)))
    assert not [node for node in fusion_pass.graphs[1].nodes if savings.is_noted(node)]
