"""Finds an operand that is cast from 8 bits only for its GEMM. A kernel can read the 8-bit tensor instead.

If the operand is also scaled, alike for all terms of a sum, the epilogue scales the product. nibbles.py does the
like for 4 bits.
"""

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import pointwise
from cutlass_backend.inductor.aten.gemms import describe_op, operands, product_of
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, then, views_to
from cutlass_backend.inductor.aten.symbolic import is_static, same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import is_view, readers
from cutlass_backend.inductor.graph.gemm_group import Factor, GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.match.nibbles import with_unpacking
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import COLUMNS, ROWS
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.product import Product

aten = torch.ops.aten

_NARROW = {dtype.native: dtype for dtype in (DType.I8, DType.E4M3, DType.E5M2)}


def _is_widening(node: Node) -> bool:
    return pointwise.is_cast(node) and value_of(node.args[0]).dtype in _NARROW and value_of(node).is_floating_point()


def _chain_to(operand: Node) -> tuple[list[Node], Node | None]:
    """What may be a widening cast, and the nodes from it to the operand. And the scale, if one of them is a `mul`."""
    chain = views_to(operand)
    if pointwise.is_cast(chain[0]) and value_of(chain[0].args[0]).dtype is torch.float32:
        chain = [*views_to(chain[0].all_input_nodes[0]), *chain]
    if chain[0].target is aten.mul.Tensor:
        for widened, scale in (chain[0].args, chain[0].args[::-1]):
            if isinstance(widened, Node) and isinstance(scale, Node) and _is_widening(views_to(widened)[0]):
                return [*views_to(widened), *chain], scale
    return chain, None


def _factor(scale: Node, chain: list[Node], is_b: bool) -> Factor | None:
    """The scale as an input of the epilogue. None if it varies along K."""
    place = next(index for index, node in enumerate(chain) if node.target is aten.mul.Tensor)
    scaled, value = value_of(chain[place]), value_of(scale)
    is_plain = isinstance(value, torch.Tensor) and value.is_floating_point() and value.device == scaled.device
    if not (is_plain and is_static(scaled) and same_shape(shape_of(value_of(chain[place - 1])), shape_of(scaled))):
        return None
    views = [(node.target, node.args[1:]) for node in chain[place:] if is_view(node)]
    spread, k_dim = then(scale, (aten.expand.default, (shape_of(scaled),)), *views), 0 if is_b else 1
    if value_of(spread).dim() != 2 or strides_of(value_of(spread))[k_dim] != 0:
        return None
    return Factor(then(spread, (aten.select.int, (k_dim, 0))), COLUMNS if is_b else ROWS)


def with_cast(gemm: Node, info: GraphInfo) -> GemmGroup | None:
    wide, (a, b) = product_of(gemm).a, operands(gemm)
    if not describe_op(gemm).takes_any_strides or not wide.is_half:
        return None
    for operand in (b, a):
        chain, scale = _chain_to(operand)
        steps = [node for node in chain if not is_view(node)]
        is_private = _is_widening(chain[0]) and all(
            list(readers(node)) == [reader] for node, reader in zip(steps, [*steps[1:], gemm], strict=True)
        )
        if not (is_private and info.segment[chain[0]] == info.segment[gemm]):
            continue
        source, factor = chain[0].all_input_nodes[0], scale and _factor(scale, chain, is_b=operand is b)
        if value_of(source).device == value_of(gemm).device and info.is_stored(source) and (factor or not scale):
            direct = PendingView(source, tuple((node.target, node.args[1:]) for node in chain if is_view(node)))
            narrow = _NARROW[value_of(source).dtype]
            product = Product(wide, narrow) if operand is b else Product(narrow, wide)
            part: Part[Argument] = Part.of(a, direct) if operand is b else Part.of(direct, b)
            apart = None if factor else GemmGroup.of(gemm)
            return GemmGroup(
                product,
                (gemm,),
                (part,),
                prologue=tuple(chain),
                without_prologue=apart,
                factors=(factor,) if factor else (),
            )
    return with_unpacking(gemm, info)
