"""`inductor_pass()`, and what vLLM 0.36 demands of the pass in its `inductor_compile_config`."""

import copy
import json
import pickle
import sys
import types

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

import cutlass_backend
from cutlass_backend import config
from cutlass_backend.inductor.trace import trace
from tests.support.cases import r
from tests.support.numerics import assert_right
from tests.support.takeover import take_every_gemm

HOOK = "post_grad_custom_post_pass"
COPIES = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def start_vllm(monkeypatch):
    """As in a new process of vLLM's. Returns the class that every pass must be an instance of."""
    module = types.ModuleType("vllm.compilation.passes.inductor_pass")
    module.InductorPass = type("InductorPass", (CustomGraphPass,), {})
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module.InductorPass


class Manager(CustomGraphPass):
    """vLLM puts its own pass on the hook. That asks ours whether it applies, and hashes our key as JSON."""

    def __init__(self, ours):
        self.ours = ours

    def __call__(self, graph):
        if self.ours.is_applicable_for_range(types.SimpleNamespace(start=1, end=8192)):
            self.ours(graph)

    def uuid(self):
        return json.dumps([self.ours.uuid()])


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_has_the_options_and_the_key_of_the_original(duplicate):
    with config.patch(split_k=False):
        ours = cutlass_backend.inductor_pass(tune_sizes=[64], deny_kernels="pingpong")
    twin = duplicate(ours)
    assert (twin, twin.options.split_k, type(twin.uuid())) == (ours, False, str)
    assert twin.uuid() == ours.uuid() != cutlass_backend.inductor_pass().uuid()


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(cutlass_backend.CutlassBackendError, match="did you mean 'frozen'"):
        cutlass_backend.inductor_pass(frozn=True)


@pytest.mark.parametrize("duplicate", COPIES)
def test_it_is_an_instance_of_vllms_class_in_every_process(duplicate, monkeypatch):
    early = cutlass_backend.inductor_pass()
    assert "vllm" not in sys.modules
    in_a_worker = start_vllm(monkeypatch)
    assert isinstance(duplicate(early), in_a_worker)
    in_the_engine = start_vllm(monkeypatch)
    assert isinstance(cutlass_backend.inductor_pass(), in_the_engine)


@pytest.mark.parametrize("wrap", [lambda ours: ours, Manager], ids=["on the hook", "inside a framework's pass"])
def test_it_takes_gemms_in_the_default_mode_and_inductor_caches_the_graph(wrap, monkeypatch):
    seen = take_every_gemm(monkeypatch)
    hook = wrap(cutlass_backend.inductor_pass(min_gemm_size=0))
    for _ in ("cold", "cached"):
        torch._dynamo.reset()
        assert_right(torch.mm, torch.compile(torch.mm, options={HOOK: hook}), (r(16, 48), r(48, 32)))
    assert [[bool(plan.task) for plan in graph] for graph in seen] == [[True]]


def test_it_accepts_a_graph_that_other_passes_have_left_untidy(monkeypatch):
    def function(a, b):
        return (a @ b).relu()

    take_every_gemm(monkeypatch)
    arguments = r(16, 16), r(16, 16)
    module = trace(function, arguments)
    product, relu = (node for node in module.graph.nodes if node.op == "call_function")
    with module.graph.inserting_after(relu):
        module.graph.call_function(torch.ops.aten.cumsum.default, (product, 0)).meta.update(product.meta)
    product.prepend(relu)
    cutlass_backend.inductor_pass(min_gemm_size=0)(module.graph)
    module.recompile()
    assert [str(node.target) for node in module.graph.nodes if node.op == "call_function"] == [
        "cutlass_backend.gemm.default"
    ]
    assert_right(function, module, arguments)
