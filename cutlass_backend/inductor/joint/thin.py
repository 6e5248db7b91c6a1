"""Lets the thin GEMMs of LoRA's backward pass share their reads of a large matrix."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.symbolic import bytes_of, is_static, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, is_transpose, is_view
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call, is_backward
from cutlass_backend.inductor.graph.index_map import is_contiguous
from cutlass_backend.inductor.ops import thin_products

aten = torch.ops.aten

_LEAST_BYTES = 2**24  # reading them takes longer than the small launches that sharing needs
_BEYOND_L2 = 2**26  # bytes. A smaller matrix is still in L2 for its second reader.
_MAX_RANK = 64
_SHARED = "Thin GEMMs share a read"


def _matrix(node: Node) -> Hashable:
    """Equal for the same matrix of one tensor's elements."""
    shape = shape_of(value_of(node))
    while node.target in PLAIN_RESHAPES:
        node = node.all_input_nodes[0]
    return node, shape


def _is_only_returned(node: Node) -> bool:
    """As a weight's gradient is. No other GEMM can then depend on it."""
    return all(
        user.op == "output" or ((is_view(user) or pointwise.is_pointwise(user)) and _is_only_returned(user))
        for user in node.users
    )


def _is_thin(matrix: Node, dim: int, rank: int = _MAX_RANK) -> bool:
    return is_static(value_of(matrix)) and shape_of(value_of(matrix))[dim] <= rank


def _gemms(graph: Graph) -> list[Node]:
    gemms = graph.find_nodes(op="call_function", target=aten.mm.default)
    return [x for x in gemms if x.users and is_backward(x) and "recompute" not in x.meta]


def share_inputs(graph: Graph) -> None:
    """`g.T @ x` and `h.T @ x`, as for the down-projections of Q and K, become one GEMM."""
    groups = defaultdict[Hashable, list[Node]](list)
    for gemm in _gemms(graph):
        a, x = gemm.all_input_nodes[0], gemm.all_input_nodes[-1]
        if is_transpose(a) and _is_thin(a, 0) and bytes_of(value_of(x)) >= _LEAST_BYTES and _is_only_returned(gemm):
            groups[_matrix(x)].append(gemm)
    for gemms in (gemms for gemms in groups.values() if len(gemms) > 1):
        x, call = gemms[-1].all_input_nodes[-1], functools.partial(add_call, graph, gemms[-1])
        edges = [0, *itertools.accumulate(shape_of(value_of(gemm))[0] for gemm in gemms)]
        with graph.inserting_before(gemms[-1]):
            joined = call(aten.cat.default, [gemm.all_input_nodes[0].args[0] for gemm in gemms], 1)
            product = call(aten.mm.default, call(aten.permute.default, joined, [1, 0]), x)
            for gemm, (start, stop) in zip(gemms, itertools.pairwise(edges), strict=True):
                gemm.replace_all_uses_with(call(aten.clone.default, call(aten.slice.Tensor, product, 0, start, stop)))
        savings.note(product, _SHARED, Overhead((len(gemms) - 1) * bytes_of(value_of(x))))


def _down_the_rows(across: Node) -> Node | None:
    """`dy.T @ h` for `dy @ b`, if h has the rank of b and comes from the forward pass, and so depends on neither."""
    transposes = [user for user in across.all_input_nodes[0].users if is_transpose(user)]
    found = [x for each in transposes for x in each.users if x.target is aten.mm.default and x.args[0] is each]
    for down in (x for x in found if x.users and _is_only_returned(x)):
        is_alike = shape_of(value_of(down))[1] == shape_of(value_of(across))[1]
        if is_alike and not is_backward(down.all_input_nodes[-1]):
            return down
    return None


def share_gradients(graph: Graph) -> None:
    """`dy @ b` and `dy.T @ h`, as for an up-projection, become one pass over dy."""
    for across in _gemms(graph):
        dy, b = across.all_input_nodes[0], across.all_input_nodes[-1]
        value = value_of(dy)
        is_large = value.dtype is torch.bfloat16 and bytes_of(value) >= _BEYOND_L2
        is_plain = is_static(value) and is_contiguous(value) and _is_thin(b, 1, thin_products.MAX_RANK)
        if not (across.users and is_large and is_plain and (down := _down_the_rows(across))):
            continue
        call = functools.partial(add_call, graph, across)
        with graph.inserting_before(across):
            both = call(thin_products.OP, dy, b, down.args[1])
            for index, gemm in enumerate((across, down)):
                total = call(aten.sum.dim_IntList, call(operator.getitem, both, index), [0])
                gemm.replace_all_uses_with(call(torch.ops.prims.convert_element_type.default, total, torch.bfloat16))
        savings.note(both, _SHARED, Overhead(bytes_of(value) - 2 * sum(map(bytes_of, value_of(both)))))
