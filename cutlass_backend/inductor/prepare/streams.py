"""Moves the work on each token from after a `cat` of several streams of tokens to before it.

`f(cat([a, b]), table)` becomes `cat([f(a, table[:n]), f(b, table[n:])])`. The GEMMs that make `a` and `b` can then do
that work in their epilogues, and store the results in the `cat`. If the longest stream's does not, it is put back.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import size_nodes
from cutlass_backend.inductor.aten.gemms import op_of
from cutlass_backend.inductor.aten.symbolic import (
    Size,
    expression,
    named_arguments,
    same,
    same_shape,
    shape_of,
    strides_of,
    value_of,
    when_large,
)
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.slices import is_plain_cat
from cutlass_backend.inductor.prepare.tokenwise import Work, is_listed, size_queries, tokens_in, work_after
from cutlass_backend.ir.epilogue import MAX_OPS

aten = torch.ops.aten

_KEY = "cutlass_backend_move"


@dataclass(frozen=True, eq=False)
class Move:
    results: list[Node]  # of each stream
    added: list[Node]  # in the graph's order; the last has the work's value
    erased: dict[Node, Any]  # the `cat` and the work, each with its args and kwargs
    # For each input of those, a new node that reads it, and as which input. Other rewrites may replace it meanwhile.
    uses: dict[Node, tuple[Node, int]]


def move_of(node: Node) -> Move | None:
    """The move that added the node, if any did."""
    move: Move | None = node.meta.get(_KEY)
    return move


def _comes_from_a_gemm(piece: Node) -> bool:
    """Through ops that an epilogue might take. Planning shows whether it does."""
    above = [piece]
    for node in itertools.islice(above, MAX_OPS):  # it grows as it is walked
        above += [x for x in node.all_input_nodes if x not in above] if is_listed(node) else []
    return any(map(op_of, above))


def _joins_gemms(cat: Node) -> bool:
    pieces = named_arguments(cat)["tensors"]
    return is_plain_cat(cat) and 1 < len(pieces) == len(set(pieces)) and all(map(_comes_from_a_gemm, pieces))


def _memory_order(node: Node) -> list[int]:
    """Its dimensions, outermost first. Those of length 1 keep their places."""
    shape, strides = shape_of(value_of(node)), strides_of(value_of(node))
    long = iter(sorted((dim for dim, size in enumerate(shape) if size != 1), key=lambda dim: -when_large(strides[dim])))
    return [dim if size == 1 else next(long) for dim, size in enumerate(shape)]


def _has_tokens_outermost(node: Node, tokens: int) -> bool:
    """Whether each stream's part of it is one block of whole rows, which a kernel can store."""
    outermost, *others = (dim for dim in _memory_order(node) if shape_of(value_of(node))[dim] != 1)
    return outermost == tokens and bool(others)


def _can_slice(operand: Node, reader: Node, work: Work, info: GraphInfo) -> bool:
    """A kernel reads it from memory. So one that Inductor would compute in passing must be smaller than the result."""
    if (dim := tokens_in(operand, reader, work)) is None:
        return True
    own, whole = shape_of(value_of(operand)), shape_of(value_of(reader))
    is_cheap = info.is_stored(operand) or not same(math.prod(own), math.prod(whole))
    return is_cheap and same(own[dim], whole[work[reader]])


def _could_pay(work: Work, info: GraphInfo) -> bool:
    """If the result is not stored, the kernel that reads it does the work and the `cat` in passing."""
    _, *nodes = work
    if not (info.is_stored(nodes[-1]) and _has_tokens_outermost(nodes[-1], work[nodes[-1]])):
        return False
    operands = ((x, node) for node in nodes for x in node.all_input_nodes if x not in work)
    return all(_can_slice(operand, reader, work, info) for operand, reader in operands)


def _repeated(work: Work, piece: Node, start: Size, stop: Size, add: Callable[..., Node]) -> Node:
    """Adds the work for the tokens of one piece, and returns its result."""
    cat, *nodes = work
    copies = {cat: piece}

    def operand(x: Node, reader: Node) -> Node:
        if x in copies or (dim := tokens_in(x, reader, work)) is None:
            return copies.get(x, x)
        return add(reader, aten.slice.Tensor, x, dim, start, stop)

    for node in nodes:
        if node.target in (*PLAIN_RESHAPES, aten.expand.default):
            shape = [stop - start if dim == work[node] else size for dim, size in enumerate(shape_of(value_of(node)))]
            target = aten.reshape.default if node.target in PLAIN_RESHAPES else node.target
            copies[node] = add(node, target, copies[node.all_input_nodes[0]], shape)
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), functools.partial(operand, reader=node))
            copies[node] = add(node, node.target, *args, **kwargs)
    return copies[nodes[-1]]


def _joined(results: list[Node], tokens: int, order: list[int], call: Callable[..., Node]) -> Node:
    """A `cat` whose dimensions lie in memory in this order."""
    if order == sorted(order):
        return call(aten.cat.default, results, tokens)
    cat = call(aten.cat.default, [call(aten.permute.default, each, order) for each in results], order.index(tokens))
    return call(aten.permute.default, cat, [*map(order.index, range(len(order)))])


def _has_known_sizes(work: Work) -> bool:
    """Whether new nodes could work out its sizes, and those of the pieces, from the graph's inputs."""
    cat = next(iter(work))
    tensors = (value for value in map(value_of, [*cat.all_input_nodes, *work]) if isinstance(value, Tensor))
    with contextlib.suppress(UnsupportedError):
        size_nodes.require(cat.graph, [size for each in tensors for size in shape_of(each)])
        return True
    return False


def _take_sizes_from_inputs(node: Node) -> None:
    """So that the node can be erased."""
    graph = node.graph
    for query in size_queries(node):
        with graph.inserting_before(query):
            call = functools.partial(add_call, graph, node)
            query.replace_all_uses_with(*size_nodes.with_sizes(call, graph, (expression(value_of(query)),)))
        graph.erase_node(query)


def _move(work: Work) -> Move:
    cat, result = next(iter(work)), next(reversed(work))
    graph, pieces, before = cat.graph, named_arguments(cat)["tensors"], result.prev
    edges = [0, *itertools.accumulate(shape_of(value_of(piece))[work[cat]] for piece in pieces)]
    add = functools.partial(add_call, graph)
    with graph.inserting_before(result):
        results = [_repeated(work, *each, add) for each in zip(pieces, edges, edges[1:], strict=False)]
        result.replace_all_uses_with(_joined(results, work[result], _memory_order(result), functools.partial(add, cat)))

    added = []
    while (before := before.next) is not result:
        added.append(before)
    uses = {x: (node, at) for node in added for at, x in enumerate(node.all_input_nodes)}
    move = Move(results, added, {node: (node.args, node.kwargs) for node in work}, uses)
    for node in added:
        node.meta[_KEY] = move
    for node in reversed(work):
        graph.erase_node(node)
    return move


def _long_strides(node: Node) -> list[Size]:
    value = value_of(node)
    return [stride for stride, size in zip(strides_of(value), shape_of(value), strict=True) if size != 1]


def move_all(graph: Graph) -> None:
    if not (cats := [*filter(_joins_gemms, graph.find_nodes(op="call_function", target=aten.cat.default))]):
        return
    info, moving, found = GraphInfo(graph), set[Node](), []
    for work in filter(None, (work_after(cat, info) for cat in cats)):
        if moving.isdisjoint(work) and _has_known_sizes(work) and _could_pay(work, info):
            moving.update(work)
            found.append(work)
    for node in itertools.chain(*found):  # first, because one work may ask for the size of another
        _take_sizes_from_inputs(node)
    for work in found:
        move = _move(work)
        # A `cat` of pieces that look channels-last is so too.
        if not same_shape(_long_strides(move.added[-1]), _long_strides(next(reversed(work)))):
            put_back(move)


def put_back(move: Move) -> None:
    last, graph = move.added[-1], move.added[-1].graph
    current = {x: reader.all_input_nodes[at] for x, (reader, at) in move.uses.items()}
    with graph.inserting_before(last):
        for node, arguments in move.erased.items():
            assert callable(node.target)
            current[node] = graph.call_function(node.target, *torch.fx.map_arg(arguments, lambda x: current.get(x, x)))
            current[node].meta = node.meta
    last.replace_all_uses_with(current[next(reversed(move.erased))])
    for node in reversed(move.added):
        graph.erase_node(node)
