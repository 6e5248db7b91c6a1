"""Grouped GEMMs, gathers and scatters: what is matched, what is left alone, and that both stay right."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from cutlass_backend import config
from cutlass_backend.autotune.ahead import device_for
from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.routing import Indices, Offsets
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import LaunchError, UnsupportedError
from cutlass_backend.inductor.aten.views import base
from cutlass_backend.inductor.plan import baseline
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.fusion import Layout
from cutlass_backend.ir.problem import Sizes, classify, geometry_of
from cutlass_backend.ir.product import Form, Ragged
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import Binary
from cutlass_backend.runtime import dispatch, fallback
from cutlass_backend.runtime.program import Choice, Program, decode
from tests.support import cpu, experts, routed
from tests.support.cases import r
from tests.support.experts import grouped
from tests.support.numerics import assert_right

CPU = torch.device("cpu")


def traits(fusion):
    product = fusion.product
    words = [product.ragged.name.lower()] if product.groups else []
    words += [product.form.name.lower()] * (product.form is not Form.SINGLE)
    words += [f"{slot.side} {slot.role.value}" for slot in product.index_slots]
    words += ["bias"] * any(read.row_index is not None for read in fusion.inputs)
    return ", ".join(words + ["scatter"] * any(output.row_index is not None for output in fusion.outputs))


def fuse(function, *arguments, **options):
    module, fusion_pass = cpu.rewritten(function, arguments, **options)
    assert_right(function, module, arguments)
    return fusion_pass


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def index(count, rows):
    return torch.randint(-rows, rows, (count,))


FORWARD = {
    experts.one_weight: ["rows, gated, a row_index", "rows, scatter"],
    experts.two_weights: ["rows, gated, a row_index", "rows, scatter"],
    experts.with_biases: ["rows, a row_index, bias", "rows, bias, scatter"],
    experts.some_elsewhere: ["rows, gated, a row_index", "rows, scatter"],
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("block", FORWARD, ids=lambda block: block.__name__)
def test_an_expert_block_is_two_launches(block, dynamic):
    compiled, fusion_pass = cpu.compiled(block, codegen=False)
    for tokens in (37, 50)[: 1 + dynamic]:
        arguments = experts.arguments(block, tokens)
        for argument in arguments[: 3 * dynamic]:
            torch._dynamo.mark_dynamic(argument, 0)
        assert_right(block, compiled, arguments)
    assert [*map(traits, fusion_pass.fusions)] == FORWARD[block]
    assert {"_grouped_mm", "index_put", "index_put_", "where", "empty"}.isdisjoint(fusion_pass.leftovers)


@pytest.mark.parametrize("block", FORWARD, ids=lambda block: block.__name__)
def test_all_grouped_gemms_of_the_backward_pass_are_taken(block):
    compiled, fusion_pass = cpu.compiled(block, codegen=False)
    assert_right(experts.with_gradients(block), experts.with_gradients(compiled), experts.arguments(block, 37))
    assert "_grouped_mm" not in fusion_pass.leftovers
    weights = [fusion for fusion in fusion_pass.fusions if fusion.product.ragged is Ragged.K]
    assert len(weights) == sum(len(shape) == 2 for shape in experts.BLOCKS[block])
    assert any(fusion.product.form is Form.SUMMED for fusion in fusion_pass.fusions) == (block is experts.two_weights)


@pytest.mark.parametrize("block", FORWARD, ids=lambda block: block.__name__)
def test_training_neither_copies_the_tokens_nor_adds_their_gradients_atomically(block):
    compiled, fusion_pass = cpu.compiled(block, codegen=block is experts.one_weight)
    assert_right(experts.with_gradients(block), experts.with_gradients(compiled), experts.arguments(block, 37))
    forward, backward = fusion_pass.graphs
    copies = [x for x in forward.output_node().all_input_nodes if base(x).target is torch.ops.aten.index.Tensor]
    assert [x for x in copies if experts.WIDTH in x.meta["val"].shape] == []
    assert "a row_index" in traits(fusion_pass.fusions[0])
    assert any("k_index" in traits(fusion) for fusion in fusion_pass.fusions) == (block is not experts.two_weights)
    atomics = [x for x in backward.nodes if "index_put" in str(x.target) and x.args[3:] == (True,)]
    assert (37, experts.WIDTH) not in [x.meta["val"].shape for x in atomics]


@pytest.mark.parametrize(
    ("tokens", "is_rewritten"),
    [
        (lambda order: order // 4, True),
        (lambda order: torch.arange(10).repeat_interleave(4)[order], True),
        (lambda order: torch.arange(10)[:, None].expand(-1, 4).reshape(-1)[order], True),
        (lambda order: torch.arange(10).repeat(4)[order], False),
        (lambda order: order // 5, False),
        (lambda order: order.clamp(max=30) // 4, False),
    ],
)
def test_only_an_index_that_names_each_token_equally_often_is_summed_by_a_gather(tokens, is_rewritten):
    def function(total, keys, values):
        return total.index_put((tokens(keys.argsort()),), values, accumulate=True)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(function, compiled, (r(10, 32), torch.randperm(40), r(40, 32)))
    assert ("sum" in fusion_pass.leftovers) == is_rewritten


@pytest.mark.parametrize("block", experts.ADDING_BLOCKS, ids=lambda block: block.__name__)
def test_other_spellings_gather_in_the_loads_and_have_no_atomics(block):
    compiled, fusion_pass = cpu.compiled(block, codegen=False)
    assert_right(experts.with_gradients(block), experts.with_gradients(compiled), experts.arguments(block, 37))
    assert traits(fusion_pass.fusions[0]) == "rows, gated, a row_index"
    assert {"_grouped_mm", "gather", "scatter_add", "index_add"}.isdisjoint(fusion_pass.leftovers)


@pytest.mark.parametrize(
    "add",
    [
        lambda total, tokens, values: total.index_add(0, tokens, values, alpha=2),
        lambda total, tokens, values: total.T.contiguous().index_add(1, tokens, values.T),
        lambda total, tokens, values: total.scatter_add(0, tokens[:, None].expand(-1, 16), values),
        lambda total, tokens, values: total.scatter_add(0, tokens[None].expand(32, -1)[:, :32], values),
        lambda total, tokens, values: total.gather(0, tokens[:, None].expand(-1, 16)),
        lambda total, tokens, values: total.gather(1, tokens[:, None].expand(-1, 32)[:10]),
    ],
)
def test_a_near_miss_of_those_spellings_is_left_alone(add):
    def function(total, keys, values):
        return add(total, keys.argsort() // 4, values)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(function, compiled, (r(10, 32), torch.randperm(40), r(40, 32)))
    assert "index" not in fusion_pass.leftovers


@pytest.mark.parametrize("spelling", ["scatter_add", "index_add", "index_put"])
def test_a_sum_by_token_keeps_its_strides_if_it_starts_from_a_transposed_tensor(spelling):
    def function(total, keys, values):
        tokens = keys.argsort() // 4
        if spelling == "index_put":
            return total.index_put((tokens,), values, accumulate=True)
        index = tokens[:, None].expand(-1, 32) if spelling == "scatter_add" else tokens
        return getattr(total, spelling)(0, index, values)

    arguments = r(32, 10).T, torch.randperm(40), r(40, 32)
    compiled, _ = cpu.compiled(function, codegen=False)
    with_stock = cpu.compiled(lambda *given: function(*given), codegen=False, epilogue_fusion=False)[0]
    assert assert_right(function, compiled, arguments).stride() == with_stock(*arguments).stride()


def _back(order, places=lambda count: torch.arange(count)):
    return torch.zeros_like(order).index_put((order,), places(len(order)))


@pytest.mark.parametrize(
    ("back", "is_rewritten"),
    [
        (_back, True),
        (lambda order: order.argsort(), True),
        (lambda order: _back(order, lambda count: torch.arange(count) // 2), False),
        (lambda order: _back(order.clamp(max=30).sort().values), False),
    ],
)
def test_the_gradient_of_a_gather_by_a_permutation_is_a_gather(back, is_rewritten):
    def function(x, w, keys):
        return (x @ w)[back(keys.argsort())]

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(*map(experts.with_gradients, (function, compiled)), (r(40, 32), r(32, 16), torch.randperm(40)))
    atomics = [x for x in fusion_pass.graphs[1].nodes if "index_put" in str(x.target) and x.args[3:] == (True,)]
    assert bool(atomics) != is_rewritten


@pytest.mark.parametrize(("terms", "width", "is_unrolled"), [(8, 64, True), (20, 64, False), (8, 8, False)])
def test_a_sum_of_eight_experts_is_no_reduction_for_inductor(terms, width, is_unrolled):
    def function(x, w, ends):
        return grouped(x, w, ends).view(-1, terms, width).sum(1)

    compiled, fusion_pass = cpu.compiled(function, codegen=is_unrolled)
    arguments = r(80, 16), r(2, 16, width), offsets(30, 80)
    _, sources = run_and_get_code(assert_right, function, compiled, arguments)
    assert ("sum" not in fusion_pass.leftovers) == len(sources) == is_unrolled
    assert not any("tmp_acc" in source for source in sources)


def test_a_gates_operand_is_written_once():
    def function(x, i, gate, up):
        rows = x[i]
        return F.silu(rows @ gate) * (rows @ up)

    compiled, fusion_pass = cpu.compiled(function, variant=1)
    _, (source,) = run_and_get_code(assert_right, function, compiled, (r(9, 32), index(40, 9), r(32, 16), r(32, 16)))
    assert fusion_pass.plans[0].layouts[1].label == "gated, whole, gather apart"
    assert source.count("empty_strided_cpu((40, 32)") == 1


def test_inductor_keeps_a_computed_operand_of_its_grouped_gemm_transposed():
    """Row-major, it would fail an assertion in torch's CUDA kernel: in the race, and in the graph after a lost one."""

    def function(x, i, y, ends):
        return grouped(x[i].T, y, ends)

    arguments = r(9, 32), index(40, 9), r(40, 16), offsets(7, 40)
    fusion_pass = cpu.cpu_pass()
    (plan,) = fusion_pass.plan(trace(function, arguments).graph, fusion_pass.options)
    compiled, _ = cpu.compiled(function, min_gemm_size=2**40)
    _, (raced,) = run_and_get_code(baseline.compile_baseline, plan.baseline_region, {})
    _, (left,) = run_and_get_code(assert_right, function, compiled, arguments)
    assert ["(32, 40), (1, 32)" in source for source in (raced, left)] == [True, True]


@pytest.mark.parametrize(("dtype", "is_taken"), [(torch.int32, True), (torch.int64, False)])
def test_transformers_op_for_fp16_is_a_grouped_gemm(dtype, is_taken):
    pytest.importorskip("transformers.integrations.moe")

    def function(x, w, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, w, ends).relu()

    fusion_pass = fuse(function, r(40, 32).half(), r(3, 32, 16).half(), offsets(7, 7, 33).to(dtype))
    assert [*map(traits, fusion_pass.fusions)] == ["rows"] * is_taken


def test_inductor_generates_code_around_the_calls():
    block = experts.some_elsewhere
    compiled, fusion_pass = cpu.compiled(block)
    assert_right(block, compiled, experts.arguments(block, 37))
    assert [*map(traits, fusion_pass.fusions)] == FORWARD[block]


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x, i, w: x[i] @ w, (32, 16), "a row_index"),
        (lambda x, i, w: w @ x[i].T, (16, 32), "b row_index"),
        (lambda x, i, w: w @ x[i], (16, 40), "b k_index"),
        (lambda x, i, w: x[i].T @ w, (40, 16), "a k_index"),
        (lambda x, i, w: grouped(w.T, x[i], offsets(7, 7, 40)), (40, 16), "k, b k_index"),
    ],
)
def test_either_operand_is_gathered_along_either_axis(function, shape, expected):
    fusion_pass = fuse(function, r(9, 32), index(40, 9), r(*shape))
    assert [*map(traits, fusion_pass.fusions)] == [expected]
    assert "index" not in fusion_pass.leftovers


def overwritten(x, i, w):
    rows = x[i]
    x.zero_()
    return rows @ w


NEAR_MISSES = {
    "read elsewhere": lambda x, i, w: ((rows := x[i]) @ w, rows.sum()),
    "masked with ones": lambda x, i, w: x[i].masked_fill(i[:, None] > 3, 1) @ w,
    "masked by column": lambda x, i, w: x[i].masked_fill(torch.arange(32) > 3, 0) @ w,
    "reshaped": lambda x, i, w: x[i].view(32, 40).T @ w,
    "of columns": lambda x, i, w: x.T[:, i].T.contiguous() @ w,
    "source overwritten": overwritten,
    "odd rows": lambda x, i, w: x[:, :30][i] @ w[:30],
    "not a permutation": lambda x, i, w: torch.zeros(9, 16).to(w).index_put((torch.arange(9).flip(0),), x @ w),
    "accumulated": lambda x, i, w: torch.ones(9, 16).to(w).index_put((i[:9].argsort(),), x @ w, accumulate=True),
    "into a larger tensor": lambda x, i, w: torch.zeros(12, 16).to(w).index_put((i[:9].argsort(),), x @ w),
    "scattered by column": lambda x, i, w: torch.zeros(16, 9).to(w).index_put((i[:16].argsort(),), (x @ w).T),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert [*map(traits, fuse(NEAR_MISSES[name], r(9, 32), index(40, 9), r(32, 16)).fusions)] == [""]


def test_nothing_is_fused_past_a_scatter():
    def function(x, w, keys, scale):
        y = x @ w
        y = torch.empty_like(y).index_copy(0, keys.argsort(), y)
        return y * scale, y.float().sum(1)

    fusion_pass = fuse(function, r(40, 32), r(32, 128), torch.randperm(40), r(40, 1))
    assert [traits(choice.fusion) for choice in fusion_pass.plans[0].layouts if choice.label != "plain"] == ["scatter"]
    assert {"mul", "sum"} <= set(fusion_pass.leftovers)


def test_with_no_kernel_for_the_routing_the_epilogue_is_still_fused():
    def function(x, i, w, bias):
        return (x[i] @ w + bias[i]).relu()

    (fusion,) = fuse(function, r(9, 512), index(40, 9), r(512, 16), r(9, 16), contenders=["sm80"]).fusions
    assert (traits(fusion), fusion.epilogue.ops) == ("", ["add", "relu"])


def test_fp8_groups_have_a_scale_for_each_row_and_for_each_column_of_each_expert():
    def function(x, w, x_scales, w_scales, ends):
        y = torch._scaled_grouped_mm(x, w.mT, x_scales.abs(), w_scales, ends, out_dtype=torch.bfloat16)
        gate, up = y.chunk(2, -1)
        return F.silu(gate) * up

    x, w = (r(*shape).to(torch.float8_e4m3fn) for shape in [(32, 48), (3, 32, 48)])
    x_scales, w_scales, ends = torch.rand(32), torch.rand(3, 32), offsets(5, 5, 32)
    module, fusion_pass = cpu.rewritten(function, (x, w, x_scales, w_scales, ends))
    assert [*map(traits, fusion_pass.fusions)] == ["rows, gated"]
    gate, up = grouped(x.double() * x_scales[:, None], (w.double() * w_scales[..., None]).mT, ends).chunk(2, -1)
    torch.testing.assert_close(module(x, w, x_scales, w_scales, ends).double(), F.silu(gate) * up, rtol=0.03, atol=0.01)


@pytest.mark.parametrize(
    ("a", "b", "count", "reason"),
    [
        (r(32, 64).T, r(3, 32, 16), 3, "contiguous along the axis"),
        (r(16, 64), r(64, 16), 3, "contiguous along the axis"),
        (r(64, 8), r(1025, 8, 8), 1025, "the limit is 1024"),
    ],
)
def test_lean_refuses_groups_past_its_limits(a, b, count, reason):
    fusion_pass = cpu.cpu_pass()
    (plan,) = fusion_pass.plan(trace(grouped, (a, b, offsets(*[64] * count))).graph, fusion_pass.options)
    workload = plan.task.variants[0].workloads[0]
    with pytest.raises(UnsupportedError, match=reason):
        FAMILIES["lean"].accept(classify(workload.fusion, geometry_of(workload)), 90)


def test_a_grouped_gemm_is_as_large_as_its_average_group():
    def sizes(*shapes):
        a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
        a = a.T if b.dim() == 2 else a
        return cpu.rewritten(grouped, (a, b, torch.empty(128, dtype=torch.int32, device="meta")))[1].plans[0].sizes

    assert sizes((196608, 256), (128, 256, 1536)) == Sizes(128, 1536, 1536, 256)
    assert sizes((8, 256), (128, 256, 1536)) == Sizes(8, 1, 1536, 256)
    assert sizes((196608, 256), (196608, 1536)) == Sizes(128, 256, 1536, 1536)


@pytest.mark.parametrize("block", FORWARD, ids=lambda block: block.__name__)
def test_inductors_code_is_raced_on_valid_routing(block):
    """An index out of range, or offsets that fall, would end the user's process with a device-side assertion."""
    fusion_pass = cpu.cpu_pass()
    for plan in fusion_pass.plan(trace(block, experts.arguments(block, 37)).graph, fusion_pass.options):
        extraction = baseline._Extraction(plan.baseline_region, {})
        routing = {content for _, _, content in extraction.requests if not isinstance(content, int)}
        assert {Offsets(74), Indices(37 if plan.layouts[0].fusion.product.index_slots else 74)} <= routing
        (result,) = extraction.module(*Tensors(CPU, exact=False).take(extraction.requests))
        assert result.isfinite().all()


def test_screening_has_skewed_routing_and_the_race_has_even():
    def groups(exact):
        (ends,) = Tensors(CPU, exact).take([(routed.I32, Layout((16,), (1,)), Offsets(16000))])
        return ends.diff(prepend=ends.new_zeros(1))

    skewed, even = groups(exact=True), groups(exact=False)
    assert (skewed.min(), skewed.sum(), even.sum()) == (0, 15750, 16000)
    assert skewed.max() > 1500 > 1200 > even.max() >= even.min() > 800


@pytest.mark.parametrize("seed", range(len(routed.KINDS)))
def test_the_unfused_path_agrees_with_the_interpreter_and_the_check_finds_one_wrong_row(seed):
    workload, _ = routed.trial(seed, 1, largest=200).runs[0]
    fusion, layouts = workload.fusion, (*workload.layouts, *workload.output_layouts)
    for routing in ("unrouted_tail", "nonsense"):
        arguments = routed.arguments(workload, routing, "cpu")
        dispatch.check_arguments(fusion, arguments)
        fallback.runner(fusion, layouts, None)(arguments, ())
        outputs = fusion.arguments(arguments).outputs
        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            torch.testing.assert_close(output.double(), exact, rtol=0.13, atol=0.05)
            output.copy_(exact)
        assert check.mismatch(fusion, arguments) is None
        outputs[0][..., -1, :] = 99
        assert "wrong result" in check.mismatch(fusion, arguments)


def test_a_call_with_another_number_of_groups_is_refused():
    workload, _ = routed.trial(0, 1).runs[0]
    a, b, ends, *others = routed.arguments(workload, "random", "cpu")
    with pytest.raises(LaunchError, match="groups"):
        dispatch.check_arguments(workload.fusion, [a, b, ends.repeat(2), *others])


def test_a_grouped_call_of_any_size_gets_a_kernel():
    trial = routed.trial(1, 1)
    binary = Binary(trial.spec, "", "")
    choices = (Choice(Sizes(8, 512, 512, 16)), Choice(Sizes(8, 512, 512, 1024), binary, speedup=1.02))
    program = decode(Program(trial.runs[0][0].fusion, choices, None, config.current()).encode())
    for k in (16, 100, 10**5):
        assert program.choose(trial.spec.problem, Sizes(8, 512, 512, k), device_for(90)).binary == binary
