"""Which GEMMs are tuned, at which sizes, and how the others are reported."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_backend
from cutlass_backend import config
from cutlass_backend.autotune.task import INDUCTOR, Decision, Trial
from cutlass_backend.inductor.aten import gemms
from cutlass_backend.inductor.compat import lowering
from cutlass_backend.inductor.plan import alternatives
from cutlass_backend.inductor.trace import trace
from cutlass_backend.inductor.translate.translator import Translator
from cutlass_backend.ir.problem import geometry_of
from tests.support import cpu
from tests.support.cases import r
from tests.support.forms import BF16, projections
from tests.support.numerics import assert_right


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plans_for(function, *arguments, **options):
    """With the default `min_gemm_size`."""
    fusion_pass = cpu.CpuPass(config.current(**options))
    return fusion_pass.plan(trace(function, arguments).graph, fusion_pass.options)


def parts_tuned(plans):
    return [plan.layouts[0].fusion.product.parts if plan.task else None for plan in plans]


QKV = (meta(1, 4096), meta(4096, 4096), meta(1024, 4096), meta(1024, 4096))


def test_k_and_v_are_tuned_with_q_but_not_on_their_own():
    plans = plans_for(projections, *QKV)
    assert parts_tuned(plans) == [3, 1, None, None]
    assert "below min_gemm_size" in plans[-1].reason


def test_an_explicit_size_judges_each_gemm():
    assert parts_tuned(plans_for(projections, *QKV, min_gemm_size=2**23)) == [1, None, None]


def test_siblings_that_are_small_even_together_are_not_tuned():
    assert parts_tuned(plans_for(projections, meta(1, 1024), meta(1024, 1024), meta(1024, 1024))) == [None, None]


@pytest.mark.parametrize(("together", "kept"), [(1.15, 1), (1.08, 3)])
def test_a_joint_launch_must_save_more_than_its_largest_part(together, kept):
    def won(speedup, inductor):
        return Decision(0, speedup=speedup, trials=(Trial(INDUCTOR, "", plans[0].sizes, inductor, final=True),))

    plans = plans_for(projections, *QKV)
    decisions = [won(together, 20.0), won(1.2, 10.0), Decision(), Decision()]  # Q alone makes the three 1.09x faster
    assert len(alternatives.keep_best(dict(zip(plans, decisions, strict=True)))) == kept


@pytest.mark.parametrize(("epilogue", "tuned"), [(torch.relu, 1), (lambda y: y, None)])
def test_a_thin_gemm_is_tuned_if_it_saves_a_pass(epilogue, tuned):
    assert parts_tuned(plans_for(lambda a, b: epilogue(a @ b), meta(4096, 16), meta(16, 4096))) == [tuned]


def rows_tuned(first, n=3072, most=None, least=2, epilogue=F.gelu, **options):
    x = r(first, 768)
    torch._dynamo.mark_dynamic(x, 0, **({"min": least, "max": most} if most else {}))
    compiled, fusion_pass = cpu.compiled(
        lambda x, w: epilogue(F.linear(x, w)), codegen=False, min_gemm_size=None, **options
    )
    compiled(x, r(n, 768))
    (plan,) = fusion_pass.plans
    return [geometry_of(each).sizes.m for each in plan.task.variants[0].workloads] if plan.task else []


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        ({"first": 96}, [16384]),
        ({"first": 512}, [512, 16384]),
        ({"first": 4096, "n": 512}, [4096]),
        ({"first": 8, "n": 32768}, [8, 4096]),
        ({"first": 96, "most": 2000}, [2000]),
        ({"first": 96, "most": 200}, []),
        ({"first": 96, "tune_sizes": [64, 1024]}, [64, 1024]),
    ],
)
def test_a_small_first_call_is_also_tuned_for_large_ones(call, rows):
    assert rows_tuned(**call) == rows


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        ({"first": 8192}, [8192, 16]),
        ({"first": 8192, "least": 100, "most": 9000}, [8192, 100]),
        ({"first": 8, "n": 32768}, [8, 4096]),
        ({"first": 96, "tune_sizes": [1024]}, [1024]),
    ],
)
def test_a_gemm_with_no_fast_fallback_is_also_tuned_for_few_rows(call, rows):
    assert rows_tuned(**call, epilogue=lambda y: y.amax(-1)) == rows


def test_a_weights_gradient_is_tuned_for_many_tokens_with_no_new_guard():
    def function(x, w):
        return F.linear(x, w).relu()

    def step(forward):
        return lambda x, w: torch.autograd.grad(forward(x, leaf := w.detach().requires_grad_()).sum(), leaf)

    compiled, fusion_pass = cpu.compiled(function, codegen=False, min_gemm_size=None)
    for rows in (24, 300):
        torch._dynamo.mark_dynamic(x := r(rows, 256).round(), 0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(step(function), step(compiled), (x, r(512, 256).round()))
    tuned = [geometry_of(plan.task.variants[0].workloads[0]).sizes for plan in fusion_pass.plans]
    assert [(sizes.m, sizes.k) for sizes in tuned] == [(16384, 256), (512, 16384)]


def test_each_node_is_translated_once(monkeypatch):
    translated, compute = [], Translator._compute
    monkeypatch.setattr(
        Translator, "_compute", lambda self, node, *rest: (translated.append(node), compute(self, node, *rest))[1]
    )
    plans = plans_for(lambda *xs: [y.relu() for y in projections(*xs)], *QKV)
    assert plans[0].task
    assert len(translated) == len(set(translated)) == 6


def test_a_joined_launch_names_every_module():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16, bias=False) for name in "qkv"})

        def forward(self, x):
            return [self.inner[name](x) for name in "qkv"]

    compiled, _ = cpu.compiled(Attention().to(BF16).requires_grad_(False), codegen=False)
    compiled(r(16, 16))
    (entry,) = cutlass_backend.report()
    assert entry.place.startswith("inner.q, k, v (test_planning.py:")


@torch.library.custom_op("cutlass_backend_tests::fancy_gemm", mutates_args=())
def fancy_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


fancy_gemm.register_fake(lambda a, b: a @ b)


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (torch._grouped_mm, (meta(2, 16, 16), meta(16, 32), meta(2, dtype=torch.int32)), "groups are of columns"),
        (
            lambda x, w, scales: torch._weight_int4pack_mm(x, w, 32, scales),
            (meta(8, 128), meta(2, 2, 32, 2, dtype=torch.int32), meta(4, 16, 2)),
            "8 inner tiles",
        ),
        (fancy_gemm, (meta(8, 8), meta(8, 8)), "fancy_gemm.default is not supported"),
    ],
)
def test_a_gemm_that_we_do_not_take_is_reported(function, arguments, reason):
    cpu.rewritten(function, arguments)
    (entry,) = cutlass_backend.report()
    assert reason in entry.reason
    assert (entry.dtype, entry.winner) == ("bfloat16", INDUCTOR)
    assert reason in str(cutlass_backend.report())


def test_other_ops_are_not_taken_for_gemms():
    def function(x):
        return torch.ops.aten._upsample_bilinear2d_aa(x, [8, 8], False).cummax(0)[0].lgamma().cummin(0)[0]

    assert not any(map(gemms.is_gemm_like, trace(function, (meta(1, 1, 4, 4),)).graph.nodes))


def test_a_plan_does_not_depend_on_what_the_process_compiled_before(monkeypatch):
    def function(x, w):
        return torch.cat([(x @ w).float().relu(), x.float()])

    monkeypatch.setattr(lowering, "fallbacks", set(lowering.fallbacks) - {torch.ops.aten.cat.default})
    arguments = r(64, 64), r(64, 64)
    before = cpu.rewritten(function, arguments)[1].fusions
    lowering.fallback_handler(torch.ops.aten.cat.default)  # as Inductor does for a cat of int8 tensors on a CPU
    assert cpu.rewritten(function, arguments)[1].fusions == before
