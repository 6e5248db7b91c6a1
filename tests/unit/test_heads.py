"""Epilogues that read across columns: what is matched, what is left alone, and that both stay right."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.plan import baseline
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import heads as ir_heads
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.fusion import ByHead, Layout, Workload
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels import FAMILIES
from tests.support import cpu, experts, heads, launches, tuning
from tests.support.cases import r
from tests.support.forms import with_gradients
from tests.support.heads import BATCH, TOKENS, WIDTH, by_halves, project
from tests.support.numerics import assert_right

CPU = torch.device("cpu")
TABLE_OPS = {"repeat", "clone", "constant_pad_nd", "full"}


def across(fusion):
    return {node.op for node in ir_heads.nodes_in(fusion.epilogue).values()}


def fuse(function, arguments, **options):
    module, fusion_pass = cpu.rewritten(function, arguments, **options)
    got, eager = assert_right(function, module, arguments), function(*arguments)
    for ours, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (got, eager)), strict=True):
        assert ours.stride() == theirs.stride()
    return fusion_pass


@pytest.mark.parametrize("name", heads.CASES)
def test_it_is_one_launch(name):
    make, ops = heads.CASES[name]
    fusion_pass = fuse(*make())
    (fusion,) = fusion_pass.fusions
    assert (across(fusion), fusion.has_heads) == (ops, True)
    assert set(fusion_pass.leftovers) <= TABLE_OPS


@pytest.mark.parametrize("name", heads.CASES)
def test_it_races_a_kernel_without_heads(name):
    fusion_pass = fuse(*heads.CASES[name][0](), variant=1)
    variant = fusion_pass.plans[0].task.variants[1]
    assert not variant.backup
    assert not variant.workloads[0].fusion.has_heads


@pytest.mark.parametrize("name", ["halves with a bias", "chunks", "pairs", "norm", "qkv with norms"])
def test_tma_loads_the_tables(name):
    spec = launches.trial(name).spec
    by_tma = FAMILIES["lean"].configure(spec.problem, spec.tiling, 90).tma_inputs
    assert sum(by_tma) == 2


def test_training_saves_the_norms_scale_and_inductor_generates_code_around_the_call():
    def function(x, w, gain, down):
        q = by_halves(heads.normed(project(x, w, 64), gain), cos, sin)
        return F.linear(q.transpose(1, 2).flatten(2), down)

    cos, sin = r(2, TOKENS, 64)
    compiled, fusion_pass = cpu.compiled(function)
    arguments = r(BATCH, TOKENS, WIDTH), r(128, WIDTH) / 8, r(64), r(1024, 128) / 8
    assert_right(with_gradients(function), with_gradients(compiled), arguments)
    first = fusion_pass.fusions[0]
    assert (across(first), sorted(output.every for output in first.outputs)) == (
        {"roll", "within", "head_sum"},
        [1, 1, 64],
    )


def test_layers_share_their_tables():
    def function(x, w, cos, sin):
        for _ in range(3):
            x = by_halves(project(x, w, 32), cos[None], sin[None]).transpose(1, 2).flatten(2)
        return x

    fusion_pass = fuse(function, (r(BATCH, TOKENS, WIDTH), r(WIDTH, WIDTH) / 8, r(1, TOKENS, 32), r(1, TOKENS, 32)))
    assert (len(fusion_pass.fusions), fusion_pass.leftovers) == (3, ["repeat", "repeat"])


def test_an_expert_block_with_an_alternating_gate_is_two_launches():
    def block(x, choices, shares, gate_up, bias, down):
        expert, order, ends = experts.route(choices)
        both = experts.grouped(x[order // experts.CHOSEN], gate_up, ends) + bias[expert]
        return experts.combined(experts.grouped(F.silu(both[:, ::2]) * both[:, 1::2], down, ends), order, shares)

    shapes = [(experts.WIDTH, 320), (320,), (160, experts.WIDTH)]
    arguments = (*experts.arguments(experts.one_weight, 37)[:3], *(r(experts.EXPERTS, *x) / 4 for x in shapes))
    first, _ = fuse(block, arguments).fusions
    assert ([output.every for output in first.outputs], bool(first.product.a_row_index)) == ([2], True)


NEAR_MISSES = {
    "halves of 8 columns": lambda q, t: by_halves(q[..., :16], t[..., :16], t[..., :16]),
    "along the tokens": lambda q, t: q * t + torch.cat((-q[..., 24:, :], q[..., :24, :]), -2),
    "along the heads": lambda q, t: q * t + torch.cat((q[:, 1:], -q[:, :1]), 1),
    "shifted by one": lambda q, t: q * t + torch.cat((q[..., 1:], q[..., :1]), -1),
    "every third": lambda q, t: q[..., :63:3] * q[..., 1::3],
    "neighbours of different pairs": lambda q, t: q[..., 1:63:2] * q[..., 2::2],
    "halves from alternate columns": lambda q, t: torch.cat((-q[..., 1::2], q[..., ::2]), -1),
    "alternate columns from halves": lambda q, t: torch.stack((-q[..., 32:], q[..., :32]), -1).flatten(-2),
    "only one half is kept": lambda q, t: q[..., :32] * q[..., 32:],
    "one column is broadcast": lambda q, t: q * q[..., :1],
    "joined with another tensor": lambda q, t: torch.cat((-q[..., 32:], t[..., :32].expand(BATCH, 2, -1, -1)), -1),
    "a sum over a half": lambda q, t: q - q[..., :32].sum(-1, keepdim=True),
    "a sum over the heads": lambda q, t: q - q.sum(1, keepdim=True),
    "integers": lambda q, t: torch.cat(((q > 0)[..., 32:], (q > 0)[..., :32]), -1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    def function(x, w, table):
        return NEAR_MISSES[name](project(x, w, 64), table)

    arguments = r(BATCH, TOKENS, WIDTH), r(128, WIDTH) / 8, r(1, 1, TOKENS, 64)
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert_right(function, module, arguments)
    assert [across(fusion) for fusion in fusion_pass.fusions] == [set()]


@pytest.mark.parametrize("name", heads.DYNAMIC)
def test_the_number_of_tokens_may_be_dynamic(name):
    make, ops = heads.CASES[name]
    function, arguments = make()
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    for batch, tokens in ((3, 50), (2, 16), (7, 7)):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(function, compiled, heads.with_tokens(arguments, batch, tokens))
    assert across(fusion_pass.fusions[0]) == ops
    assert set(fusion_pass.leftovers) <= TABLE_OPS | {"sym_size"}


def test_siblings_race_with_few_rows_if_one_of_them_must():
    def function(x, cos, sin, *weights):
        q, k, v = (project(x, w, 64) for w in weights)
        return F.scaled_dot_product_attention(by_halves(q, cos, sin), by_halves(k, cos, sin), v)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    tensors = r(BATCH, TOKENS, WIDTH), *r(2, 1, 1, TOKENS, 64), *(r(128, WIDTH) / 8 for _ in "qkv")
    assert_right(function, compiled, heads.with_tokens(tensors, 2, 60))
    rows = [[geometry_of(each).sizes.m for each in plan.task.variants[0].workloads] for plan in fusion_pass.plans]
    assert rows == [[120, 16384, 16]] * 3 + [[120, 16384]]
    assert not any(choice.fusion.swapped for plan in fusion_pass.plans for choice in plan.layouts)
    joint = fusion_pass.plans[0].task
    assert {len(joint.rival), *(len(variant.overheads) for variant in joint.variants)} == {3}


@pytest.mark.parametrize("options", [{"dynamic": True}, {"contenders": ["sm80", "inductor"]}], ids=str)
def test_without_a_kernel_for_heads_the_gemm_is_still_taken(options):
    """With `dynamic`, the width of the product is dynamic too."""
    function, arguments = heads.rotary(by_halves, 64, bias=True)
    (fusion,) = fuse(function, arguments, **options).fusions
    assert (fusion.has_heads, fusion.epilogue.ops) == (False, ["add"])


def test_siblings_with_different_outputs_join_without_their_heads():
    def function(x, cos, sin, *weights):
        q, k, v = (project(x, w, 64) for w in weights)
        return heads.by_chunks(q, cos, sin), heads.by_chunks(k, cos, sin), v

    _, (x, cos, sin, *others) = heads.attention_inputs()
    joint, q, *_ = fuse(function, (x, cos, sin, *others[:3])).plans
    assert [(choice.fusion.product.form, choice.fusion.has_heads) for choice in joint.layouts] == [
        (Form.SIBLINGS, False)
    ]
    assert [variant.workloads[0].fusion.has_heads for variant in q.task.variants if not variant.backup] == [True]


@pytest.mark.parametrize("name", ["qkv with norms", "chunks", "quantised in blocks", "contiguous heads, odd length"])
def test_the_check_finds_two_exchanged_heads(name):
    ((workload, _),) = launches.trial(name).runs
    fusion, arguments = workload.fusion, Tensors(CPU).arguments(workload)
    outputs = fusion.arguments(arguments).outputs
    for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
        output.copy_(exact)
    assert check.mismatch(fusion, arguments) is None
    outputs[0].copy_(outputs[0].float().flip(0, 1))
    assert "wrong result" in check.mismatch(fusion, arguments)


def test_the_check_sees_siblings_with_and_without_heads():
    ((workload, _),) = launches.trial("qkv").runs
    inputs = workload.fusion.arguments(Tensors(CPU).arguments(workload)).inputs
    assert [bool(x) for x in inputs if x.dtype is torch.bool] == [True, False, True]


def test_inductors_side_of_the_race_has_the_rotary_embedding():
    function, arguments = heads.attention_inputs(heads.normed)
    fusion_pass = cpu.cpu_pass()
    joint, *_ = fusion_pass.plan(trace(function, arguments).graph, fusion_pass.options)
    extraction = baseline._Extraction(joint.baseline_region, {})
    results = extraction.module(*Tensors(CPU, exact=False).take(extraction.requests))
    assert [result.numel() for result in results] == [x.numel() for x in function(*arguments)]
    assert extraction.module.code.count("aten.cat") == 2


def test_a_product_that_is_no_whole_number_of_heads_is_refused():
    ((workload, _),) = launches.trial("halves").runs
    a, _, *inputs = workload.layouts
    with pytest.raises(UnsupportedError, match="whole number of heads"):
        geometry_of(Workload(workload.fusion, (a, Layout((WIDTH, 192), (1, WIDTH)), *inputs)))


@pytest.mark.parametrize(("rotate", "norm"), heads.BACKWARD.values(), ids=heads.BACKWARD)
def test_the_backward_pass_is_in_the_epilogue_of_the_gemm_that_makes_the_gradient(rotate, norm):
    function, arguments = heads.before_a_gemm(rotate, norm)
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(heads.with_gradient(function), heads.with_gradient(compiled), arguments)
    targets = [str(node.target) for node in fusion_pass.graphs[1].nodes if node.op == "call_function"]
    assert [target for target in targets if re.search("slice_scatter|neg|sum|add|cat", target)] == []


def _assigned(q, other):
    return (q if other is None else other).slice_scatter(q[..., :32] * 2, -1, 16, 48)


def test_a_slice_may_be_inserted_into_the_product_but_into_no_other_tensor():
    for other, is_taken in ((None, True), (r(2, 3, 48, 64), False)):
        function = functools.partial(lambda other, x, w: _assigned(heads.project(x, w, 64), other), other)
        compiled, fusion_pass = cpu.compiled(function, codegen=False)
        assert_right(function, compiled, (r(2, 48, 96), r(192, 96)))
        assert ("slice_scatter" not in fusion_pass.leftovers) == is_taken


@pytest.mark.parametrize(("norm", "slowdown"), [(None, 1.4), (heads.normed, 3)])
def test_work_on_heads_that_is_left_to_inductor_costs_more_than_its_bytes(norm, slowdown):
    function, arguments = heads.rotary(by_halves, 64, norm)
    (plan,) = fuse(function, arguments).plans
    (apart,) = (variant for variant in plan.task.variants if variant.label == "without heads")
    moved = 2 * function(*arguments).nbytes + sum(x.nbytes for x in arguments[2 : 5 if norm else 4])
    assert apart.overheads[0].bytes == round(moved * slowdown)


@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize(("by_head", "order"), [(ByHead(4, 16), (0, 2, 1, 3)), (ByHead(4, 32, True), (1, 0, 2, 3))])
def test_an_output_in_attentions_layout_reads_back_as_the_product(by_head, order, batch):
    plain = tuning.workload(op=None).fusion
    output = replace(plain.outputs[0], by_head=by_head)
    a, b = r(*batch, 12, 8).double(), r(*batch, 8, 32).double()
    (placed,) = interpreter.run(replace(plain, outputs=(output,)), [a, b], torch.float64)
    assert torch.equal(placed, (a @ b).view(3, 4, -1, by_head.width).permute(order).reshape(output.shape((12, 32))))
    assert torch.equal(interpreter.read_back(output, placed, [], 12), (a @ b).view(12, 32))
