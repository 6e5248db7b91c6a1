"""LoRA's up-projection, `scale * (h @ b)`, as a few more terms of the large GEMM that it is added to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, Step, dense_copy, take_step, then
from cutlass_backend.inductor.aten.symbolic import is_static, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.ir.operands import Operand, Part

aten, prims = torch.ops.aten, torch.ops.prims

_MAX_RANK = 256
_MAX_NODES = 8


def _factor(node: Node) -> float | None:
    """What a node multiplies its first input by, if that is all it does apart from reshaping and casting it."""
    if node.target is aten.mul.Tensor and isinstance(node.args[1], int | float):
        return float(node.args[1])
    is_float_cast = pointwise.is_cast(node) and value_of(node).dtype in (torch.float32, torch.bfloat16)
    return 1 if node.target in RESHAPES or is_float_cast else None


def _in_bf16_pieces(call: Callable[..., Any], matrix: Any, is_a: bool) -> Any:
    """An fp32 matrix is the sum of a high and a low bf16 one. This lays such pieces end to end along K.

    (high, low, high) times (high, high, low) then has 16 good bits. Only the first piece keeps an infinity or a NaN.
    """
    is_finite = call(aten.lt.Scalar, call(aten.abs.default, matrix), math.inf)
    zero = call(aten.full.default, [], 0, dtype=torch.float32, device=value_of(matrix).device)
    finite = call(aten.where.self, is_finite, matrix, zero)
    bits = call(aten.bitwise_and.Scalar, call(aten.view.dtype, finite, torch.int32), -(2**16))
    high = call(aten.view.dtype, bits, torch.float32)
    first, low = call(aten.where.self, is_finite, high, matrix), call(aten.sub.Tensor, finite, high)
    pieces = call(aten.cat.default, [first, low, high], 1) if is_a else call(aten.cat.default, [first, high, low], 0)
    return call(prims.convert_element_type.default, pieces, torch.bfloat16)


@dataclass(frozen=True)
class Adapter:
    """A thin `mm` that must be changed before it can share an accumulator: it is scaled, or is in fp32."""

    nodes: tuple[Node, ...]  # the GEMM, and the reshapes, scalings and casts that alone use it
    scale: float

    @property
    def gemm(self) -> Node:
        return self.nodes[0]

    @staticmethod
    def of(gemm: Node) -> "Adapter | None":
        if gemm.target is not aten.mm.default:
            return None
        rank, nodes, scale = shape_of(value_of(operands(gemm)[0]))[1], [gemm], 1.0
        while len(nodes) < _MAX_NODES and len(nodes[-1].users) == 1:
            if (factor := _factor(user := next(iter(nodes[-1].users)))) is None:
                break
            nodes, scale = [*nodes, user], scale * factor
        is_thin = isinstance(rank, int) and rank <= _MAX_RANK and pointwise.is_moderate(scale)
        is_wide = value_of(gemm).dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        is_scaled = any(node.target is aten.mul.Tensor for node in nodes)  # peft's default scale is 1
        return Adapter(tuple(nodes), scale) if is_thin and (is_scaled or is_wide) else None

    @staticmethod
    def ending_in(node: Node) -> "Adapter | None":
        source = node
        for _ in range(_MAX_NODES):
            if _factor(source) is None:
                break
            source = source.all_input_nodes[0]
        adapter = Adapter.of(source) if source is not node else None
        return adapter if adapter and adapter.nodes[-1] is node else None

    def part_like(self, gemm: Node) -> Part[Argument] | None:
        """Its operands with the scale in them, in the type and the layouts of another GEMM's. None if there are none.

        fp16 has too little range to take a scale, or the low piece of an fp32.
        """
        theirs = [value_of(operand) for operand in operands(gemm)]
        if gemm.target not in (aten.mm.default, aten.addmm.default) or any(
            x.dim() != 2 or x.dtype is not torch.bfloat16 for x in theirs
        ):
            return None
        if (dtype := value_of(self.gemm).dtype) not in (torch.bfloat16, torch.float32):
            return None
        arguments: list[Argument] = []
        for side, operand, like in zip("ab", operands(self.gemm), theirs, strict=True):
            steps: list[Any] = [(aten.mul.Tensor, (self.scale,))] * (side == "b" and self.scale != 1)
            if dtype is torch.float32:
                steps.append((_in_bf16_pieces, (side == "a",)))
            is_row_major = strides_of(like)[-1] == 1
            if steps or is_row_major != (strides_of(value_of(operand))[-1] == 1):
                steps.append((dense_copy, (is_row_major,)))
            arguments.append(PendingView(operand, tuple(steps)) if steps else operand)
        return Part.of(*arguments)


def as_one_part(group: GemmGroup) -> GemmGroup | None:
    """A sum of a large GEMM and a thin one as a single part with an adapter, which can join a gate or siblings."""
    if not group.product.form.sums_products or len(group.gemms) != 2 or not group.product.has_only_data:
        return None
    if group.prologue or not all(is_static(value_of(x)) for x in group.tensors):  # such a part has no fast fallback
        return None
    pairs = sorted(zip(group.gemms, group.parts, strict=True), key=lambda pair: value_of(pair[1].a.data).shape[-1])
    (gemm, thin), (other, large) = pairs
    is_thin = gemm.target is aten.mm.default and value_of(gemm.args[0]).shape[-1] <= _MAX_RANK
    if not is_thin or other in group.adapters or not group.product.a.is_half:
        return None
    part = Part(Operand(large.a.data, adapter=thin.a.data), Operand(large.b.data, adapter=thin.b.data))
    product = replace(group.product.single, rank=value_of(thin.a.data).shape[-1])
    return replace(group, product=product, parts=(part,), adapters=group.adapters | {gemm})


def _beside(call: Callable[..., Any], left: Any, right: Any, steps: tuple[Step, ...]) -> Any:
    for target, args in steps:
        right = take_step(call, right, target, args)
    return call(aten.cat.default, [left, right], 1)


def with_one_a(first: GemmGroup, second: GemmGroup) -> tuple[GemmGroup, GemmGroup]:
    """A gate's products share A. So that gets the terms of both adapters, and each B has zeros for the other's."""
    left, right = (each.parts[0].a.adapter for each in (first, second))
    ranks = first.product.rank, second.product.rank
    assert left
    assert right

    def laid_like(data: Argument) -> Step:
        return dense_copy, (strides_of(value_of(data))[-1] == 1,)

    def widened(group: GemmGroup, padding: tuple[int, int]) -> GemmGroup:
        (part,) = group.parts
        assert part.b.adapter
        b = then(part.b.adapter, (aten.constant_pad_nd.default, ((0, 0, *padding),)), laid_like(part.b.data))
        part = Part(replace(part.a, adapter=both), replace(part.b, adapter=b))
        return replace(group, product=replace(group.product, rank=sum(ranks)), parts=(part,))

    right = then(right)
    both = then(left, (_beside, (right.source, right.steps)), laid_like(first.parts[0].a.data))
    return widened(first, (0, ranks[1])), widened(second, (ranks[0], 0))
