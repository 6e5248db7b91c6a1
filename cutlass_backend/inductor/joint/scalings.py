"""Moves a constant factor from a large operand to the thin products that read it, as in LoRA's backward pass."""

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.pointwise import is_moderate
from cutlass_backend.inductor.aten.symbolic import bytes_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import base, is_indexing_view, readers
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call

aten = torch.ops.aten

_LEAST_BYTES = 2**24  # writing them takes longer than the launches that the factor may now need
_THIN = 16  # the operand is at least this many times as large as the products


def _has_only_plain_views(node: Node) -> bool:
    views = [node]
    for each in views:  # it grows as it is walked
        views += [user for user in each.users if user.target is not aten.mm.default]
    return all(is_indexing_view(each) or each.target is aten.view.default for each in views[1:])


def scale_the_products(graph: Graph) -> None:
    """`(x * factor) @ b` becomes `(x @ b) * factor`, if x is in memory anyway."""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        (source, factor), value = node.args, value_of(node)
        if not (isinstance(source, Node) and isinstance(factor, int | float) and value.dtype is torch.bfloat16):
            continue
        gemms = list(readers(node))
        is_alike = value_of(source).dtype is value.dtype and strides_of(value_of(source)) == strides_of(value)
        if not (is_alike and is_moderate(factor) and bytes_of(value) >= _LEAST_BYTES):
            continue
        are_thin = all(
            gemm.target is aten.mm.default and _THIN * bytes_of(value_of(gemm)) <= bytes_of(value) for gemm in gemms
        )
        if not (are_thin and _has_only_plain_views(node) and any(x.target is aten.mm.default for x in readers(source))):
            continue
        saved = Overhead(2 * bytes_of(value))
        for gemm in dict.fromkeys(gemms):
            users, times = set(gemm.users), sum(isinstance(x, Node) and base(x) is node for x in gemm.args)
            with graph.inserting_after(gemm):
                scaled = add_call(graph, gemm, aten.mul.Tensor, gemm, factor**times)
            gemm.replace_all_uses_with(scaled, users.__contains__)
            if gemm is gemms[0]:
                savings.note(scaled, "A scale multiplies thin products, and not their large operand", saved)
        node.replace_all_uses_with(source)
        graph.erase_node(node)
