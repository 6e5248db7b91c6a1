"""Finds the GEMMs that one kernel could multiply together. Each search looks at a bounded number of nodes."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import halves, pointwise
from cutlass_backend.inductor.aten.gemms import op_of, operands
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, expression, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_view
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo, is_generated
from cutlass_backend.inductor.graph.index_map import piece_of
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.match.adapters import as_one_part, with_one_a
from cutlass_backend.inductor.match.casts import with_cast
from cutlass_backend.inductor.match.sums import can_join, is_multiplied, kind_of, summed, terms_with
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


def _gate(first: GemmGroup, second: GemmGroup) -> GemmGroup:
    """Of two single products, which may be the halves of one GEMM."""
    apart = (
        first.without_prologue and second.without_prologue and _gate(first.without_prologue, second.without_prologue)
    )
    return GemmGroup(
        replace(first.product, form=Form.GATED, parts=2),
        tuple(dict.fromkeys(first.gemms + second.gemms)),
        tuple(Part(first.parts[0].a, each.parts[0].b) for each in (first, second)),
        sums=first.sums | second.sums,
        prologue=tuple(dict.fromkeys(first.prologue + second.prologue)),
        without_prologue=apart,
        factors=first.factors + second.factors,
        adapters=first.adapters | second.adapters,
    )


def _half_of(group: GemmGroup, half: Half) -> GemmGroup:
    """The product of half of the weights' columns."""
    a, b = group.parts[0].a, group.parts[0].b
    # Of all weights with scales, only int4 ones come here. Their columns are the data's first dimension.
    b = Operand(piece_of(b.data, half, 0 if b.scales else -1), b.scales and piece_of(b.scales, half, 1))
    return replace(
        group,
        parts=(Part(a, b),),
        without_prologue=group.without_prologue and _half_of(group.without_prologue, half),
        factors=tuple(each._replace(vector=piece_of(each.vector, half)) for each in group.factors),
    )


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

    def ending_in(self, gemm: Node, widening: GemmGroup | None, rules: Rules) -> Iterator[GemmGroup]:
        """The groups whose last GEMM this is. The matcher then checks that their products fit into one epilogue.

        `widening` is the GEMM with its operand's cast or unpacking, if a kernel could do that.
        """
        if Form.SUMMED in rules.forms and not widening and not rules.round_every_op:  # a sum cannot round each term
            yield from self._adapted_gates(gemm) if Form.GATED in rules.forms else ()
            yield from summed(gemm, self._info)
        if Form.GATED in rules.forms and is_multiplied(gemm):
            last = widening or GemmGroup.of(gemm)
            if last.product.a.bits >= last.product.b.bits:
                yield from self._gated(last)
                yield from self._chunked(last)

    def _gated(self, last: GemmGroup) -> Iterator[GemmGroup]:
        """`f(a @ b, a @ c)`."""
        (gemm,) = last.gemms
        for other in filter(is_multiplied, self._neighbours[gemm]):
            first = (last.prologue and with_cast(other, self._info)) or GemmGroup.of(other)
            is_alike = kind_of(other) == kind_of(gemm) and first.product == last.product
            is_alike = is_alike and len(first.factors) == len(last.factors)
            shares_a = self.identity(first.parts[0].a) == self.identity(last.parts[0].a)
            if is_alike and shares_a and can_join(other, gemm, self._info) and _may_meet(other, gemm):
                yield _gate(first, last)

    def _adapted(self, gemm: Node) -> GemmGroup | None:
        """The GEMM with one adapter, if that is all of the sum that it is in."""
        terms = sorted(terms_with(gemm), key=self._info.position.__getitem__)
        group = next(summed(terms[-1], self._info), None) if len(terms) == 2 else None
        return group and as_one_part(group)

    def _adapted_gates(self, gemm: Node) -> Iterator[GemmGroup]:
        """`f(a @ b + g @ p, a @ c + h @ q)`, where the second terms are thin."""
        position = self._info.position
        if not (last := self._adapted(gemm)) or gemm is not last.gemms[-1]:
            return
        (large,) = set(last.gemms) - last.adapters
        for other in (x for x in self._neighbours[large] if can_join(x, large, self._info)):
            first = self._adapted(other)
            if not first or other in first.adapters or position[first.gemms[-1]] > position[last.gemms[0]]:
                continue
            if (
                kind_of(other) == kind_of(large)
                and self._info.claimed.isdisjoint(first.gemms)
                and _may_meet(other, large)
            ):
                yield _gate(*with_one_a(first, last))

    def _chunked(self, whole: GemmGroup) -> Iterator[GemmGroup]:
        """`f(*(a @ b).chunk(2, -1))`, which is a gate whose two weights are the halves of `b`."""
        (gemm,), product = whole.gemms, whole.product
        below = [gemm]
        for node in itertools.islice(below, _REACH):
            if node is gemm or node.target in RESHAPES or pointwise.is_pointwise(node):
                below += itertools.islice(node.users, _REACH)
        is_cut = any(halves.is_split(node) or halves.is_glu(node) or halves.half_of(node) for node in below)
        can_be_cut = product.b.is_int4 or not product.b_scales  # a half is then a whole number of int4 tiles
        if is_cut and can_be_cut and halves.width_of_half(value_of(gemm)):
            yield _gate(*(_half_of(whole, half) for half in Half))
