"""Work on each token moves from after a `cat` into the epilogues of its pieces, or else stays as it was."""

from collections import Counter
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.prepare import streams
from cutlass_backend.inductor.trace import trace
from tests.support import cpu, heads
from tests.support.cases import r
from tests.support.numerics import assert_right
from tests.support.streams import HEAD, ROTATIONS, WIDTH, arguments, attention, joined

# `full` makes the flags that tell V from Q and K.
ONLY_ATTENTION = {"full", "_scaled_dot_product_flash_attention_for_cpu"}


def stored(fusion_pass):
    """For each `cat` in which kernels store pieces, how many."""
    return [len(each) for node in fusion_pass.graphs[0].nodes if (each := node.meta.get("cutlass_backend_slices"))]


def checked(function, given, **options):
    module, fusion_pass = cpu.rewritten(function, given, **options)
    assert_right(function, module, given)
    return fusion_pass


def after_the_cat(work):
    return lambda xs, weights, gains, cos, sin: work(joined(xs, weights, gains), cos, sin)


@pytest.mark.parametrize("name", ROTATIONS)
def test_only_a_launch_for_each_stream_comes_before_attention(name):
    fusion_pass = checked(attention(ROTATIONS[name]), arguments())
    assert [(fusion.product.parts, fusion.has_heads) for fusion in fusion_pass.fusions] == [(3, True)] * 2
    assert stored(fusion_pass) == [2, 2, 2]
    assert set(fusion_pass.leftovers) == ONLY_ATTENTION | ({"clone"} if name == "pairs" else set())  # of the tables


def test_work_that_is_left_to_inductor_is_charged_for_its_pass_into_the_cat():
    _, longer = checked(after_the_cat(lambda q, cos, sin: q.relu()), arguments()).plans
    charges = {variant.label: variant.overheads[0].bytes for variant in longer.task.variants}
    piece, gain = 2 * longer.sizes.m * longer.sizes.n, 2 * HEAD
    assert (charges["whole"], charges["without heads"]) == (0, 3 * (2 * piece + gain))


MOVED = {
    "an activation": lambda q, cos, sin: F.silu(q),
    "a norm": lambda q, cos, sin: heads.centred(q, cos[0, 0]),
    "no batch": lambda q, cos, sin: heads.by_halves(q[None].flatten(0, 2), cos, sin),
    "attention's order": lambda q, cos, sin: heads.by_halves(q.transpose(1, 2), cos[:, 0], sin[:, 0]),
}


@pytest.mark.parametrize("name", MOVED)
def test_other_work_moves_too_and_keeps_its_strides(name):
    function, given = after_the_cat(MOVED[name]), arguments((8, 1, 24))
    module, fusion_pass = cpu.rewritten(function, given)
    assert assert_right(function, module, given).stride()[-3:] == function(*given).stride()[-3:]
    assert (stored(fusion_pass), fusion_pass.leftovers) == ([3], [])


def test_streams_with_one_weight_for_q_k_and_v():
    def function(xs, weights, cos, sin):
        pieces = [F.linear(x, w).chunk(3, -1) for x, w in zip(xs, weights, strict=True)]
        q, k, v = (torch.cat(each, 1).unflatten(-1, (-1, HEAD)) for each in zip(*pieces, strict=True))
        return heads.by_halves(q, cos, sin), heads.by_halves(k, cos, sin), v

    xs, weights, _, *tables = arguments()
    fusion_pass = checked(function, (xs, [*map(torch.cat, weights)], *tables))
    assert (stored(fusion_pass), set(fusion_pass.leftovers)) == ([2, 2, 2], {"full"})


def test_inductors_code_computes_each_table_once_for_any_number_of_tokens():
    def function(xs, weights, gains, angles, _):
        return attention(ROTATIONS["as in FLUX"])(xs, weights, gains, angles.cos(), angles.sin())

    compiled, fusion_pass = cpu.compiled(function)
    first = arguments()
    for tensor, dim in (*((x, 1) for x in first[0]), (first[3], 0)):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    _, (code,) = run_and_get_code(assert_right, function, compiled, first)
    assert_right(function, compiled, arguments((30, 5)))
    assert (len(fusion_pass.graphs), stored(fusion_pass)) == (1, [2, 2, 2])
    assert sum("= empty_strided_cpu(" in line and f"1, {HEAD}), (" in line for line in code.splitlines()) == 2


def moves_in(function, given):
    graph = trace(function, given).graph
    streams.move_all(graph)
    return {move for move in map(streams.move_of, graph.nodes) if move}


NEAR_MISSES = {
    "a mean over the tokens": lambda q, cos, sin: q * cos - q.mean(1, keepdim=True),
    "the next token": lambda q, cos, sin: q[:, 1:] * cos[1:] + q[:, :-1],
    "tokens in pairs": lambda q, cos, sin: q.view(1, 16, 2, -1) * cos.view(16, 2, HEAD).repeat(1, 1, 2),
    "tokens against tokens": lambda q, cos, sin: (y := q.flatten(2)[0, :, :32]) + y.T,
    "more tokens": lambda q, cos, sin: torch.cat([q * cos, q * sin], 1),
    "the cat is returned too": lambda q, cos, sin: (heads.by_halves(q, cos, sin), q),
    "a result that is never stored": lambda q, cos, sin: heads.by_halves(q, cos, sin).sum(1),
    "a large operand that is never stored": lambda q, cos, sin: q * cos.expand(-1, 2, -1).exp(),
    "a result with its heads first": lambda q, cos, sin: (q * cos).transpose(1, 2).contiguous(),
    "an op that is not listed": lambda q, cos, sin: q.cumsum(-1) * cos,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    function, given = after_the_cat(NEAR_MISSES[name]), arguments()
    module = trace(function, given)
    before = str(module.graph)
    streams.move_all(module.graph)
    assert str(module.graph) == before
    cpu.cpu_pass()(module.graph)
    module.recompile()
    assert_right(function, module, given)


def test_so_are_several_sequences_and_a_stream_with_no_gemm():
    def with_a_cache(x, w, cached, cos):
        return torch.cat([cached, F.linear(x, w)], 1) * cos

    assert not moves_in(attention(), arguments(batch=2))
    assert not moves_in(with_a_cache, (r(1, 8, WIDTH), r(HEAD, WIDTH), r(1, 24, HEAD), r(32, HEAD)))


def test_so_are_pieces_whose_own_cat_would_be_channels_last():
    def function(a, b, w):
        return torch.cat([F.linear(x, w).mT for x in (a, b)], 1).view(1, 32, 2, 4).relu()

    assert not moves_in(function, (r(1, 8, 32), r(1, 8, 32), r(16, 32)))


@dataclass(frozen=True)
class _Racing(cpu.CpuPass):
    pick: Any = None  # gives the variant that wins a plan's race, or None

    def decide(self, plans, options):
        return [Decision(self.pick(plan) if plan.task else None, reason="made up") for plan in plans]


def _headless(plan):
    return next(index for index, choice in enumerate(plan.layouts) if not choice.fusion.has_heads)


RACES = {
    "all lose": lambda plan: None,
    "the longest stream loses": lambda plan: 0 if plan.sizes.m == 8 else None,
    "kernels without heads win": _headless,
}


@pytest.mark.parametrize("name", RACES)
def test_after_a_lost_race_the_graph_is_as_if_nothing_had_moved(monkeypatch, name):
    def calls():
        module = trace(attention(), arguments())
        _Racing(cpu.cpu_pass().options, pick=RACES[name])(module.graph)
        module.graph.lint()
        module.recompile()
        assert_right(attention(), module, arguments())
        return Counter((node.target, str(node.meta.get("val"))) for node in module.graph.nodes)

    put_back = mock.Mock(wraps=streams.put_back)
    monkeypatch.setattr(streams, "put_back", put_back)
    withdrawn = calls()
    assert put_back.call_count == 2
    monkeypatch.setattr(streams, "move_all", lambda graph: None)
    assert withdrawn == calls()


def test_the_work_stays_moved_if_only_a_short_stream_loses():
    module = trace(attention(), arguments())
    _Racing(cpu.cpu_pass().options, pick=lambda plan: 0 if plan.sizes.m > 8 else None)(module.graph)
    module.recompile()
    assert_right(attention(), module, arguments())
    assert [len(each) for node in module.graph.nodes if (each := node.meta.get("cutlass_backend_slices"))] == [1] * 3


def test_work_that_no_epilogue_takes_is_put_back_before_any_race():
    function = after_the_cat(lambda q, cos, sin: (q.double() * cos).to(q.dtype))
    assert len(moves_in(function, arguments())) == 1
    fusion_pass = checked(function, arguments())
    assert (len(fusion_pass.plans), stored(fusion_pass)) == (2, [])
    assert not any(map(streams.move_of, fusion_pass.graphs[0].nodes))
