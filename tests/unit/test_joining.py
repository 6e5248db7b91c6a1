"""`enable()` inside stock torch.compile. The graphs hold only GEMMs, so that Inductor has no C++ to build."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor import compile_fx as compiler
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

import cutlass_backend
from cutlass_backend import config
from cutlass_backend.inductor import joining
from cutlass_backend.inductor.graph_pass import FusionPass

HOOK = "post_grad_custom_post_pass"


class Theirs(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        Theirs.calls += 1

    def uuid(self):
        return None


@pytest.fixture(autouse=True)
def clean_hook():
    Theirs.calls = 0
    with inductor_config.patch({HOOK: None}):
        yield


def multiply(rows=8, grad=False, **how):
    """Compiles anew, and returns the product."""
    torch._dynamo.reset()
    return torch.compile(torch.mm, **how)(torch.randn(rows, 16), torch.randn(16, 24, requires_grad=grad))


def rows_seen():
    return [entry.sizes.m for entry in cutlass_backend.report(clear=True)]


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_plain_enable_says_once_that_it_leaves_graphs_alone_even_from_inductors_cache(caplog):
    cutlass_backend.enable()
    for _ in ("cold", "cached"):
        caplog.clear()
        cutlass_backend.errors._warned.clear()
        multiply()
        multiply()
        assert (rows_seen(), caplog.text.count("enable(every_mode=True) joins every mode")) == ([], 1)


def test_every_mode_does_not_get_the_cached_graph_of_an_idle_pass(caplog):
    cutlass_backend.enable()
    multiply()
    caplog.clear()
    cutlass_backend.enable(every_mode=True, epilogue_fusion=False)
    multiply()
    multiply(32, mode="reduce-overhead")
    assert (rows_seen(), "left to Inductor" in caplog.text) == ([8, 32], False)
    assert getattr(inductor_config, HOOK).uuid() == FusionPass(config.current(epilogue_fusion=False)).uuid()


def test_it_reaches_other_threads_and_a_backward_graph_that_is_compiled_after_disable():
    stock = compiler.compile_fx
    cutlass_backend.enable(every_mode=True)
    product = on_another_thread(multiply, 40, True)
    assert rows_seen() == [40]
    on_another_thread(cutlass_backend.disable)
    on_another_thread(product.backward, torch.ones_like(product))
    assert (rows_seen(), compiler.compile_fx) == ([16], stock)
    multiply()
    assert rows_seen() == []


@pytest.mark.parametrize("where", ["the settings", "the call"])
def test_it_says_once_that_another_pass_has_displaced_it(where, caplog):
    cutlass_backend.enable(every_mode=True)
    if where == "the settings":
        setattr(inductor_config, HOOK, Theirs())
    for _ in range(2):
        multiply(options={HOOK: Theirs()} if where == "the call" else None)
    assert (rows_seen(), Theirs.calls, caplog.text.count("Theirs has displaced our pass")) == ([], 2, 1)


def test_it_is_quiet_and_runs_once_wherever_our_pass_still_runs(caplog):
    cutlass_backend.enable(every_mode=True)
    joined, ours = getattr(inductor_config, HOOK), cutlass_backend.inductor_pass()
    multiply(options={HOOK: lambda graph: joined(graph)})
    multiply(options={HOOK: lambda graph: ours(graph)})
    multiply(backend="cutlass")
    setattr(inductor_config, HOOK, ours)
    multiply(backend="cutlass")
    cutlass_backend.enable(every_mode=True)
    multiply()
    multiply(options={HOOK: None})  # as for Inductor's side of a race
    (graph,) = cutlass_backend.report().graphs
    assert (graph.copies, "left to Inductor" in caplog.text) == (5, False)


def test_under_the_command_a_script_keeps_its_own_pass_and_its_own_options(caplog):
    with joining.by_command():
        cutlass_backend.enable(min_gemm_size=123)
        assert getattr(inductor_config, HOOK).fusion_pass().options.min_gemm_size == 123
        setattr(inductor_config, HOOK, Theirs())
        multiply()
    assert (rows_seen(), Theirs.calls, "left to Inductor" in caplog.text) == ([8], 1, False)


@pytest.mark.parametrize(("bad", "cause"), [({"every_mode": "no"}, "True or False"), ({"frozn": 1}, "'frozen'")])
def test_a_bad_argument_changes_nothing(bad, cause):
    stock = compiler.compile_fx
    with pytest.raises(cutlass_backend.CutlassBackendError, match=cause):
        cutlass_backend.enable(**bad)
    assert (getattr(inductor_config, HOOK), compiler.compile_fx) == (None, stock)
