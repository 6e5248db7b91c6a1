"""Kernels that take a norm or write a key-value cache: end to end."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.task import Sample
from cutlass_backend.inductor.joint import norms
from tests.gpu.test_forms import assert_ran
from tests.gpu.test_standalone import assert_right_and_clean, program
from tests.support import decoding, launches
from tests.support.forms import with_gradients
from tests.support.gpu import forced
from tests.support.heads import normed
from tests.support.numerics import assert_right

STANDALONE = [
    *("norm before int4", "norm, qkv and cache, batched", "cache from a counter", "norm, int4 qkv and cache"),
    *("deferred, siblings", "deferred, gated int4", "start of deferred, sibling int8", "gated lora", "sibling lora"),
]


@pytest.mark.parametrize("name", decoding.CASES)
def test_it_runs_on_our_kernel(name):
    function, arguments = decoding.CASES[name]()
    compiled = forced(function)
    assert_right(function, compiled, arguments)
    assert_ran(decoding.words(name), compiled, arguments)


@pytest.mark.parametrize("name", decoding.DEFERRED)
def test_two_kernels_share_a_norm(name):
    function, arguments = decoding.DEFERRED[name]()
    compiled = forced(function)
    assert_right(function, compiled, arguments)
    assert_ran(["_sum", "_deferred"], compiled, arguments, alone=True)


def test_a_deferred_norm_trains(monkeypatch):
    monkeypatch.setattr(norms, "_LEAST_BYTES", 0)
    function, arguments = decoding.between(normed, torch.tanh, (2, 100), outlier=10)
    compiled = with_gradients(forced(function))
    assert_right(with_gradients(function), compiled, arguments)
    assert_ran(["_deferred"], compiled, arguments)


def test_a_deferred_norm_takes_any_number_of_rows():
    function, (x, residual, *weights) = decoding.between(normed, torch.relu, (3000,))
    compiled = forced(function)
    for rows in (300, 2, 3000):
        arguments = x[:rows].clone(), residual[:rows].clone(), *weights
        for tensor in arguments[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_right(function, compiled, arguments)
        assert_ran(["_deferred"], compiled, arguments, alone=True)


def test_a_cuda_graph_follows_the_position():
    function, (*given, kept, count) = decoding.CASES["cache from a counter"]()
    compiled, counters = forced(function, **{"triton.cudagraphs": True}), torch._dynamo.utils.counters["inductor"]
    count, before = count.new_zeros(()), counters["cudagraph_skips"]
    for tensor in (kept, count):
        torch._dynamo.mark_static_address(tensor)
    for _ in range(4):
        assert_right(function, compiled, (*given, kept, count))
    assert_ran(["_cache"], compiled, (*given, kept, count))
    assert counters["cudagraph_skips"] == before


@pytest.mark.parametrize("name", STANDALONE)
def test_a_standalone_program_checks_itself_and_is_clean_under_the_sanitizer(name):
    trial = launches.trial(name)
    assert_right_and_clean(program(Sample(trial.spec, *trial.runs[0])))


def test_kernels_with_and_without_the_norm_race_inductor():
    function, arguments = decoding.CASES["norm, qkv and cache"]()
    compiled = torch.compile(function, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(function, compiled, arguments)
    trials = [trial for entry in cutlass_backend.report() for trial in entry.trials]
    assert [trial.failure for trial in trials if trial.failure] == []
    assert {"_norm" in trial.contender for trial in trials if "_cache" in trial.contender} == {True, False}
