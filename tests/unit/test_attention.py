"""Attention reads grouped keys and values where they lie."""

import pytest
import torch

from cutlass_backend import reporting
from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.graph import savings
from tests.support import cpu
from tests.support.attention import GROUPS, HEADS, WIDTH, arguments, attention, heads_of_keys, repeated
from tests.support.experts import with_gradients
from tests.support.numerics import assert_right


def heads_read_by(function, training, dynamic=False):
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    wrap = with_gradients if training else lambda each: each
    for sizes in [(48, 80), (32, 96)][: 1 + dynamic]:
        assert_right(wrap(function), wrap(compiled), arguments(*sizes))
    return heads_of_keys(fusion_pass.graphs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("function", "dynamic"),
    [(attention(), False), (attention(masked=True), True), (attention(lambda x: x.repeat_interleave(4, 1)), False)],
)
def test_keys_and_values_are_not_repeated(function, dynamic, training):
    assert heads_read_by(function, training, dynamic) == [GROUPS] * (1 + training) * (1 + dynamic)


def test_each_graph_reports_the_traffic_that_it_is_spared():
    compiled, fusion_pass = cpu.compiled(attention(), codegen=False)
    with_gradients(compiled)(*arguments())
    large, small = (2 * (2 * heads * 80 * WIDTH * 2) for heads in (HEADS, GROUPS))  # keys and values, in bytes
    saved = [[*savings.noted(graph).values()] for graph in fusion_pass.graphs]
    assert saved == [[[Overhead(2 * large)]], [[Overhead(3 * (large - small))]]]
    assert [[each.places for each in graph.rewrites] for graph in reporting.report().graphs] == [[1], [1]]


NEAR_MISSES = {
    "in another order": attention(lambda x: x[:, None].expand(-1, 4, -1, -1, -1).flatten(1, 2)),
    "along the tokens": attention(lambda x: x[:, :, None].expand(-1, -1, 8, -1, -1).reshape(2, HEADS, -1, 64)),
    "read elsewhere": attention(finish=lambda y, keys: y + keys[:, :, :1]),
    "not contiguous": attention(lambda x: repeated(x.mT.contiguous().mT)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert heads_read_by(NEAR_MISSES[name], training=True) == [HEADS] * 2


def test_keys_and_values_with_different_numbers_of_heads_are_left_alone():
    compiled, fusion_pass = cpu.compiled(function := attention(), codegen=False)
    *others, wv = arguments()
    assert_right(function, compiled, (*others, torch.cat([wv, -wv])))
    assert heads_of_keys(fusion_pass.graphs) == [HEADS]
