"""One description for each of ATen's GEMM ops: its operands, their types, and its arithmetic on the product."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import quantised
from cutlass_backend.inductor.aten.gemm_op import GemmOp, Read, traced_shape, transposed
from cutlass_backend.inductor.aten.pending_view import Argument, base_of
from cutlass_backend.inductor.aten.symbolic import named_arguments, shape_of, value_of
from cutlass_backend.inductor.compat import schema_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import ROWS, Levels
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.product import Groups, Product, Ragged

aten = torch.ops.aten


@dataclass(frozen=True)
class Matmul(GemmOp):
    """`alpha * a @ b + beta * addend`, where the addend is the first argument if there is one."""

    takes_any_strides: bool = True

    def multiplies(self, a: DType, b: DType) -> bool:
        return a is b and (a.is_half or a is DType.F32 or not a.in_kernels)

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        dtype = builder.nodes[product].dtype
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        if alpha == 0:
            raise UnsupportedError("alpha is 0")

        def scaled(value: int, factor: Any) -> int:
            if factor == 1:
                return value
            if isinstance(factor, complex) or not dtype.is_float:
                raise UnsupportedError("alpha and beta must be 1 for complex operands")
            number = read(factor) if isinstance(factor, Node) else builder.constant(factor, dtype)
            return builder.apply("mul", value, number, dtype=dtype)

        if not self.operands[0] or beta == 0:  # as in eager, NaN in the addend is then ignored
            return scaled(product, alpha)
        return builder.apply("add", scaled(product, alpha), scaled(read(side_inputs(node)[0]), beta), dtype=dtype)

    def adds_product(self, node: Node) -> bool:
        return bool(node.kwargs.get("alpha", 1) == 1)

    def addends(self, node: Node) -> list[Node]:
        return side_inputs(node) if node.kwargs.get("beta", 1) == 1 else []


class HalfMatmul(GemmOp):
    """`a @ b` of operands that have the same 16-bit type."""

    def multiplies(self, a: DType, b: DType) -> bool:
        return a is b and a.is_half


class GroupedMatmul(HalfMatmul):
    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        if any(named_arguments(node).get(name) is not None for name in ("bias", "scale_result")):
            raise UnsupportedError("a grouped GEMM's own bias and scale_result are not supported")
        return product

    def adds_product(self, node: Node) -> bool:
        return True

    def offsets(self, node: Node) -> Node | None:
        offsets: Node | None = named_arguments(node)["offs"]
        return offsets


class ScaledGroupedMatmul(GroupedMatmul):
    """In FP8, with ragged rows, a scale for each row, and one for each column of each group."""

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_fp8 and b.is_fp8

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        value, (a, b) = super().emit(node, builder, read, product), map(traced_shape, operands(node))
        scales = [named_arguments(node)[f"scale_{side}"] for side in "ab"]
        if (len(a), len(b)) != (2, 3):
            raise UnsupportedError("a grouped GEMM in FP8 must have ragged rows")
        found = [(traced_shape(scale), value_of(scale).dtype) for scale in scales]
        if found != [(a[:1], torch.float32), (b[::2], torch.float32)]:
            raise UnsupportedError("block scaling is not supported")
        for scale in scales:
            value = builder.apply("mul", value, read(scale))
        return value

    def adds_product(self, node: Node) -> bool:
        return False

    def placed_inputs(self, node: Node) -> dict[Node, tuple[Levels, ...]]:
        given = named_arguments(node)
        return {given["scale_a"]: ROWS, given["scale_b"]: (((0,),), (), ((1,),))}


GEMM_OPS: dict[object, GemmOp] = {
    aten.mm.default: Matmul(),
    aten.bmm.default: Matmul(),
    aten.addmm.default: Matmul(operands=(1, 2)),
    aten.baddbmm.default: Matmul(operands=(1, 2)),
    aten._int_mm.default: quantised.IntMatmul(),
    aten._scaled_mm.default: quantised.ScaledMatmul(),
    aten._scaled_mm_v2.default: quantised.ScaledMatmul(),
    aten._grouped_mm.default: GroupedMatmul(),
    aten._scaled_grouped_mm.default: ScaledGroupedMatmul(),
    aten._weight_int8pack_mm.default: quantised.Int8Weights(),
    aten._weight_int4pack_mm.default: quantised.Int4Weights(),
}
# These exist only once another library, or inductor/ops, has registered them.
_BY_NAME: dict[str, GemmOp] = {
    "cutlass_backend::wide_mm": HalfMatmul(takes_any_strides=True),
    "ao::blockwise_fp8_gemm": quantised.TorchaoBlockMatmul(),
    "torchao::emulated_blockwise_scaled_grouped_mm": quantised.TorchaoGroupedBlockMatmul(),
    "transformers::grouped_mm_fallback": GroupedMatmul(),  # for fp16
}

# Other ops that multiply matrices are listed in the report. Many come from other libraries, so we go by their names.
_GEMM_LIKE = re.compile(r"(^|_)((add|b|addb|baddb)?mm|(add)?mv|matmul|gemm|gemv|(tri)?linear)(_|$)", re.IGNORECASE)
_NOT_A_GEMM = re.compile("upsample|interp")
_REASONS = {
    "int4|4bit": "of the ops for int4 weights, only torch's tile-packed one is supported",
    "sparse": "sparse GEMMs are not supported",
}


def is_gemm_like(node: Node) -> bool:
    name = schema.name.partition("::")[2] if (schema := schema_of(node)) else ""
    return bool(_GEMM_LIKE.search(name)) and not _NOT_A_GEMM.search(name)


def op_of(node: Node) -> GemmOp | None:
    """If the node is a GEMM that we know."""
    schema = schema_of(node)
    return GEMM_OPS.get(node.target) or _BY_NAME.get(schema.name) if schema else None


def describe_op(gemm: Node) -> GemmOp:
    """Raises UnsupportedError for a GEMM-like op that we do not take."""
    if op := op_of(gemm):
        return op
    reasons = (reason for words, reason in _REASONS.items() if re.search(words, str(gemm.target)))
    raise UnsupportedError(next(reasons, f"{gemm.target} is not supported"))


def operands(gemm: Node) -> tuple[Node, Node]:
    """As the op takes them."""
    a, b = (gemm.args[position] for position in describe_op(gemm).operands)
    assert isinstance(a, Node)
    assert isinstance(b, Node)
    return a, b


def unscaled_part_of(gemm: Node) -> Part[Argument]:
    """Enough to tell its sizes."""
    op, (a, b) = describe_op(gemm), operands(gemm)
    return Part(Operand(a, offsets=op.offsets(gemm)), Operand(transposed(b) if op.takes_b_transposed else b))


def part_of(gemm: Node) -> Part[Argument]:
    """Raises UnsupportedError if we do not take its scales."""
    part, (a, b) = unscaled_part_of(gemm), describe_op(gemm).block_scales(gemm)
    return Part(replace(part.a, scales=a.tensor if a else None), replace(part.b, scales=b.tensor if b else None))


def side_inputs(gemm: Node) -> list[Node]:
    """What it broadcasts against its result, such as a bias and scales for its rows."""
    op, found = describe_op(gemm), list[Node]()
    torch.fx.map_arg(([x for i, x in enumerate(gemm.args) if i not in op.operands], gemm.kwargs), found.append)
    if any(blocks := op.block_scales(gemm)):
        scales = {base_of(each.tensor) for each in blocks if each}
        found = [node for node in found if base_of(node) not in scales]
    return [node for node in found if node is not op.offsets(gemm) and node not in op.placed_inputs(gemm)]


def _groups(gemm: Node) -> Groups | None:
    part = unscaled_part_of(gemm).map(value_of)
    if part.a.offsets is None:
        return None
    if part.a.data.dim() != 2:
        raise UnsupportedError("its groups are of columns, and only ragged rows and ragged K are supported")
    if part.a.offsets.dtype is not torch.int32:
        raise UnsupportedError(f"its offsets are {part.a.offsets.dtype}, and not torch.int32")
    (count,) = shape_of(part.a.offsets)
    if not isinstance(count, int):
        raise UnsupportedError("the number of its groups is dynamic")
    return Groups(Ragged.ROWS if part.b.data.dim() == 3 else Ragged.K, count)


def product_of(gemm: Node) -> Product:
    """Raises UnsupportedError if we do not multiply such operands."""
    values = [value_of(node) for node in operands(gemm)]
    if any(value.layout is not torch.strided or value.is_conj() or value.is_neg() for value in values):
        raise UnsupportedError("an operand is not a plain tensor")
    a, b = (DType.of(value.dtype, any_library=True) for value in values)
    op = describe_op(gemm)
    if not op.multiplies(a, b := op.type_of_b(b)):
        raise UnsupportedError(f"{gemm.target} is not supported for {a.native} and {b.native}")
    # This getter also reflects torch's older TF32 switches, and Inductor's cache key covers it.
    if a is DType.F32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise UnsupportedError("its operands are torch.float32, and torch's precision setting does not allow TF32")
    a_scales, b_scales = (each.blocks if each else None for each in op.block_scales(gemm))
    is_fast = bool(named_arguments(gemm).get("use_fast_accum")) and not a_scales
    return Product(a, b, fast_accumulation=is_fast, a_scales=a_scales, b_scales=b_scales, groups=_groups(gemm))
