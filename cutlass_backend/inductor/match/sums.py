"""Finds products that are only added up, `a @ b + c @ d`, so that one accumulator can hold them all."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import op_of, part_of, product_of, unscaled_part_of
from cutlass_backend.inductor.aten.symbolic import same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES
from cutlass_backend.inductor.graph import at_once
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.match.adapters import Adapter
from cutlass_backend.ir.product import MAX_PARTS, Form

aten = torch.ops.aten

_REACH = 32  # nodes


def is_multiplied(gemm: Node) -> bool:
    """Whether we take operands such as its own."""
    with contextlib.suppress(UnsupportedError):
        return bool(product_of(gemm))
    return False


def kind_of(gemm: Node) -> Hashable:
    """What the parts of one kernel have in common: types, which way their operands lie, and any groups."""
    part = unscaled_part_of(gemm)
    values = map(value_of, (part.a.data, part.b.data))
    return (*((value.dtype, value.dim(), strides_of(value)[-1] == 1) for value in values), part.a.offsets)


def can_join(other: Node, gemm: Node, info: GraphInfo) -> bool:
    """Whether an earlier GEMM is free, and has a product of the same shape."""
    return (
        other not in info.claimed
        and info.position[other] < info.position[gemm]
        and info.segment[other] == info.segment[gemm]
        and same_shape(shape_of(value_of(other)), shape_of(value_of(gemm)))
    )


def _addends(node: Node) -> list[Node]:
    """The inputs that reach the node's value with nothing done to them but addition, or an adapter's scaling."""
    if at_once.is_required(node):
        return []
    if adapter := Adapter.ending_in(node):
        return [adapter.gemm]
    if op := op_of(node):
        return op.addends(node)
    if node.target in RESHAPES or (pointwise.is_cast(node) and value_of(node).dtype is torch.float32):
        return node.all_input_nodes[:1]
    is_sum = node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1 and node.args[0] is not node.args[1]
    return node.all_input_nodes if is_sum else []


def _sums_above(gemm: Node) -> list[Node]:
    """The GEMM, and the chain of additions that alone use it."""
    path = list(adapter.nodes) if (adapter := Adapter.of(gemm)) else [gemm]
    while len(path) < _REACH and len(path[-1].users) == 1 and path[-1] in _addends(user := next(iter(path[-1].users))):
        path.append(user)
    return path


def _is_term(node: Node) -> bool:
    return bool((op := op_of(node)) and op.adds_product(node))


def _are_alike(first: Node, second: Node) -> bool:
    """Whether two terms could be parts of one kernel. Two adapters are judged later, beside an ordinary term."""
    adapter, other = (Adapter.of(first), second) if Adapter.of(first) else (Adapter.of(second), first)
    return bool(Adapter.of(other) or adapter.part_like(other)) if adapter else kind_of(first) == kind_of(second)


def _group(gemms: tuple[Node, ...], sums: frozenset[Node]) -> GemmGroup | None:
    """None unless one of the GEMMs can be read as it is, and the others can be made like it."""
    adapters = {gemm: adapter for gemm in gemms if (adapter := Adapter.of(gemm))}
    ordinary = [gemm for gemm in gemms if gemm not in adapters]
    if len(set(map(kind_of, ordinary))) != 1 or not is_multiplied(ordinary[0]):
        return None
    parts = [adapters[gemm].part_like(ordinary[0]) if gemm in adapters else part_of(gemm) for gemm in gemms]
    if not all(parts):
        return None
    product = replace(product_of(ordinary[0]), form=Form.SUMMED, parts=len(gemms))
    folded = frozenset(node for adapter in adapters.values() for node in adapter.nodes)
    return GemmGroup(product, gemms, tuple(filter(None, parts)), sums, adapters=folded)


def terms_with(gemm: Node) -> list[Node]:
    """The GEMMs that are added up with this one, which is among them."""
    path = _sums_above(gemm)
    tree = list(path)
    for node in itertools.islice(tree, 2 * _REACH):  # it grows as it is walked
        tree += [x for x in _addends(node) if len(x.users) == 1 and x not in tree]
    return [x for x in tree if _is_term(x) and set(_sums_above(x)) & set(path)]


def summed(gemm: Node, info: GraphInfo) -> Iterator[GemmGroup]:
    """The sums whose last term this is, with the most terms first."""
    if not _is_term(gemm):
        return
    path = _sums_above(gemm)
    others = [x for x in terms_with(gemm) if can_join(x, gemm, info) and _are_alike(x, gemm)]
    others.sort(key=info.position.__getitem__)
    for count in range(min(len(others), MAX_PARTS - 1), 0, -1):
        gemms = (*others[-count:], gemm)
        paths = [_sums_above(part) for part in gemms]
        if common := [node for node in path if all(node in each for each in paths)]:
            sums = frozenset(node for each in paths for node in each[: each.index(common[0]) + 1])
            yield from filter(None, [_group(gemms, sums)])
