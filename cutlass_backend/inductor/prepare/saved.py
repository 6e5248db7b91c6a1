"""A forward graph may save a padded tensor. This undoes the padding in a backward graph that could tell."""

import contextlib

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.compat import fake_mode_of
from cutlass_backend.inductor.graph.edits import add_copy
from cutlass_backend.inductor.graph.strides import StrideFreedom, is_dense


def _as_in_eager(placeholder: Node) -> Tensor | None:
    """A fake tensor with the dense strides that the input was traced with, if it now has gaps."""
    value, traced = value_of(placeholder), placeholder.meta.get("tensor_meta")
    with contextlib.suppress(UnsupportedError):  # a size depends on the data
        if isinstance(value, Tensor) and value.layout is torch.strided and traced and not is_dense(value):
            with fake_mode_of(value):
                eager = value.new_empty_strided(value.shape, traced.stride)
            return eager if is_dense(eager) else None
    return None


def restore_strides(graph: Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    padded = {node: eager for node in inputs if (eager := _as_in_eager(node)) is not None}
    harmless = StrideFreedom(list(graph.nodes)).paddable if padded else set()
    for node in (node for node in padded if node not in harmless):
        users = set(node.users)
        with graph.inserting_before(inputs[-1].next):
            node.replace_all_uses_with(add_copy(graph, node, padded[node]), users.__contains__)
