"""Moves an RMSNorm's row scale past the GEMMs that read it: `(x * r * g) @ w` is `((x * g) @ w) * r`.

The GEMM that makes `x` can then write `x * g` and the partial sums of squares too, and the norm has no pass over memory
of its own. Only bfloat16 has the range to hold values that are not yet normalised.
"""

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.inductor import pointwise
from cutlass_backend.inductor.frame import RESHAPES
from cutlass_backend.inductor.gemm import GEMMS
from cutlass_backend.inductor.rewrite import add_call
from cutlass_backend.inductor.survey import readers
from cutlass_backend.inductor.symbolic import is_static, shape_of, value_of

aten = torch.ops.aten

_REACH = 8  # nodes between the norm and a GEMM
_FEWEST_ELEMENTS = 2**22  # with fewer, the norm's kernel costs little more than the one that finishes the sums


def _is_gain(node: Node, value: Node) -> bool:
    """Whether the node multiplies `value` by one factor for each column."""
    others = [value_of(x) for x in node.all_input_nodes if x is not value]
    is_vector = len(others) == 1 and isinstance(others[0], Tensor) and others[0].dim() == 1
    return node.target is aten.mul.Tensor and is_vector


def _gemms_after(node: Node, depth: int = 0) -> list[Node]:
    """The GEMMs whose rows the node scales, or none if anything else depends on it."""
    found = []
    for user in node.users:
        if user.target is aten.mm.default and user.args[1] is not node:
            found.append(user)
            continue
        is_linear = user.target in RESHAPES or pointwise.is_cast(user) or _is_gain(user, node)
        if depth == _REACH or not is_linear or value_of(user).dtype not in (torch.bfloat16, torch.float32):
            return []
        before, after = value_of(node), value_of(user)
        same_rows = shape_of(before)[-1:] == shape_of(after)[-1:] and before.numel() == after.numel()
        if not same_rows or not (further := _gemms_after(user, depth + 1)):
            return []
        found += further
    return found


def _can_take_scale(gemm: Node) -> bool:
    """Unless Inductor could apply the scale in passing, the race is charged for it and flatters us. On a wide output,
    such as a vocabulary's, that could hide a loss that is larger than the norm's whole cost."""
    k, n = shape_of(value_of(gemm.args[1]))
    is_fair = all(map(pointwise.is_pointwise, readers(gemm))) or (is_static(value_of(gemm)) and n <= 4 * k)
    return value_of(gemm).dtype is torch.bfloat16 and is_fair


def _follows_a_gemm(node: Node, depth: int = 0) -> bool:
    passes = depth < _REACH and (node.target in RESHAPES or pointwise.is_pointwise(node))
    return node.target in GEMMS or (passes and any(_follows_a_gemm(x, depth + 1) for x in node.all_input_nodes[:2]))


class Move:
    """Making one changes the graph."""

    def __init__(self, scaled: Node, gemms: list[Node]) -> None:
        graph = self._graph = scaled.graph
        self._meta, (self._values, self._scale) = scaled.meta, scaled.all_input_nodes
        self._readers = scaled.replace_all_uses_with(self._values)
        graph.erase_node(scaled)
        with graph.inserting_after(self._scale):
            self._column = add_call(graph, self._scale, aten.reshape.default, self._scale, [-1, 1])
        self._added: dict[Node, list[Node]] = {}
        for gemm in gemms:
            users = set(gemm.users)
            with graph.inserting_before(gemm.next):
                product = add_call(graph, gemm, aten.mul.Tensor, gemm, self._column)
                result = add_call(graph, gemm, torch.ops.prims.convert_element_type.default, product, torch.bfloat16)
            gemm.replace_all_uses_with(result, users.__contains__)
            self._added[gemm] = [result, product]

    def paid_off(self, fused: Container[Node]) -> bool:
        """Whether our kernels run its GEMMs, and the mean behind its scale."""
        means = (mean for with_epsilon in self._scale.all_input_nodes for mean in with_epsilon.all_input_nodes)
        return all(gemm in fused for gemm in self._added) and any(mean in fused for mean in means)

    def undo(self) -> None:
        for gemm, added in self._added.items():
            added[0].replace_all_uses_with(gemm)
            for node in added:
                self._graph.erase_node(node)
        self._graph.erase_node(self._column)
        with self._graph.inserting_before(min(self._readers)):
            scaled = self._graph.call_function(aten.mul.Tensor, (self._values, self._scale))
        scaled.meta = self._meta
        for reader in self._readers:
            reader.replace_input_with(self._values, scaled)


def move_all(graph: Graph) -> list[Move]:
    moves = []
    for scale in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        scaled = next(iter(scale.users), scale)
        if len(scale.users) != 1 or scaled.target is not aten.mul.Tensor or scaled.all_input_nodes[1:] != [scale]:
            continue
        values = scaled.all_input_nodes[0]
        x, r = value_of(values), value_of(scale)
        if is_static(x) and x.dtype is r.dtype is torch.float32 and shape_of(r) == (*shape_of(x)[:-1], 1):
            gemms = _gemms_after(scaled) if x.numel() >= _FEWEST_ELEMENTS and _follows_a_gemm(values) else []
            if gemms and all(map(_can_take_scale, gemms)):
                moves.append(Move(scaled, gemms))
    return moves
