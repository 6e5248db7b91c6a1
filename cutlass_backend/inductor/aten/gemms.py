"""One description for each of ATen's GEMM ops: its operands, their types, and its arithmetic on the product."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import concrete, named_arguments, shape_of, value_of
from cutlass_backend.inductor.compat import schema_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import ROWS, Levels
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.product import Groups, Product, Ragged

aten = torch.ops.aten

# Gives the epilogue's value for a tensor or a symbolic number that the op reads.
Read = Callable[[Node], int]


@dataclass(frozen=True)
class GemmOp:
    """What the pass needs to know about an op. A new op gets a subclass, and a line in GEMM_OPS."""

    first_operand: int = 0  # the position of A among the op's arguments; B follows it, with the shape (K, N)
    takes_any_strides: bool = False  # and so Inductor copies no operand for it

    def multiplies(self, a: DType, b: DType) -> bool:
        """Whether we take the op with operands of these types."""
        raise NotImplementedError

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        """Adds what the op does with its product to an epilogue, and returns the op's result."""
        return product

    def adds_product(self, node: Node) -> bool:
        """Whether the product reaches the result by addition alone, so that it can be one term of a longer sum."""
        return False

    def addends(self, node: Node) -> list[Node]:
        """The other tensors that reach the result by addition alone."""
        return []

    def offsets(self, node: Node) -> Node | None:
        """Where its groups end, if it has any."""
        return None

    def placed_inputs(self, node: Node) -> dict[Node, tuple[Levels, ...]]:
        """The tensors that it reads without broadcasting them against its result, with their axes."""
        return {}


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

        if not self.first_operand or beta == 0:  # as in eager, NaN in the addend is then ignored
            return scaled(product, alpha)
        return builder.apply("add", scaled(product, alpha), scaled(read(side_inputs(node)[0]), beta), dtype=dtype)

    def adds_product(self, node: Node) -> bool:
        return bool(node.kwargs.get("alpha", 1) == 1)

    def addends(self, node: Node) -> list[Node]:
        return side_inputs(node) if node.kwargs.get("beta", 1) == 1 else []


class IntMatmul(GemmOp):
    def multiplies(self, a: DType, b: DType) -> bool:
        return a is b is DType.I8


class ScaledMatmul(GemmOp):
    """`a @ b * scale_a * scale_b + bias` in FP8, with one scale for a whole operand or for each of its rows."""

    _TENSOR_WISE, _ROW_WISE = 0, 1  # as torch.nn.functional.ScalingType numbers them

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_fp8 and b.is_fp8

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        given, value = named_arguments(node), product
        if given.get("scale_result") is not None and value_of(node).element_size() == 1:
            raise UnsupportedError("scale_result is not supported: some versions of torch apply it, and others do not")
        for side in "ab":
            value = builder.apply("mul", value, read(self._scale(node, side)))
        if given["bias"] is None:
            return value
        n = _traced_shape(node)[-1]
        if _traced_shape(given["bias"]) not in ((n,), (1, n)):
            raise UnsupportedError("its bias is not a row")
        return builder.apply("add", value, read(given["bias"]))

    def _scale(self, node: Node, side: str) -> Node:
        given = named_arguments(node)
        scale: Node = given[f"scale_{side}"]
        if isinstance(scale, list | tuple):  # the op's second version
            is_plain = list(given[f"recipe_{side}"]) in ([self._TENSOR_WISE], [self._ROW_WISE])
            if not is_plain or any(given[f"swizzle_{side}"]) or given["contraction_dim"]:
                raise UnsupportedError("block scaling and contraction_dim are not supported")
            (scale,) = scale
        m, n = _traced_shape(node)
        fits = _traced_shape(scale) in ((), (1,), (1, 1), (m, 1) if side == "a" else (1, n))
        if not fits or value_of(scale).dtype is not torch.float32:
            raise UnsupportedError("block scaling is not supported")
        return scale


class GroupedMatmul(GemmOp):
    def multiplies(self, a: DType, b: DType) -> bool:
        return a is b and a.is_half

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
        value, (a, b) = super().emit(node, builder, read, product), map(_traced_shape, operands(node))
        scales = [named_arguments(node)[f"scale_{side}"] for side in "ab"]
        if (len(a), len(b)) != (2, 3):
            raise UnsupportedError("a grouped GEMM in FP8 must have ragged rows")
        found = [(_traced_shape(scale), value_of(scale).dtype) for scale in scales]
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
    aten.addmm.default: Matmul(first_operand=1),
    aten.baddbmm.default: Matmul(first_operand=1),
    aten._int_mm.default: IntMatmul(),
    aten._scaled_mm.default: ScaledMatmul(),
    aten._scaled_mm_v2.default: ScaledMatmul(),
    aten._grouped_mm.default: GroupedMatmul(),
    aten._scaled_grouped_mm.default: ScaledGroupedMatmul(),
}

# Other ops that multiply matrices are listed in the report. Many come from other libraries, so we go by their names.
_GEMM_LIKE = re.compile(r"(^|_)((add|b|addb|baddb)?mm|(add)?mv|matmul|gemm|gemv|(tri)?linear)(_|$)", re.IGNORECASE)
_NOT_A_GEMM = re.compile("upsample|interp")
_REASONS = {
    "int4|4bit": "int4 weights are not supported",
    "sparse": "sparse GEMMs are not supported",
}


def is_gemm_like(node: Node) -> bool:
    name = schema.name.partition("::")[2] if (schema := schema_of(node)) else ""
    return bool(_GEMM_LIKE.search(name)) and not _NOT_A_GEMM.search(name)


def describe_op(gemm: Node) -> GemmOp:
    """Raises UnsupportedError for a GEMM-like op that we do not take."""
    if gemm.target not in GEMM_OPS:
        reasons = (reason for words, reason in _REASONS.items() if re.search(words, str(gemm.target)))
        raise UnsupportedError(next(reasons, f"{gemm.target} is not supported"))
    return GEMM_OPS[gemm.target]


def operand_slots(gemm: Node) -> slice:
    first = describe_op(gemm).first_operand
    return slice(first, first + 2)


def operands(gemm: Node) -> tuple[Node, Node]:
    a, b = gemm.args[operand_slots(gemm)]
    assert isinstance(a, Node)
    assert isinstance(b, Node)
    return a, b


def part_of(gemm: Node) -> Part[Node]:
    a, b = operands(gemm)
    return Part(Operand(a, offsets=describe_op(gemm).offsets(gemm)), Operand(b))


def side_inputs(gemm: Node) -> list[Node]:
    """What it broadcasts against its result, such as a bias and scales."""
    op, slots, found = describe_op(gemm), operand_slots(gemm), list[Node]()
    torch.fx.map_arg((gemm.args[: slots.start], gemm.args[slots.stop :], gemm.kwargs), found.append)
    return [node for node in found if node is not op.offsets(gemm) and node not in op.placed_inputs(gemm)]


def _groups(gemm: Node) -> Groups | None:
    part = part_of(gemm).map(value_of)
    if part.a.offsets is None:
        return None
    if part.a.data.dim() != 2:
        raise UnsupportedError("its groups are of columns, and only ragged rows and ragged K are supported")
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
    if not describe_op(gemm).multiplies(a, b):
        raise UnsupportedError(f"{gemm.target} is not supported for {a.native} and {b.native}")
    # This getter also reflects torch's older TF32 switches, and Inductor's cache key covers it.
    if a is DType.F32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise UnsupportedError("its operands are torch.float32, and torch's precision setting does not allow TF32")
    return Product(a, b, fast_accumulation=bool(named_arguments(gemm).get("use_fast_accum")), groups=_groups(gemm))


def _traced_shape(node: Node) -> tuple[int, ...]:
    """The shape in the first call. A scale's length may have its own symbol, but the op requires it to fit anyway."""
    return tuple(concrete(size) for size in value_of(node).shape)
