"""Recognises a GEMM's operand that the graph quantises by the amax of each row or each column."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.aten.gemms import is_gemm_like
from cutlass_backend.inductor.aten.pointwise import is_pointwise
from cutlass_backend.inductor.aten.symbolic import bytes_of, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, base, is_transpose, readers

aten = torch.ops.aten

_LEAST_BYTES = 2**21  # for a smaller operand, another launch costs more than a better kernel saves
_REACH = 16  # nodes


@dataclass(frozen=True)
class AmaxScaling:
    amax: Node
    scales: Node  # a vector that is computed from the amax alone
    scaled: Node  # the matrix, times or over the scales
    operand: Node  # its cast to 8 bits, or a copy of that


def _origin(node: Node) -> Node:
    """The nearest node, from this one back, that is not a view or an elementwise op of a single tensor."""
    for _ in range(_REACH):
        is_step = is_pointwise(node) or is_transpose(node) or node.target in PLAIN_RESHAPES
        if not is_step or len(node.all_input_nodes) != 1:
            break
        node = node.all_input_nodes[0]
    return node


def _is_large_operand(node: Node) -> bool:
    if node.target not in (torch.ops.prims.convert_element_type.default, aten.clone.default):
        return False
    value = value_of(node)
    is_large = value.dim() == 2 and value.element_size() == 1 and bytes_of(value) >= _LEAST_BYTES
    return is_large and any(map(is_gemm_like, readers(node)))


def _scaling_of(operand: Node) -> AmaxScaling | None:
    scaled = _origin(operand)
    if scaled.target not in (aten.mul.Tensor, aten.div.Tensor) or value_of(scaled).dim() != 2:
        return None
    rows, columns = shape_of(value_of(scaled))
    for scales in (x for x in scaled.all_input_nodes if isinstance(value_of(x), Tensor)):
        is_vector = shape_of(value_of(scales)) in ((rows, 1), (1, columns), (columns,))
        if is_vector and (amax := _origin(scales)).target is aten.amax.default:
            return AmaxScaling(amax, scales, scaled, operand)
    return None


def scalings_in(nodes: Iterable[Node]) -> list[AmaxScaling]:
    return [found for node in nodes if _is_large_operand(node) and (found := _scaling_of(node))]


def scaled_both_ways(scalings: Iterable[AmaxScaling]) -> list[Node]:
    """The matrices of which several amaxes are taken, as of a gradient in FP8 training. Several kernels read them."""
    amaxes = defaultdict(set)
    for each in scalings:
        if (magnitudes := base(each.amax.all_input_nodes[0])).target is aten.abs.default:
            amaxes[base(magnitudes.all_input_nodes[0])].add(each.amax)
    return [matrix for matrix in amaxes if len(amaxes[matrix]) > 1]
