"""Has our kernels store their pieces of a `cat` in it, so that Inductor copies only the other pieces."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.symbolic import named_arguments, value_of
from cutlass_backend.inductor.compat import V, ir, lowering
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.slices import Slice, slice_for
from cutlass_backend.inductor.lower.op import allocated_outputs, fixed_layout, launch_output
from cutlass_backend.ir.fusion import Output
from cutlass_backend.runtime.program import decode

_KEY = "cutlass_backend_slices"  # in a node's `meta`: the strides and the offset of each piece that is ours


@torch.library.custom_op("cutlass_backend::cat", mutates_args=())
def _cat(pieces: list[Tensor], dim: int) -> Tensor:
    return torch.cat(pieces, dim)


_cat.register_fake(lambda pieces, dim: torch.cat(pieces, dim))
_OP = torch.ops.cutlass_backend.cat.default


@lowering.register_lowering(_OP, type_promotion_kind=None)
def _lower(pieces: list[Any], dim: int) -> Any:
    """As in Inductor's own ConcatKernel, nothing runs: each piece's buffer becomes a view of the whole."""
    node = V.graph.current_node
    value, sources, start = value_of(node), named_arguments(node)["pieces"], sympy.Integer(0)
    concat = ir.ConcatKernel(name=None, layout=fixed_layout(value, value.shape, value.stride()), inputs=[])
    whole, buffers = ir.StorageBox(concat), []
    for place, (piece, source) in enumerate(zip(pieces, sources, strict=True)):
        stop = start + piece.get_size()[dim]
        if place in node.meta[_KEY] and (buffer := launch_output(piece)):
            (strides, offset), sizes = node.meta[_KEY][place], buffer.get_size()
            layout = fixed_layout(value, sizes, strides[-len(sizes) :], offset)
            buffer.layout = ir.NonOwningLayout(ir.ReinterpretView(data=whole, layout=layout))
        else:
            is_private = len(source.users) == 1 and sources.count(source) == 1  # or it must keep its own memory
            window = ir.SliceView.create(whole, dim, start, stop, clamp=False)
            buffer = ir.ConcatKernel.realize_into(piece if is_private else lowering.clone(piece), window)
        buffers.append(buffer)
        start = stop
    concat.name = V.graph.register_buffer(concat)
    concat.inputs = ir.ConcatKernel.unwrap_storage(buffers)
    V.graph.register_operation(concat)
    return ir.TensorBox(whole)


# Inductor would store a custom op's arguments, to give them exact strides.
lowering.add_layout_constraint(_OP, lambda _, *arguments: (arguments, {}))


def _plain_outputs(graph: Graph) -> Iterator[Node]:
    """The outputs of our calls that are ordinary row-major matrices."""
    ops = torch.ops.cutlass_backend
    for call in (node for node in graph.nodes if node.target in (ops.gemm.default, ops.gemm_multi.default)):
        outputs = allocated_outputs(decode(named_arguments(call)["program"]).fusion)
        for node in call.users if len(outputs) > 1 else [call]:
            output = outputs[node.args[1] if node.target is operator.getitem else 0]  # type: ignore[index]
            if output == Output(output.dtype):
                yield node


def store_pieces_in_place(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        return
    info, slices = GraphInfo(graph), defaultdict[Node, list[Slice]](list)
    for output in _plain_outputs(graph):
        if found := slice_for(output, IndexMap.of(value_of(output)), info):
            info.memory.reserve([found.growth])
            slices[found.cat].append(found)
    for cat, ours in slices.items():
        pieces, dim = (named_arguments(cat)[name] for name in ("tensors", "dim"))
        with graph.inserting_before(cat):
            joined = graph.call_function(_OP, (pieces, dim % value_of(cat).dim()))
        joined.meta.update(cat.meta | {_KEY: {each.piece: (each.strides, each.offset) for each in ours}})
        cat.replace_all_uses_with(joined)
        graph.erase_node(cat)
