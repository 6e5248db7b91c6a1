"""The pass inside real Dynamo and Inductor, on the CPU."""

import logging
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import cutlass_backend
from cutlass_backend import config
from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor import graph_pass
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.inductor.trace import trace
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import Device
from tests.support import cpu
from tests.support.cases import r
from tests.support.numerics import assert_right


def two_outputs(x, w, bias):
    y = F.linear(x, w, bias)
    return y, F.gelu(y) / x.shape[0]


def test_the_wrapper_calls_us_directly_and_adds_no_guard():
    compiled, _ = cpu.compiled(two_outputs, dynamic=True)
    _, (code,) = run_and_get_code(compiled, r(4, 6, 16), r(32, 16), r(32))
    assert "cutlass_backend_load(" in code
    assert "torch.ops.cutlass_backend" not in code.split("def call")[1].replace("# ", "\0").split("\0")[0]
    assert "extern_kernels.addmm" not in code
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, rows, n, k in ((3, 7, 40, 24), (9, 2, 33, 17)):
            assert_right(two_outputs, compiled, (r(batch, rows, k), r(n, k), r(n)))


@pytest.mark.parametrize("function", [two_outputs, lambda x, w, bias: F.linear(x, w, bias).relu()])
def test_cpp_wrapper(function):
    compiled, fusion_pass = cpu.compiled(function, dynamic=True, inductor={"cpp_wrapper": True})
    assert_right(function, compiled, (r(4, 6, 16), r(32, 16), r(32)))
    assert fusion_pass.leftovers == []


def test_a_view_that_two_gemms_read_is_computed_once():
    def function(q, k, w, x):
        both = torch.stack([q, k]).permute(1, 0, 2).reshape(16, 32)
        return both @ w, both.T @ x

    arguments = r(16, 16), r(16, 16), r(32, 64), r(16, 8)
    compiled, fusion_pass = cpu.compiled(function, min_gemm_size=16 * 32 * 64)
    _, (code,) = run_and_get_code(compiled, *arguments)
    assert fusion_pass.leftovers.count("mm") == 1
    assert code.split("def call")[1].count("empty_strided_cpu(") <= 4  # the stack, its copy, and the two products
    assert_right(function, compiled, arguments)


def test_a_producer_writes_the_padded_layout_with_no_copy():
    def function(a, b):
        return a.sin() @ b

    compiled, fusion_pass = cpu.compiled(function)
    _, (code,) = run_and_get_code(compiled, r(16, 37), r(37, 16))
    assert fusion_pass.plans[0].task.variants[0].overheads[0].bytes == 0
    assert "= empty_strided_cpu((16, 37), (64, 1)" in code
    assert code.count("= empty_strided_cpu(") == 2
    assert_right(function, compiled, (r(16, 37), r(37, 16)))


def test_max_autotune_tries_the_other_layouts():
    _, fusion_pass = cpu.rewritten(
        lambda a, b: (a.sin() @ b).cumsum(0).sum(), (r(16, 16), r(16, 16)), max_autotune=True
    )
    _, free = cpu.rewritten(lambda a, b: (a.sin() @ b).argmax(0), (r(16, 16), r(16, 16)), max_autotune=True)
    assert [variant.label for variant in free.plans[0].task.variants] == [
        "whole",
        "whole, A transposed",
        "whole, output transposed",
    ]
    assert all(variant.overheads[0].bytes == 16 * 16 * 2 for variant in fusion_pass.plans[0].task.variants[1:])


def test_named_sizes_set_the_symbols():
    x, w = r(4, 100, 16), r(32, 16)
    torch._dynamo.mark_dynamic(x, 1)
    compiled, fusion_pass = cpu.compiled(
        lambda x, w, c: F.linear(x, w) + x[..., :1], codegen=False, tune_sizes=[40, 4096, 4097]
    )
    compiled(x, w, r(32))
    assert [each.layouts[0].shape for each in fusion_pass.plans[0].task.variants[0].workloads] == [(40, 16), (4096, 16)]


def test_the_rival_is_inductors_code_for_the_same_region():
    _, fusion_pass = cpu.compiled(None)
    module = trace(lambda a, b, c: F.gelu(a @ b + c.exp()), (r(2, 8, 16), r(16, 32), r(8, 32)), dynamic=True)
    (plan,) = fusion_pass.plan(module.graph, fusion_pass.options)
    tensors, workload = Tensors(torch.device("cpu")), plan.task.variants[0].workloads[0]
    (result,) = plan.baseline(0)(tensors)()
    assert check.mismatch(workload.fusion, [*tensors.arguments(workload)[:-1], result.view(16, 32)]) is None


@pytest.mark.parametrize("options", [{}, {"contenders": "inductor"}])
def test_a_sum_of_products_under_max_autotune(options):
    def function(a, b, c):
        return (a @ b + a @ c).tanh()

    compiled, fusion_pass = cpu.compiled(
        function, inductor={"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}, **options
    )
    assert_right(function, compiled, (r(16, 16), r(16, 32), r(16, 32)))
    assert len(fusion_pass.plans) == (2 if options else 1)
    assert fusion_pass.leftovers == (["tanh"] if options else [])


def test_the_pass_takes_linear_time():
    def lines_run(layers):
        def model(x, w):
            for _ in range(layers):
                x = x + F.gelu(F.layer_norm(x, (16,)) @ w) @ w
            return x

        module, fusion_pass, count = trace(model, (r(16, 16), r(16, 16))), cpu.cpu_pass(), 0

        def tracer(frame, event, argument):
            nonlocal count
            count += 1
            return tracer

        sys.settrace(tracer)
        try:
            fusion_pass(module.graph)
        finally:
            sys.settrace(None)
        assert len(fusion_pass.fusions) == 2 * layers
        return count

    lines_run(1)
    assert lines_run(100) < 11 * lines_run(10)


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        Counting.calls += 1

    def uuid(self):
        return None


def test_the_backend_chains_the_users_pass_and_logs_refusals(caplog):
    caplog.set_level(logging.DEBUG, "cutlass_backend")
    Counting.calls = 0
    compiled = torch.compile(torch.mm, backend="cutlass", options={"post_grad_custom_post_pass": Counting()})
    assert_right(torch.mm, compiled, (r(16, 16), r(16, 16)))
    (entry,) = cutlass_backend.report()
    assert (Counting.calls, entry.winner) == (1, "inductor")
    assert "not on a CUDA device" in entry.reason
    assert entry.reason in caplog.text


def test_enable_joins_max_autotune_and_disable_undoes_it():
    theirs, a = Counting(), r(16, 16)
    Counting.calls = 0
    with inductor_config.patch(post_grad_custom_post_pass=theirs, max_autotune_gemm_backends="ATEN"):
        cutlass_backend.enable()
        cutlass_backend.enable(epilogue_fusion=False)
        torch.compile(lambda a: a @ a)(a)
        assert len(cutlass_backend.report()) == 0
        torch.compile(lambda a: a @ a.T, mode="max-autotune")(a)
        assert (len(cutlass_backend.report()), Counting.calls) == (1, 2)
        cutlass_backend.disable()
        assert inductor_config.post_grad_custom_post_pass is theirs


def test_the_report_survives_a_hit_in_inductors_cache(monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.Linear(16, 24)).bfloat16().requires_grad_(False), r(16, 16)
    torch.compile(model, backend="cutlass")(x)
    cold = cutlass_backend.report(clear=True)
    torch._dynamo.reset()
    monkeypatch.setattr(FusionPass, "plan", None)
    torch.compile(model, backend="cutlass")(x)
    assert len(cold) == 1
    assert cutlass_backend.report() == cold


def test_inductors_cache_key_follows_options_and_our_source(monkeypatch):
    def key(**options):
        return FusionPass(config.current(**options)).uuid()

    keys = [key(), key(epilogue_fusion=False)]
    monkeypatch.setattr("cutlass_backend.inductor.graph_pass.fingerprint", lambda: "edited")
    assert len({*keys, key()}) == 3
    assert FusionPass(config.current(), (lambda graph: None,)).uuid() is None


def test_inductors_cache_key_follows_the_users_passes():
    class Named(Counting):
        def __init__(self, name):
            self.uuid = lambda: name

    assert len({FusionPass(config.current(), (Named(name),)).uuid() for name in "aba"}) == 2


def test_inductors_cache_key_is_the_same_on_every_machine(tmp_path):
    paths = dict.fromkeys(["cache_dir", "cuda_home", "cutlass_dir", "autotune_log"], tmp_path)
    numbers = dict.fromkeys(["compile_threads", "compile_timeout", "autotune_timeout", "cache_size_limit"], 7)
    elsewhere = config.current(**paths, **numbers, compiler_launcher="sccache", frozen="strict", progress=False)
    Cache(tmp_path).store(Kind.DECISION, "1" * 32, Decision())
    assert FusionPass(elsewhere).uuid() == FusionPass(config.current()).uuid()


def test_an_unsupported_card_gets_one_warning(monkeypatch, caplog):
    class Volta:
        device = Device("V100", 70, 80)

        def __init__(self, index):
            pass

    monkeypatch.setattr(graph_pass, "Gpu", Volta)
    plans = cpu.rewritten(lambda a: a @ a @ a, (r(16, 16),))[1].plans
    for _ in range(2):
        assert [decision.variant for decision in graph_pass.decide(plans, config.current())] == [None, None]
    assert caplog.text.count("need sm_75 or later") == 1
