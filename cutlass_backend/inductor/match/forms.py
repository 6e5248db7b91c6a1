"""Finds the GEMMs that one kernel could multiply together. Each search looks at a bounded number of nodes."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import halves, pointwise
from cutlass_backend.inductor.aten.gemms import op_of, operands, part_of, product_of
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, expression, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_view
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo, is_generated
from cutlass_backend.inductor.graph.index_map import piece_of
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.match.sums import can_join, is_multiplied, kind_of, summed
from cutlass_backend.ir.fusion import Half
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.product import MAX_PARTS, Form

aten = torch.ops.aten

_REACH = 32  # nodes


def value_numbers(info: GraphInfo) -> dict[Node, Node]:
    """Maps each node to the first one that is the same views and casts of the same tensor."""
    first: dict[Hashable, Node] = {}
    numbers: dict[Node, Node] = {}

    def key(argument: Any) -> Hashable:
        if isinstance(argument, list | tuple):
            return tuple(map(key, argument))
        if isinstance(value_of(argument), SYMBOLIC):
            return (expression(value_of(argument)),)
        return (numbers[argument] if isinstance(argument, Node) else argument,)

    for node in info.nodes:
        numbers[node] = node
        if is_view(node) or pointwise.is_cast(node):
            arguments = key((node.args, tuple(node.kwargs.items())))
            numbers[node] = first.setdefault((node.target, info.segment[node], arguments), node)
    return numbers


def _may_meet(first: Node, second: Node) -> bool:
    """False if no op that Inductor generates can depend on both products. It spares the matcher hopeless groups."""
    reached = []
    for gemm in (first, second):
        below = [gemm]
        for node in itertools.islice(below, _REACH):  # it grows as it is walked
            below += [x for x in itertools.islice(node.users, _REACH) if is_generated(x)]
        reached.append(below)
    return any(len(below) > _REACH for below in reached) or not set(reached[0]).isdisjoint(reached[1])


def _gate(gemms: tuple[Node, ...], first: Operand[Argument], second: Operand[Argument]) -> GemmGroup:
    group = GemmGroup.of(gemms[0])
    parts = tuple(Part(group.parts[0].a, b) for b in (first, second))
    return GemmGroup(replace(group.product, form=Form.GATED, parts=2), gemms, parts)


class Forms:
    def __init__(self, gemms: Iterable[Node], info: GraphInfo) -> None:
        self._info, self.numbers = info, value_numbers(info)
        self._neighbours: dict[Node, list[Node]] = {}  # for each GEMM, the last few before it that have the same A
        self._by_operand = defaultdict[Node, list[Node]](list)
        for gemm in filter(op_of, gemms):
            earlier = self._by_operand[self.numbers[operands(gemm)[0]]]
            self._neighbours[gemm] = earlier[: -MAX_PARTS - 1 : -1]
            earlier.append(gemm)

    def identity(self, operand: Operand[Argument]) -> Hashable:
        """Equal for operands that are the same views and casts of the same tensors."""
        return operand.map(lambda x: self.numbers[x] if isinstance(x, Node) else (self.numbers[x.source], x.steps))

    def sharing_a(self, gemm: Node) -> list[Node]:
        """The GEMMs that have this one's A, or the first few of them."""
        return self._by_operand[self.numbers[operands(gemm)[0]]][:_REACH]

    def ending_in(self, gemm: Node, rules: Rules) -> Iterator[GemmGroup]:
        """The groups whose last GEMM this is. The matcher then checks that their products fit into one epilogue."""
        if Form.SUMMED in rules.forms and not rules.round_every_op:  # one accumulator cannot round each term
            yield from summed(gemm, self._info)
        if Form.GATED in rules.forms and is_multiplied(gemm) and not product_of(gemm).is_mixed:
            yield from self._gated(gemm)
            yield from self._chunked(gemm)

    def _gated(self, gemm: Node) -> Iterator[GemmGroup]:
        """`f(a @ b, a @ c)`."""
        for other in filter(is_multiplied, self._neighbours[gemm]):
            is_alike = kind_of(other) == kind_of(gemm) and product_of(other) == product_of(gemm)
            shares_a = self.identity(part_of(other).a) == self.identity(part_of(gemm).a)
            if is_alike and shares_a and can_join(other, gemm, self._info) and _may_meet(other, gemm):
                yield _gate((other, gemm), part_of(other).b, part_of(gemm).b)

    def _chunked(self, gemm: Node) -> Iterator[GemmGroup]:
        """`f(*(a @ b).chunk(2, -1))`, which is a gate whose two weights are the halves of `b`."""
        below = [gemm]
        for node in itertools.islice(below, _REACH):
            if node is gemm or node.target in RESHAPES or pointwise.is_pointwise(node):
                below += itertools.islice(node.users, _REACH)
        is_cut = any(halves.is_split(node) or halves.is_glu(node) or halves.half_of(node) for node in below)
        if is_cut and halves.width_of_half(value_of(gemm)) and not product_of(gemm).b_scales:
            _, b = operands(gemm)
            yield _gate((gemm,), *(Operand(piece_of(b, half)) for half in Half))
