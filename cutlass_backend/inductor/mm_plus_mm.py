"""Under max-autotune, Inductor turns `a @ b + c @ d` into one node before we see it. This takes it apart again."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.rewrite import add_call

aten = torch.ops.aten


def _is_summed(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "mm_plus_mm"


@contextlib.contextmanager
def taken_apart(graph: Graph) -> Iterator[None]:
    """Afterwards, a sum of which we took neither product is put back as it was."""
    originals = []
    for node in list(filter(_is_summed, graph.nodes)):
        with graph.inserting_before(node):
            first = add_call(graph, node, aten.mm.default, node.kwargs["mat1"], node.kwargs["mat2"])
            second = add_call(graph, node, aten.mm.default, node.kwargs["mat3"], node.kwargs["mat4"])
            total = add_call(graph, node, aten.add.Tensor, first, second)
        node.replace_all_uses_with(total)
        originals.append((node.target, node.meta, total, first, second))
        graph.erase_node(node)
    yield
    for target, meta, total, first, second in originals:
        if total.users and total.args == (first, second):
            matrices = dict(zip(("mat1", "mat2", "mat3", "mat4"), (*first.args, *second.args), strict=True))
            with graph.inserting_before(total):
                restored = graph.call_function(target, (), matrices)  # type: ignore[arg-type]
            restored.meta = meta
            total.replace_all_uses_with(restored)
            for node in (total, first, second):
                graph.erase_node(node)
