"""Reads ATen's GEMM ops: their operands, their types, and the arithmetic that they do on the product."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import concrete, named_arguments, value_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.product import Product

aten = torch.ops.aten

_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
_SCALED = (aten._scaled_mm.default, aten._scaled_mm_v2.default)
MATMULS = (aten.mm.default, aten.bmm.default, *_WITH_ADDEND)  # these take any strides
GEMMS = (*MATMULS, aten._int_mm.default, *_SCALED)

_TENSOR_WISE, _ROW_WISE = 0, 1  # as torch.nn.functional.ScalingType numbers them


def operand_slots(gemm: Node) -> slice:
    return slice(1, 3) if gemm.target in _WITH_ADDEND else slice(0, 2)


def operands(gemm: Node) -> tuple[Node, Node]:
    a, b = gemm.args[operand_slots(gemm)]
    assert isinstance(a, Node)
    assert isinstance(b, Node)
    return a, b


def side_inputs(gemm: Node) -> list[Node]:
    """Its bias and its scales."""
    slots, found = operand_slots(gemm), list[Node]()
    torch.fx.map_arg((gemm.args[: slots.start], gemm.args[slots.stop :], gemm.kwargs), found.append)
    return found


def product_of(gemm: Node) -> Product:
    """Raises UnsupportedError if we do not multiply such operands."""
    values = [value_of(node) for node in operands(gemm)]
    if any(value.layout is not torch.strided or value.is_conj() or value.is_neg() for value in values):
        raise UnsupportedError("an operand is not a plain tensor")
    a, b = (DType.of(value.dtype, any_library=True) for value in values)
    if gemm.target in _SCALED:
        fits = a.is_fp8 and b.is_fp8
    elif gemm.target in MATMULS:
        fits = a is b and (a.is_half or a is DType.F32 or not a.in_kernels)
    else:
        fits = a is b is DType.I8
    if not fits:
        raise UnsupportedError(f"{gemm.target} is not supported for {a.native} and {b.native}")
    # This getter reflects the older switches too, and never objects to a mix. Inductor's cache key covers it.
    if a is DType.F32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise UnsupportedError("its operands are torch.float32, and torch's precision setting does not allow TF32")
    return Product(a, b, fast_accumulation=bool(named_arguments(gemm).get("use_fast_accum")))


def _traced_shape(node: Node) -> tuple[int, ...]:
    """A scale's length may have a symbol of its own, but the op accepts no other value for it than the product's."""
    return tuple(concrete(size) for size in value_of(node).shape)


def _scale(gemm: Node, side: str) -> Node:
    given = named_arguments(gemm)
    scale: Node = given[f"scale_{side}"]
    if isinstance(scale, list | tuple):
        plain = list(given[f"recipe_{side}"]) in ([_TENSOR_WISE], [_ROW_WISE]) and not any(given[f"swizzle_{side}"])
        if not plain or given["contraction_dim"]:
            raise UnsupportedError("block scaling and contraction_dim are not supported")
        (scale,) = scale
    m, n = _traced_shape(gemm)
    fits = _traced_shape(scale) in ((), (1,), (1, 1), (m, 1) if side == "a" else (1, n))
    if not fits or value_of(scale).dtype is not torch.float32:
        raise UnsupportedError("block scaling is not supported")
    return scale


def _emit_scaled(gemm: Node, builder: Builder, read: Callable[[Node], int], value: int) -> int:
    given = named_arguments(gemm)
    if given.get("scale_result") is not None and value_of(gemm).element_size() == 1:
        raise UnsupportedError("scale_result is not supported: some versions of torch apply it, and others do not")
    for side in "ab":
        value = builder.apply("mul", value, read(_scale(gemm, side)))
    if given["bias"] is None:
        return value
    n = _traced_shape(gemm)[-1]
    if _traced_shape(given["bias"]) not in ((n,), (1, n)):
        raise UnsupportedError("its bias is not a row")
    return builder.apply("add", value, read(given["bias"]))


def emit(gemm: Node, builder: Builder, read: Callable[[Node], int], product: int) -> int:
    """The node's value, given its product's. If beta is 0 the addend is not read, so that NaN in it is ignored."""
    if gemm.target in _SCALED:
        return _emit_scaled(gemm, builder, read, product)
    dtype = builder.nodes[product].dtype
    alpha, beta = gemm.kwargs.get("alpha", 1), gemm.kwargs.get("beta", 1)
    if alpha == 0:
        raise UnsupportedError("alpha is 0")

    def scaled(value: int, factor: Any) -> int:
        if factor == 1:
            return value
        if isinstance(factor, complex) or not dtype.is_float:
            raise UnsupportedError("alpha and beta must be 1 for complex operands")
        number = read(factor) if isinstance(factor, Node) else builder.constant(factor, dtype)
        return builder.apply("mul", value, number, dtype=dtype)

    if gemm.target not in _WITH_ADDEND or beta == 0:
        return scaled(product, alpha)
    return builder.apply("add", scaled(product, alpha), scaled(read(side_inputs(gemm)[0]), beta), dtype=dtype)
