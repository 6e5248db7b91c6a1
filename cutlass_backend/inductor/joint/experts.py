"""Spares a mixture of experts its atomics, and the saved copy of each token for each of its experts."""

import functools
import math
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten import rows
from cutlass_backend.inductor.aten.pointwise import constant_of
from cutlass_backend.inductor.aten.symbolic import Size, bytes_of, named_arguments, same, same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, readers, with_views
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call, is_backward, recompute

aten, prims = torch.ops.aten, torch.ops.prims

_ADDING_ROWS = (aten.index_put.default, aten.index_add.default, aten.scatter_add.default)


def _repeats(node: Node) -> int | None:
    """k, if the node is `arange(n).repeat_interleave(k)`."""
    while node.target in (*PLAIN_RESHAPES, aten.clone.default):
        node = node.all_input_nodes[0]
    if node.target is not aten.expand.default:
        return None
    column = iota = node.all_input_nodes[0]
    while iota.target in PLAIN_RESHAPES:
        iota = iota.all_input_nodes[0]
    if iota.target is not prims.iota.default or (iota.kwargs["start"], iota.kwargs["step"]) != (0, 1):
        return None
    (n,), (*outer, k) = shape_of(value_of(iota)), shape_of(value_of(node))
    fits = same_shape(shape_of(value_of(column)), (n, 1)) and same_shape(outer, (n,))
    return k if fits and isinstance(k, int) else None


def _token_of_each(index: Node) -> tuple[Node, int] | None:
    """`order` and k, if the index is `order // k` for a permutation. It then names each token exactly k times."""
    order: object = index
    k: object = 1
    if index.target is aten.div.Tensor_mode and index.kwargs["rounding_mode"] in ("floor", "trunc"):
        order, k = index.args
    elif index.target is aten.index.Tensor and value_of(index.args[0]).dim() == 1:
        (order,), k = named_arguments(index)["indices"], _repeats(index.all_input_nodes[0])
    return (
        (order, k) if isinstance(order, Node) and isinstance(k, int) and k > 0 and rows.is_permutation(order) else None
    )


def _inverse(call: Callable[..., Node], order: Node) -> Node:
    if known := rows.inverted_by(order):
        return known
    options = {"dtype": torch.int64, "device": value_of(order).device}
    length = shape_of(value_of(order))[0]
    count = length if isinstance(length, int) else call(aten.sym_size.int, order, 0)
    places = call(prims.iota.default, count, start=0, step=1, requires_grad=False, **options)
    return call(aten.index_put.default, call(aten.full.default, [count], 0, **options), [order], places)


def _summed_by_token(call: Callable[..., Node], values: Node, order: Node, k: int) -> Node:
    inverse = _inverse(call, order)
    if k == 1:
        return call(aten.index.Tensor, values, [inverse])
    by_token = call(aten.index.Tensor, values, [call(aten.view.default, inverse, [-1, k])])
    return call(aten.sum.dim_IntList, by_token, [1])


def _row_index(spread: Node, width: Size) -> Node | None:
    """The vector, if the node is `vector[:, None].expand(-1, width)`, as `gather` and `scatter_add` want it."""
    if spread.target is not aten.expand.default:
        return None
    column = vector = spread.all_input_nodes[0]
    while vector.target in PLAIN_RESHAPES:
        vector = vector.all_input_nodes[0]
    length = shape_of(value_of(spread))[0]
    shapes = (vector, (length,)), (column, (length, 1)), (spread, (length, width))
    return vector if all(same_shape(shape_of(value_of(node)), shape) for node, shape in shapes) else None


def _rows_added(node: Node) -> tuple[Node | None, Node]:
    """The values, and the index if the node is `total[index] += values` in any of its spellings."""
    given = named_arguments(node)
    if node.target is aten.index_put.default:
        return rows.only_index(node) if given["accumulate"] else None, given["values"]
    is_by_row = value_of(node).dim() == 2 and given["dim"] in (0, -2)
    if node.target is aten.index_add.default:
        return given["index"] if is_by_row and given["alpha"] == 1 else None, given["source"]
    return _row_index(given["index"], shape_of(value_of(node))[1]) if is_by_row else None, given["src"]


def sum_without_atomics(graph: Graph) -> None:
    """`total[order // k] += values` becomes a gather and a sum. That moves fewer bytes, and repeats bit for bit.

    With k = 1 this is the gradient of a gather by a permutation.
    """
    for node in [node for node in graph.nodes if node.target in _ADDING_ROWS]:
        start, (index, added) = node.all_input_nodes[0], _rows_added(node)
        if not (index and value_of(index).dim() == 1 and (found := _token_of_each(index))):
            continue
        (order, k), total, values = found, value_of(node), value_of(added)
        fits = total.dim() == values.dim() == 2 and total.is_floating_point() and total.dtype is values.dtype
        (tokens, *width), (length,) = shape_of(total), shape_of(value_of(order))
        if not (fits and same(tokens * k, length) and same_shape(shape_of(values), (length, *width))):
            continue
        if rows.has_plain_rows(node) and rows.has_plain_rows(added) and math.prod(width) != 0:
            with graph.inserting_before(node):
                call = functools.partial(add_call, graph, node)
                summed = _summed_by_token(call, added, order, k)
                # A sum gets the strides of its first term, and `start` may lie otherwise than the node.
                result = summed if constant_of(start) == 0 else call(aten.add.Tensor, summed, start)
            # An atomic addition reads and writes the row that it adds to.
            savings.note(summed, "A token's rows are summed with no atomics", Overhead(2 * bytes_of(values)))
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def gather_by_index(graph: Graph) -> None:
    """`x.gather(0, (order // k)[:, None].expand(...))` becomes `x[order // k]`, which a GEMM can do as it loads."""
    for node in graph.find_nodes(op="call_function", target=aten.gather.default):
        given = named_arguments(node)
        if not (rows.has_plain_rows(given["self"]) and rows.has_plain_rows(node) and given["dim"] in (0, -2)):
            continue
        index = _row_index(given["index"], shape_of(value_of(given["self"]))[1])
        if index and _token_of_each(index):
            with graph.inserting_before(node):
                node.replace_all_uses_with(add_call(graph, node, aten.index.Tensor, given["self"], [index]))
            graph.erase_node(node)


def gather_again(graph: Graph) -> None:
    """Has the backward graph repeat `x[index]` in place of saving it, so that both GEMMs can read `x` where it lies."""
    for node in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        gather = rows.gather_of(node)
        if not gather or bytes_of(value_of(node)) < 2 * bytes_of(value_of(gather.matrix)):
            continue
        chain = [node, *(user for user in node.users if rows.mask_of(user) and len(node.users) == 1)]
        gemms = list(readers(chain[-1]))
        phases = {is_backward(gemm) for gemm in gemms}
        if len(phases) == 2 and all(gemm.target is aten._grouped_mm.default for gemm in gemms):
            chain = with_views(chain)
            if not any("recompute" in each.meta for each in chain):
                recompute(chain)
