"""Has Inductor add up each token's experts in a pointwise kernel.

Inductor does that for up to seven terms. For the usual eight it writes a reduction, which reads across rows and takes
five times as long.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.symbolic import bytes_of, named_arguments, shape_of, value_of
from cutlass_backend.inductor.compat import inductor_config, lowering
from cutlass_backend.inductor.graph import savings

aten = torch.ops.aten

_MOST_TERMS = 16
_SLOWDOWN = 5  # of the reduction, on an H200
_LEAST_WIDTH = 64  # of a row, so that a warp reads whole sectors


@torch.library.custom_op("cutlass_backend::short_sum", mutates_args=())
def _short_sum(terms: Tensor, dim: int) -> Tensor:
    return terms.sum(dim)


_short_sum.register_fake(lambda terms, dim: terms.sum(dim))
_OP = torch.ops.cutlass_backend.short_sum.default


@lowering.register_lowering(_OP, type_promotion_kind=None)
def _lower(terms: Any, dim: int) -> Any:
    with inductor_config.patch(unroll_reductions_threshold=_MOST_TERMS + 1):
        return lowering.lowerings[aten.sum.dim_IntList](terms, [dim])


# Inductor would store a custom op's arguments, to give them exact strides.
lowering.add_layout_constraint(_OP, lambda _, *arguments: (arguments, {}))


def _adds_rows(node: Node) -> bool:
    """Whether it sums a few contiguous rows for each token."""
    given = named_arguments(node)
    terms = value_of(given["self"])
    if terms.dim() < 3 or [dim % terms.dim() for dim in given["dim"] or ()] != [terms.dim() - 2]:
        return False
    *_, count, width = shape_of(terms)
    is_plain = not given["keepdim"] and value_of(node).dtype is terms.dtype and terms.is_floating_point()
    is_static = isinstance(count, int) and isinstance(width, int)
    return is_plain and is_static and 8 <= count <= _MOST_TERMS and width >= _LEAST_WIDTH and terms.stride(-1) == 1


def unroll(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if _adds_rows(node):
            terms = node.all_input_nodes[0]
            with graph.inserting_before(node):
                unrolled = graph.call_function(_OP, (terms, value_of(terms).dim() - 2))
            unrolled.meta.update(node.meta)
            if not savings.is_noted(node):  # or we added this sum, and Inductor alone would not have had it
                saved = Overhead((_SLOWDOWN - 1) * bytes_of(value_of(terms)))
                savings.note(unrolled, "A token's experts are summed by a pointwise kernel", saved)
            node.replace_all_uses_with(unrolled)
            graph.erase_node(node)
