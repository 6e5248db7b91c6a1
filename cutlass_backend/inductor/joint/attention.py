"""Lets attention read grouped keys and values where they lie, and not from a copy with a head for each query's."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.symbolic import (
    bytes_of,
    expression,
    named_arguments,
    same,
    same_shape,
    shape_of,
    strides_of,
    value_of,
)
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call, update_value
from cutlass_backend.ir.fusion import ALIGNMENT

aten = torch.ops.aten

# These ops and their backward ops take fewer heads of keys than of queries. Each serves adjacent heads of queries.
_GROUPING = {
    getattr(aten, name).default: getattr(aten, f"{name}_backward").default
    for name in (
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
    )
}
_GRADIENTS = {"key": 1, "value": 2}  # the places among a backward op's results


def _is_aligned(heads: Node) -> bool:
    value = value_of(heads)
    *outer, inner = strides_of(value)
    starts, unit = (*outer, expression(value.storage_offset())), ALIGNMENT // value.element_size()
    return inner == 1 and 0 not in outer and all(same(start % unit, 0) for start in starts)


def _before_repeating(repeated: Node) -> Node | None:
    """`heads`, if the node is `heads.repeat_interleave(count, 1)`."""
    chain = [repeated]
    for allowed in (PLAIN_RESHAPES, [aten.clone.default], [aten.expand.default]):
        if chain[-1].target not in allowed:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    *_, expanded, column = chain
    if column.target is not aten.unsqueeze.default or column.args[1] != 2 or value_of(expanded).dim() != 5:
        return None
    heads, (batch, groups, count, *rest) = column.all_input_nodes[0], shape_of(value_of(expanded))
    shapes = ((heads, groups), (repeated, groups * count))
    fits = all(same_shape(shape_of(value_of(node)), (batch, size, *rest)) for node, size in shapes)
    return heads if fits and _is_aligned(heads) else None


def _sum_of_repeats(gradient: Node, heads: Node) -> Node | None:
    """The node that adds up the gradients of each head's copies, if nothing else reads them."""
    chain = [gradient]
    for allowed in (PLAIN_RESHAPES, [aten.sum.dim_IntList]):
        if len(chain[-1].users) != 1 or (user := next(iter(chain[-1].users))).target not in allowed:
            return None
        chain.append(user)
    (_, by_group, total), (batch, groups, *rest) = chain, shape_of(value_of(heads))
    fits = same_shape(shape_of(value_of(total)), (batch, groups, 1, *rest)) and value_of(by_group).dim() == 5
    return total if fits and total.args[1:] == ([2], True) and not total.kwargs else None


def _note_savings(attention: Node, backward: Iterable[Node], copies: Iterable[Node], heads: Iterable[Node]) -> None:
    """The copies were written and read. The backward op read them too, and wrote gradients for a sum to read."""
    large, small = (sum(bytes_of(value_of(node)) for node in nodes) for nodes in (copies, heads))
    rewrite = "Attention reads grouped keys and values where they lie"
    savings.note(attention, rewrite, Overhead(2 * large))
    for node in backward:
        savings.note(node, rewrite, Overhead(3 * (large - small)))


def _share_heads(attention: Node) -> None:
    given = named_arguments(attention)
    copies = {name: given[name] for name in _GRADIENTS}
    heads = {name: found for name, copy in copies.items() if (found := _before_repeating(copy))}
    if given["dropout_p"] or len(heads) < 2 or not same(*(shape_of(value_of(each))[1] for each in heads.values())):
        return
    backward = {user for copy in copies.values() for user in copy.users} - {attention}
    readers = [named_arguments(node) for node in backward if node.target is _GROUPING[attention.target]]
    inputs = [x for each in (given, *readers) for x in each.values() if isinstance(x, Node) and x in copies.values()]
    if len(readers) < len(backward) or inputs != [*copies.values()] * (1 + len(readers)):
        return
    sums = {
        gradient: _sum_of_repeats(gradient, heads[name])
        for node in backward
        for gradient in node.users
        for name, place in _GRADIENTS.items()
        if gradient.target is operator.getitem and gradient.args[1] == place and gradient.users
    }
    if not all(sums.values()):
        return

    _note_savings(attention, backward, copies.values(), heads.values())
    for node in (attention, *backward):
        for name, copy in copies.items():
            node.replace_input_with(copy, heads[name])
    for node in (*backward, *sums):
        update_value(node)
    for gradient, total in sums.items():
        assert total
        with attention.graph.inserting_before(total):  # it has the keys' strides, which the sum's readers may not take
            dense = add_call(total.graph, total, aten.clone.default, gradient, memory_format=torch.contiguous_format)
            total.replace_all_uses_with(add_call(total.graph, total, aten.unsqueeze.default, dense, 2))


def share_heads(graph: Graph) -> None:
    """It leaves unused nodes in the graph."""
    for op in _GROUPING:
        for attention in graph.find_nodes(op="call_function", target=op):
            _share_heads(attention)
