"""Finds a result that the graph only copies into one of its inputs, as in `grad += a @ b`.

The kernel can store it there itself. It reads each element before it writes it, and no two tiles share one.
"""

from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import base_of
from cutlass_backend.inductor.aten.symbolic import same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Region

aten = torch.ops.aten


def copy_of(node: Node, info: GraphInfo) -> Node | None:
    """The `copy_` that alone reads the node, if it writes an input that lies as the node does."""
    copy = next(iter(node.users)) if len(node.users) == 1 else None
    if not copy or copy.target is not aten.copy_.default or copy.args[1] is not node:
        return None
    if any(user.op != "output" for user in copy.users):
        return None
    target = copy.all_input_nodes[0]
    ours, theirs = value_of(node), value_of(target)
    is_alike = (ours.dtype, ours.device) == (theirs.dtype, theirs.device) and all(
        same_shape(describe(ours), describe(theirs)) for describe in (shape_of, strides_of)
    )
    return copy if target.op == "placeholder" and is_alike and info.is_undisturbed(node, copy) else None


def written_in_place(region: Region, copy: Node) -> Region:
    """Raises UnsupportedError if anything could see that the input changes sooner than the graph has it."""
    fusion, target = region.fusion, copy.all_input_nodes[0]
    if len(fusion.outputs) > 1 or fusion.has_heads or fusion.indexes_rows:
        raise UnsupportedError("only a single, ordinary result is written in place")

    inside, stack = region.absorbed.union(region.members), [target]
    while stack:
        users = stack.pop().users.keys() - {copy}
        if not inside.issuperset(users):
            raise UnsupportedError("the tensor that it overwrites has another reader")
        stack += users.difference(region.members)

    own_element = (target, region.members[region.results[0]].locate(value_of(target)))
    reads = [(argument, read.axes) for argument, read in zip(region.inputs, fusion.inputs, strict=True)]
    if target in map(base_of, region.group.tensors) or any(x != own_element for x in reads if base_of(x[0]) is target):
        raise UnsupportedError("it reads other elements of the tensor that it overwrites")
    return replace(region, fusion=replace(fusion, outputs=(replace(fusion.outputs[0], in_place=True),)), copy=copy)
