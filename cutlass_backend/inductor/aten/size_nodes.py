"""Computes a symbolic size from a graph's inputs, for a new node that takes it as an argument."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx import Graph

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import Size, expression, value_of
from cutlass_backend.inductor.compat import FloorDiv

_OPERATORS = {sympy.Add: operator.add, sympy.Mul: operator.mul, FloorDiv: operator.floordiv}


def _given(call: Callable[..., Any], graph: Graph, size: Size) -> Any:
    """An input that is this size, or has it along a dimension. None if there is no such input."""
    for node in graph.find_nodes(op="placeholder", sort=False):
        value = value_of(node)
        if isinstance(value, torch.SymInt) and expression(value) == size:
            return node
        for dim, length in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(length, torch.SymInt) and expression(length) == size:
                return call(torch.ops.aten.sym_size.int, node, dim)
    return None


def _computed(call: Callable[..., Any], graph: Graph, size: Any) -> Any:
    if not isinstance(size, sympy.Expr):
        return size
    if size.is_Integer:
        return int(size)
    if (given := _given(call, graph, size)) is not None:
        return given
    combine, terms = next((op for kind, op in _OPERATORS.items() if isinstance(size, kind)), None), size.args
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        combine, terms = operator.mul, [size.base] * int(size.exp)
    if not combine:
        raise UnsupportedError(f"the size {size} cannot be computed from the graph's inputs")
    return functools.reduce(functools.partial(call, combine), (_computed(call, graph, term) for term in terms))


def with_sizes(call: Callable[..., Any], graph: Graph, arguments: tuple[Any, ...]) -> Any:
    """The arguments, with each sympy expression worked out by `call`, which applies an op to nodes."""
    return torch.fx.node.map_aggregate(arguments, functools.partial(_computed, call, graph))


def require(graph: Graph, sizes: Iterable[Size]) -> None:
    """Raises UnsupportedError unless `with_sizes` could compute each of them."""
    with_sizes(lambda *_: 0, graph, tuple(sizes))
