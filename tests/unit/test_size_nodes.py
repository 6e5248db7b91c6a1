"""Symbolic sizes that a rewrite computes from a graph's inputs."""

import random

import pytest
import sympy
import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import size_nodes
from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.compat import FloorDiv
from cutlass_backend.inductor.trace import trace


def traced():
    """A graph with one matrix for its input, and the symbols of that matrix's sizes."""
    module = trace(torch.neg, (torch.empty(5, 7),), True)
    (matrix,) = module.graph.find_nodes(op="placeholder")
    return module, shape_of(value_of(matrix))


def random_size(rng, symbols, depth):
    if not depth:
        return rng.choice([*symbols, sympy.Integer(rng.randint(1, 20))])
    a, b = (random_size(rng, symbols, depth - 1) for _ in "ab")
    return rng.choice([a + b, a * b, a * a, FloorDiv(a + 15, 16), FloorDiv(a, b + 1)])


def test_the_nodes_compute_the_size():
    rng, (module, symbols) = random.Random(0), traced()
    graph, sizes = module.graph, tuple(random_size(rng, symbols, 3) for _ in range(40))
    with graph.inserting_before(output := graph.output_node()):
        output.args = (size_nodes.with_sizes(lambda op, *args: graph.call_function(op, args), graph, sizes),)
    module.recompile()
    for shape in ((2, 2), (16, 17), (1000, 3)):
        values = dict(zip(symbols, map(sympy.Integer, shape), strict=True))
        assert list(module(torch.empty(shape))) == [size.xreplace(values) for size in sizes]


@pytest.mark.parametrize("size_from", [lambda m: m * sympy.Symbol("unknown"), lambda m: m / 3, lambda m: 1 / m])
def test_a_size_that_the_inputs_do_not_give_is_refused(size_from):
    module, (rows, _) = traced()
    with pytest.raises(UnsupportedError, match="cannot be computed"):
        size_nodes.require(module.graph, [size_from(rows)])
