"""Adds nodes to a graph."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cutlass_backend.inductor.aten.size_nodes import with_sizes
from cutlass_backend.inductor.aten.symbolic import layout_at, value_of
from cutlass_backend.inductor.compat import fake_mode_of, inductor_prims, tree_leaves

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "from_node", "custom", "partitioner_tag")


def add_call(graph: Graph, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node with its fake value. It gets the place in the model, and the stream, that `like` has.

    Sizes among the arguments may be sympy expressions.
    """
    args = with_sizes(functools.partial(add_call, graph, like), graph, args)
    node = graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _PROVENANCE if key in like.meta})
    with fake_mode_of(tree_leaves(value_of(like))[0]):
        node.meta["val"] = target(*torch.fx.map_arg(args, value_of), **torch.fx.map_arg(kwargs, value_of))
    return node


def update_value(node: Node) -> None:
    """Works out the node's fake value again, after a change to its arguments."""
    assert callable(node.target)
    with fake_mode_of(tree_leaves(value_of(node))[0]):
        node.meta["val"] = node.target(
            *torch.fx.map_arg(node.args, value_of), **torch.fx.map_arg(node.kwargs, value_of)
        )
    node.meta.pop("tensor_meta", None)


def recompute(nodes: Iterable[Node]) -> None:
    """In a joint graph: the backward graph is to compute these nodes again, and they are not to be saved."""
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def is_backward(node: Node) -> bool:
    """In a joint graph: whether the node was traced in the backward pass."""
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def add_copy(graph: Graph, source: Node, wanted: Tensor) -> Node:
    """A copy of `source` in new memory, with the strides of `wanted`, which is dense.

    Inductor chooses the strides of a clone itself, and may pad them. So the copy is flat, and is then viewed.
    """
    call, traced = functools.partial(add_call, graph, source), layout_at(wanted).strides
    order = sorted(range(wanted.dim()), key=lambda dim: -traced[dim])
    sizes = [
        size if isinstance(size, int) else call(aten.sym_size.int, source, dim) for dim, size in enumerate(wanted.shape)
    ]
    flat = call(aten.reshape.default, call(aten.permute.default, source, order), [-1])
    written = call(inductor_prims.force_stride_order, call(aten.clone.default, flat), [1])
    shaped = call(aten.reshape.default, written, [sizes[dim] for dim in order])
    return call(aten.permute.default, shaped, [order.index(dim) for dim in range(wanted.dim())])
