"""Finds the pointwise ops and gathers that feed a region, and that the epilogue should do itself."""

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.aten import dropout, halves, pointwise, rows
from cutlass_backend.inductor.aten.gemms import op_of, operands, side_inputs
from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, base, is_given, is_view
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Members, Rules
from cutlass_backend.ir.epilogue import MAX_OPS

_MAX_DEPTH = 32  # of a chain of producers, which the translator follows by recursion


def tensors_read(node: Node) -> list[Node]:
    """The tensors that an epilogue reads for this node. A GEMM's operands are not among them."""
    if dropout.mask_of(node):
        return []
    sources = side_inputs(node) if op_of(node) else node.all_input_nodes
    return [source for source in sources if isinstance(value_of(source), Tensor)]


def _stays_in_memory(node: Node) -> bool:
    """Whether it is an input of the graph or an output, as a tensor that is saved for the backward pass is."""
    return is_given(node) or any(user.op == "output" for user in node.users)


class Producers:
    def __init__(self, group: GemmGroup, info: GraphInfo, rules: Rules) -> None:
        self._gemm, self._info, self._rules = group.gemms[0], info, rules
        self._operands = {base(operand) for gemm in group.gemms for operand in operands(gemm)}
        product = value_of(self._gemm)
        self._elements = bytes_of(product) // product.element_size() // (2 if group.is_chunked else 1)

    def is_full(self, node: Node) -> bool:
        """Whether it is as large as the product."""
        value = value_of(node)
        return pointwise.constant_of(node) is None and bytes_of(value) >= self._elements * value.element_size()

    def of(self, members: Members) -> frozenset[Node]:
        found: set[Node] = set()
        stack = [(source, 1) for node in members if not is_view(node) for source in tensors_read(node)]
        while stack and len(found) < MAX_OPS:
            node, depth = stack.pop()
            if node not in members and node not in found and self._may_absorb(node, members):
                found.add(node)
                if depth < _MAX_DEPTH and not rows.gather_of(node):  # a gather's matrix and index are read from memory
                    stack += [(source, depth + 1) for source in tensors_read(node)]

        ordered = sorted(found, key=self._info.position.__getitem__)
        while True:
            keep = self._worthwhile([node for node in ordered if node in found], members)
            if keep == found:
                return frozenset(found)
            found = keep

    def _may_absorb(self, node: Node, members: Members) -> bool:
        info, gemm = self._info, self._gemm
        if info.segment[node] != info.segment[gemm] or value_of(node).device != value_of(gemm).device:
            return False
        if node.target in RESHAPES or (node.target is torch.ops.aten.slice.Tensor and halves.half_of(node)):
            return self.is_full(node) and self.is_full(node.all_input_nodes[0])
        if dropout.mask_of(node):  # it is drawn only as a member
            return False
        epilogue = () if node in self._operands else members
        is_gather = self._rules.indexes_rows and rows.gather_of(node) and self.is_full(node)
        if not (pointwise.is_pointwise(node) or is_gather) or node in info.claimed or info.is_stored(node, epilogue):
            return False
        # Combining a GEMM's output with another matrix is work for that GEMM's own epilogue.
        full = [x for x in tensors_read(node) if self.is_full(x)]
        return len(full) < 2 or not any(op_of(base(x)) for x in full)

    def _is_cheap_to_read(self, source: Node, node: Node) -> bool:
        """Whether the epilogue should rather read `source` than `node`, which is computed from it."""
        return self._info.is_stored(source) or (self.is_full(node) and not self.is_full(source))

    def _worthwhile(self, candidates: list[Node], members: Members) -> set[Node]:
        """Those whose inputs are cheap to read, and that either nothing else uses or are cheap to repeat."""
        roots: dict[Node, set[Node]] = {}
        for node in candidates:
            sources = [x for x in tensors_read(node) if pointwise.constant_of(x) is None]
            if all(x in roots or (not is_view(node) and self._is_cheap_to_read(x, node)) for x in sources):
                roots[node] = set().union(*(roots.get(x, {base(x)}) for x in sources))
        keep: set[Node] = set()
        for node in reversed(list(roots)):
            ours = [user in members or user in keep for user in node.users]
            cheap = all(map(_stays_in_memory, roots[node])) and sum(map(self.is_full, roots[node])) <= 1
            cheap |= self.is_full(node) and not any(map(self.is_full, roots[node]))  # such as an outer product
            if all(ours) or (any(ours) and cheap):
                keep.add(node)
        return keep
