"""What torch promises its users must hold with the pass too: strides, rounding, order, streams and settings."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as collectives

import cutlass_backend
from cutlass_backend import config
from cutlass_backend.autotune import tuner
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor import graph_pass
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels.spec import Device
from tests.fuzz import ops as fuzz_ops
from tests.support import cpu
from tests.support.cases import double_, r
from tests.support.forms import BF16, int8, with_gradients
from tests.support.numerics import assert_right

FP16 = torch.float16


def whole(*shape, dtype=BF16):
    """Small whole numbers, whose products are exact."""
    return torch.randint(-2, 3, shape).to(dtype)


def labels(fusion_pass):
    return [[variant.label for variant in plan.task.variants] for plan in fusion_pass.plans]


def variant_named(word, function, arguments, **options):
    (offered,) = labels(cpu.rewritten(function, arguments, **options)[1])
    return next(index for index, label in enumerate(offered) if word in label)


# Strides


def writes_to_heads(y):
    double_(y[:, :20].view(16, 2, 10))
    return y + 1


def aliases(y):
    return y.view(2, 8, 36), y.T, y[1:]


LOOK_AT_MEMORY = {
    "as_strided": lambda y: y.as_strided((15, 36), (36, 1), 18) + 1,
    "as_strided of a view": lambda y: y[2:].T.as_strided((8, 8), (9, 1), 80) + 1,
    "as_strided_scatter": lambda y: y.as_strided_scatter(y.new_ones(4, 4), (4, 4), (40, 2), 3),
    "view of another type": lambda y: y.view(torch.int32).view(-1) + 1,
    "custom op": writes_to_heads,
    "the caller": aliases,
    "a copy in another order": lambda y: (y.view(16, 4, 9).permute(2, 0, 1).reshape(9, 64) * 2).as_strided((9,), (7,)),
    "a write in place": lambda y: y.index_put_((torch.tensor([1]),), y.new_ones(())).view(2, 8, 36),
}


@pytest.mark.parametrize("name", LOOK_AT_MEMORY)
def test_padding_reaches_nothing_that_could_tell(name):
    def function(a, b):
        return LOOK_AT_MEMORY[name](a @ b)

    arguments = whole(16, 8), whole(8, 36)
    compiled, fusion_pass = cpu.compiled(function, variant=variant_named("padded", function, arguments))
    got, expected = compiled(*arguments), function(*arguments)
    assert fusion_pass.plans[0].layouts[fusion_pass.variant].restored
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    if name == "the caller":
        assert len({x.untyped_storage().data_ptr() for x in got}) == 1


def test_the_caller_gets_eagers_strides_at_any_size():
    def function(x, w):
        return F.linear(x, w)

    compiled, fusion_pass = cpu.compiled(function, variant=1)
    for rows in (5, 7):
        x, w = whole(3, rows, 8), whole(36, 8)
        torch._dynamo.mark_dynamic(x, 1)
        torch.testing.assert_close(compiled(x, w), function(x, w), rtol=0, atol=0, check_stride=True)
    assert labels(fusion_pass) == [["whole", "whole, output padded"]]


@pytest.mark.parametrize("reader", [lambda a: a.as_strided((9, 9), (37, 2), 1) * 2, lambda a: a.view(4, 4, 37)])
def test_an_operand_is_padded_for_the_gemm_alone(reader):
    def function(a, b):
        a = a + 1
        return a @ b, reader(a)

    compiled, fusion_pass = cpu.compiled(function)
    arguments = whole(16, 37), whole(37, 16)
    torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0, check_stride=True)
    assert fusion_pass.plans[0].layouts[0].relayouts[0].by_copy


def test_nothing_is_transposed_upstream_of_as_strided():
    def function(a, b):
        a = a.sin()
        return (a @ b).flip(0).as_strided((4, 4), (5, 1)).sum(), a.cos().as_strided((4, 4), (5, 1)).sum()

    assert labels(cpu.rewritten(function, (r(16, 16), r(16, 16)), max_autotune=True)[1]) == [["whole"]]


def test_an_odd_vocabulary_is_padded_with_no_copy_in_training():
    def function(x, w):
        return F.cross_entropy(F.linear(x, w).float(), torch.arange(32))

    compiled, fusion_pass = cpu.compiled(function)
    assert_right(with_gradients(function), with_gradients(compiled), (r(32, 16), r(101, 16)))
    assert fusion_pass.fusions[0].outputs[0].padded
    assert "inductor_force_stride_order" not in fusion_pass.leftovers


@pytest.mark.parametrize("transposed", [True, False])
def test_outputs_that_are_views_of_an_operand_share_their_memory(transposed):
    def function(x, w):
        y = x.mT.exp().mT if transposed else x.exp()
        return y.unflatten(0, (1, -1)), y.mT, y @ w

    compiled, fusion_pass = cpu.compiled(function)
    first, second, _ = assert_right(function, compiled, (r(16, 16), r(16, 32)))
    assert first.data_ptr() == second.data_ptr()
    assert bool(fusion_pass.fusions) != transposed


class ReadsSavedMemory(torch.autograd.Function):
    @staticmethod
    def forward(context, y):
        context.save_for_backward(y)
        return y.cumsum(0)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].as_strided((16, 36), (1, 16))


def test_a_backward_graph_undoes_padding_that_it_could_tell():
    def function(a, b):
        return ReadsSavedMemory.apply(a @ b)

    compiled, fusion_pass = cpu.compiled(function)
    assert_right(with_gradients(function), with_gradients(compiled), (whole(16, 8), whole(8, 36)))
    assert fusion_pass.fusions[0].outputs[0].padded


@pytest.mark.parametrize(
    ("view", "absorbed"), [(lambda w: w.as_strided((32, 32), (1, 32)), False), (lambda w: w.T, True)]
)
def test_a_cast_is_absorbed_through_indexing_views_only(view, absorbed):
    def function(x, w):
        return x @ view(w[:, :32].to(x.dtype))

    module, fusion_pass = cpu.rewritten(function, arguments := (r(16, 32), int8(32, 64)))
    assert_right(function, module, arguments)
    assert fusion_pass.fusions[0].product.is_mixed == absorbed


# Rounding


@pytest.mark.parametrize(
    "observe",
    [
        torch.nan_to_num,
        lambda y: y.float().isinf(),
        lambda y: (y * 0.5).isfinite(),
        lambda y: y.float(),
        lambda y: y.float() * 0.5,
        lambda y: y.bfloat16(),
        lambda y: y.float().clamp(-1e6, 1e6).int(),
        lambda y: (y.float() / 16).floor(),
        lambda y: y.float().abs().amax(-1),
    ],
)
def test_what_can_see_an_overflow_or_a_last_bit_sees_eagers(observe):
    def function(a, b):
        return observe(a @ b)

    arguments = 99 * whole(32, 16, dtype=FP16), 67 * whole(16, 64, dtype=FP16)
    module, fusion_pass = cpu.rewritten(function, arguments, contenders="lean")
    assert (arguments[0] @ arguments[1]).isinf().any()
    assert set(fusion_pass.leftovers) <= {"amax"}
    torch.testing.assert_close(module(*arguments), function(*arguments), rtol=0, atol=0)


def test_a_rounding_that_cannot_show_is_skipped():
    def function(a, b, c):
        h = (a @ b * 3 + c).tanh()
        return h, h.float().square()

    _, fusion_pass = cpu.rewritten(function, (r(32, 16), r(16, 32), r(32, 32)))
    assert str(fusion_pass.fusions[0].epilogue).count("bf16(") == 1


# Order


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_keep_their_order(group):
    def function(x, w, u, z):
        first = collectives.all_reduce(F.linear(x, w), "sum", group)
        second = collectives.all_reduce(z, "max", group)
        return first, second, F.linear(x, u)

    compiled, fusion_pass = cpu.compiled(function, contenders="lean")
    _, (code, *_) = run_and_get_code(compiled, r(16, 16), r(16, 16), r(16, 16).requires_grad_(), r(4096, 16))
    assert fusion_pass.fusions[0].product.form is Form.SIBLINGS
    assert code.index("'sum'") < code.index("'max'")


@pytest.mark.parametrize("reorder", [True, False])
def test_ordered_effects_keep_their_order(reorder):
    def function(x, w, scale):
        y = F.linear(x, w) * scale
        return fuzz_ops.effect(y.sum(-1), "first"), fuzz_ops.effect(y, "second")

    compiled, fusion_pass = cpu.compiled(function, contenders="lean", inductor={"reorder_for_peak_memory": reorder})
    with fuzz_ops.recording() as events:
        compiled(r(2, 16), r(32, 16), r(2, 32))
    assert [tag for _, tag in events] == ["first", "second"]
    assert bool(fusion_pass.fusions) != reorder


def test_an_operand_is_computed_before_a_custom_op_overwrites_its_source():
    """The operand is a copy of `x`, in rows that we would pad, and the backward graph reads it too."""

    def function(x, w, u):
        y, other = x @ w, u @ u
        double_(x)
        return y, other

    def gradient(run):
        w = torch.ones(20, 16, dtype=BF16, requires_grad=True)
        run(torch.ones(2, 20, 16, dtype=BF16).mT, w, r(16, 16))[0].sum().backward()
        return w.grad

    compiled, fusion_pass = cpu.compiled(function, inductor={"reorder_for_locality": False})
    assert torch.equal(gradient(compiled), gradient(function))
    assert [bool(plan.task) for plan in fusion_pass.plans[:2]] == [False, True]
    assert "later overwrites" in fusion_pass.plans[0].reason


def test_a_result_that_is_only_looked_at_for_its_shape_is_still_allocated():
    def function(x, w, other):
        y = x @ w
        mask = y.isnan()
        return y.copy_(other), mask

    compiled, fusion_pass = cpu.compiled(function)
    assert_right(function, compiled, (r(16, 32), r(32, 8), r(8)))
    assert [len(fusion.outputs) for fusion in fusion_pass.fusions] == [2]


def test_a_random_input_of_an_epilogue_is_not_hoisted():
    def function(x, w, z):
        y = x @ w
        first, second = torch.rand_like(z), torch.randn_like(z)
        return first, y + second

    _, fusion_pass = cpu.rewritten(function, (r(16, 16), r(16, 16), r(16, 16)))
    assert fusion_pass.fusions[0].epilogue.ops == ["add"]
    assert [name for name in fusion_pass.leftovers if "rand" in name] == ["rand", "randn"]


def test_random_ops_keep_their_order():
    def function(x, w, u, z):
        return torch.poisson(F.linear(x, w)), torch.rand_like(z), F.linear(x, u)

    arguments = torch.eye(16, dtype=BF16), torch.rand(16, 16).to(BF16), r(16, 16).requires_grad_(), r(4096, 16)
    compiled, fusion_pass = cpu.compiled(function, inductor={"fallback_random": True}, contenders="lean")
    results = []
    for each in (compiled, function):
        torch.manual_seed(1)
        results.append(each(*arguments))
    assert fusion_pass.fusions[0].product.form is Form.SIBLINGS
    torch.testing.assert_close(*results)


# Streams


@pytest.mark.parametrize("key", ["stream", "mempool"])
@pytest.mark.parametrize("join", [lambda y, z: (y, z), lambda y, z: y.relu() * z, lambda y, z: y + z])
def test_nothing_is_fused_across_streams_or_pools(key, join):
    def parts(elsewhere):
        module = trace(lambda x, w, v: join(x @ w, x @ v), (r(16, 16), r(16, 16), r(16, 16)))
        module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[1].meta["custom"] = elsewhere
        (fusion_pass := cpu.cpu_pass())(module.graph)
        return fusion_pass.fusions

    assert [fusion.product.parts for fusion in parts({"note": 1})] == [2]
    assert [fusion.product.parts for fusion in parts({key: 1})] == [1, 1]
    assert parts({key: 1})[1].epilogue.ops == []


def test_a_gemm_that_must_run_eagerly_does():
    module = trace(torch.mm, (r(16, 16), r(16, 16)))
    module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[0].meta["should_fallback"] = True
    (fusion_pass := cpu.cpu_pass())(module.graph)
    assert "ATen's own kernel" in fusion_pass.plans[0].reason


# Settings


@contextlib.contextmanager
def no_split_k(name):
    setattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", (False, False))
    yield
    setattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", True)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def carveout():
    torch._C._set_sm_carveout_experimental(8)
    yield
    torch._C._set_sm_carveout_experimental(None)


def batch_invariant():
    if not hasattr(inductor_config, "batch_invariant"):
        pytest.skip("this torch has no batch_invariant")
    return inductor_config.patch(batch_invariant=True)


SETTINGS = {
    "torch's deterministic": deterministic_algorithms,
    "Inductor's deterministic": lambda: inductor_config.patch(deterministic=True),
    "batch_invariant": batch_invariant,
    "bf16 split-K": lambda: no_split_k("bf16"),
    "fp16 split-K": lambda: no_split_k("fp16"),
    "carve-out": carveout,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_the_tuner_and_both_cache_keys(name, monkeypatch):
    class Hopper:
        device = Device("H100", 90, 132)

        def __init__(self, index):
            pass

    def tuned_with():
        asked = []

        def decide(tasks, options, gpu, counts):
            asked.extend((options, task.key(options, gpu.device)) for task in tasks)
            return dict.fromkeys(tasks, Decision())

        monkeypatch.setattr(tuner, "decide", decide)
        fusion_pass = cpu.cpu_pass(contenders=["lean", "cublaslt"])
        plans = fusion_pass.plan(trace(torch.mm, (r(16, 16), r(16, 16))).graph, fusion_pass.options)
        graph_pass.decide(plans, fusion_pass.options)
        return *asked[0], FusionPass(fusion_pass.options).uuid()

    monkeypatch.setattr(graph_pass, "Gpu", Hopper)
    _, usual_key, usual_uuid = tuned_with()
    with SETTINGS[name]():
        options, key, uuid = tuned_with()
    applies = name not in ("fp16 split-K", "carve-out")
    assert (options.split_k, "cublaslt" in options.contenders, key == usual_key) == (not applies,) * 3
    assert uuid != usual_uuid


@pytest.mark.parametrize("name", list(SETTINGS)[:3])
def test_no_race_decides_where_results_must_repeat(name):
    with SETTINGS[name]():
        (plan,) = cpu.rewritten(torch.mm, (r(16, 16), r(16, 16)))[1].plans
    assert ("batch_invariant" if name == "batch_invariant" else "deterministic") in plan.reason


@pytest.mark.parametrize("joined", [False, True], ids=["backend", "enable"])
def test_a_users_pass_is_told_whether_the_graph_is_for_inference(joined):
    if not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"):
        pytest.skip("this torch has no such passes")

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    told = []
    with inductor_config.patch(post_grad_custom_post_pass=Aware()):
        if joined:
            cutlass_backend.enable()
        for x in (r(4, 4), r(4, 4).requires_grad_()):
            torch.compile(torch.mm, backend="inductor" if joined else "cutlass")(x, x)
    assert told == [True, False]


def test_an_idle_enable_does_not_share_the_key_of_the_active_pass():
    cutlass_backend.enable()
    active = FusionPass(config.current()).uuid()
    assert inductor_config.post_grad_custom_post_pass.uuid() not in (None, active)
    with inductor_config.patch(max_autotune=True):
        assert inductor_config.post_grad_custom_post_pass.uuid() == active


# Large graphs


def turned(x, times):
    for _ in range(times):
        x = x.T
    return x


def negated(x, times):
    for _ in range(times):
        x = -x
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: turned(a.sin(), 1200) @ b,
        lambda a, b: a @ turned(b.to(torch.int8).to(a.dtype), 1200),
        lambda a, b: turned(a @ b, 1200).sin(),
        lambda a, b: a @ b * negated(a, 120),
    ],
    ids=["views before", "views after a cast", "views after", "producers"],
)
def test_long_chains_need_no_deep_recursion(function, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda module, *_, **__: module)
    arguments = whole(16, 16), whole(16, 16)
    module, fusion_pass = trace(function, arguments), cpu.cpu_pass()
    assert fusion_pass.plan(module.graph, fusion_pass.options)[0].baseline(0)
    fusion_pass(module.graph)
    module.recompile()
    assert "mm" not in fusion_pass.leftovers
    assert_right(function, module, arguments)


def test_many_readers_take_linear_time():
    def calls_made(readers):
        module = trace(lambda a: [y + i for y in [a @ a] for i in range(1, readers)], (r(16, 16),))
        fusion_pass, count = cpu.cpu_pass(), 0

        def profiler(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(profiler)
        try:
            fusion_pass(module.graph)
        finally:
            sys.setprofile(None)
        assert len(fusion_pass.fusions[0].outputs) == 6
        return count

    calls_made(10)
    assert calls_made(200) < 7 * calls_made(40)
