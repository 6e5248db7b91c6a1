"""Has the backward pass compute a norm's result again, so that the forward pass can defer the norm.

The result is otherwise saved for a weight's gradient. See match/deferrals.py.
"""

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten import pointwise, rms_norm
from cutlass_backend.inductor.aten.symbolic import bytes_of, is_static, value_of
from cutlass_backend.inductor.aten.views import base, readers, with_views
from cutlass_backend.inductor.graph import ordering
from cutlass_backend.inductor.graph.edits import is_backward, recompute
from cutlass_backend.inductor.match.deferrals import can_defer
from cutlass_backend.ir.product import MAX_PARTS

aten = torch.ops.aten

_GEMMS = (aten.mm.default, aten.addmm.default)
_LEAST_BYTES = 2**23  # a smaller norm costs no more than the launch that computes it again


def _follows_a_gemm(x: Node) -> bool:
    sources = [x, *x.all_input_nodes] if pointwise.is_pointwise(x) else [x]
    return any(base(source).target in _GEMMS for source in sources)


def normalise_again(graph: Graph, has_named_sizes: bool) -> None:
    """With dynamic rows, a norm is deferred only at named sizes."""
    for result in [node for node in graph.nodes if node.op == "call_function" and not is_backward(node)]:
        norm = rms_norm.ending_in(result)
        if not (norm and can_defer(norm) and _follows_a_gemm(norm.x)):
            continue
        if bytes_of(value_of(result)) < _LEAST_BYTES or not (has_named_sizes or is_static(value_of(result))):
            continue
        gemms = set(readers(result))
        forward = [gemm for gemm in gemms if not is_backward(gemm)]
        is_saved = len(forward) <= MAX_PARTS and len(forward) < len(gemms) and "recompute" not in result.meta
        if is_saved and all(gemm.target in _GEMMS for gemm in gemms):
            scaling = norm.nodes.difference(ordering.inputs_first([norm.factor], follow=norm.nodes.__contains__))
            recompute([*scaling, *with_views([result])])
