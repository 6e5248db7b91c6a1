"""Inductor folds some GEMMs into nodes of its own before we see them. This takes those apart again."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.symbolic import same_shape, shape_of, value_of
from cutlass_backend.inductor.graph.edits import add_call

aten = torch.ops.aten

# For each argument of a composite, the new node that takes it and the position at which it does.
Uses = dict[str, tuple[Node, int]]
Call = Callable[..., Node]


def _sum_of_products(node: Node, call: Call) -> Uses:
    """`a @ b + c @ d`, under max-autotune."""
    first = call(aten.mm.default, node.kwargs["mat1"], node.kwargs["mat2"])
    second = call(aten.mm.default, node.kwargs["mat3"], node.kwargs["mat4"])
    call(aten.add.Tensor, first, second)
    return {"mat1": (first, 0), "mat2": (first, 1), "mat3": (second, 0), "mat4": (second, 1)}


def _int8_weights(node: Node, call: Call) -> Uses:
    """`linear(x, weight.to(x.dtype)) * scales`."""
    x, weight, scales = (node.kwargs[name] for name in ("x", "weight", "scales"))
    (*rows, k), result = shape_of(value_of(x)), value_of(node)
    n = shape_of(result)[-1]
    shapes = [(result, (*rows, n)), (value_of(weight), (n, k)), (value_of(scales), (n,))]
    if result.dtype is not value_of(x).dtype or not all(
        same_shape(shape_of(value), wanted) for value, wanted in shapes
    ):
        return {}
    *rows, k = (
        size if isinstance(size, int) else call(aten.sym_size.int, x, dim) for dim, size in enumerate([*rows, k])
    )
    flat = call(aten.reshape.default, x, [-1, k])
    wide = call(torch.ops.prims.convert_element_type.default, weight, result.dtype)
    product = call(aten.mm.default, flat, call(aten.permute.default, wide, [1, 0]))
    scaled = call(
        aten.mul.Tensor, call(aten.reshape.default, product, [*rows, n if isinstance(n, int) else -1]), scales
    )
    return {"x": (flat, 0), "weight": (wide, 0), "scales": (scaled, 1)}


# Each function adds the nodes that compute a composite. The last of them has its value.
_COMPOSITES = {"mm_plus_mm": _sum_of_products, "woq_int8": _int8_weights}


def _add_piece(graph: Graph, like: Node, pieces: list[Node], *call: object) -> Node:
    pieces.append(add_call(graph, like, *call))  # type: ignore[arg-type]
    return pieces[-1]


@contextlib.contextmanager
def taken_apart(graph: Graph) -> Iterator[None]:
    """Afterwards, a composite of which we took no piece is put back as it was."""
    originals = []
    for node in list(graph.nodes):
        if node.op == "call_function" and (take_apart := _COMPOSITES.get(getattr(node.target, "__name__", ""))):
            pieces: list[Node] = []
            with graph.inserting_before(node):
                uses = take_apart(node, functools.partial(_add_piece, graph, node, pieces))
            if uses:
                originals.append((node.target, node.meta, uses, pieces))
                node.replace_all_uses_with(pieces[-1])
                graph.erase_node(node)
    yield
    for target, meta, uses, pieces in originals:
        if all(piece.users for piece in pieces) and all(set(pieces).issuperset(x.users) for x in pieces[:-1]):
            with graph.inserting_before(pieces[-1]):
                restored = graph.call_function(target, (), {name: x.args[slot] for name, (x, slot) in uses.items()})  # type: ignore[arg-type]
            restored.meta = meta
            pieces[-1].replace_all_uses_with(restored)
            for piece in reversed(pieces):
                graph.erase_node(piece)
