"""Keeps the transposed operands of torch's grouped GEMM transposed.

If such an operand has no other reader that needs it in memory, Inductor writes it row-major. torch's kernel then fails
a device-side assertion, unless every group is a multiple of 16 bytes long. Our rewrites can take those readers away.
"""

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.aten.views import base
from cutlass_backend.inductor.compat import inductor_prims
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.graph_info import is_generated


def strides_to_keep(gemm: Node, operand: Node) -> list[int] | None:
    """The operand's strides, if Inductor might not keep them."""
    if gemm.target is not torch.ops.aten._grouped_mm.default or not is_generated(base(operand)):
        return None
    match value_of(operand).stride():
        case (int(1), int(pitch)):
            return [1, pitch]
    return None


def keep_column_major(graph: Graph) -> None:
    for gemm in graph.find_nodes(op="call_function", target=torch.ops.aten._grouped_mm.default):
        for operand in gemm.all_input_nodes:
            if strides := strides_to_keep(gemm, operand):
                with graph.inserting_before(gemm):
                    kept = add_call(graph, operand, inductor_prims.force_stride_order, operand, strides)
                gemm.replace_input_with(operand, kept)
