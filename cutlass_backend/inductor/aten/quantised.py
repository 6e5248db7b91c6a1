"""The GEMM ops whose operands have fewer than 16 bits, and their scales."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.gemm_op import BlockScales, GemmOp, Read, traced_shape, transposed
from cutlass_backend.inductor.aten.pending_view import Argument, then
from cutlass_backend.inductor.aten.symbolic import is_static, layout_at, named_arguments, value_of
from cutlass_backend.ir import int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.product import Scales

aten = torch.ops.aten

_BLOCK = 128

# As torch.nn.functional.ScalingType numbers them. A block's recipe gives its rows.
_PLAIN_RECIPES, _BLOCK_RECIPES = (0, 1), {4: 1, 5: _BLOCK}


def _in_blocks(scales: Argument, rows: int, k: int, is_b: bool, groups: tuple[int, ...] = ()) -> BlockScales:
    """For an operand with these sizes, whose scales lie as it does."""
    for block_rows in (1, _BLOCK):
        shape = (math.ceil(rows / block_rows), math.ceil(k / _BLOCK))
        if (
            traced_shape(scales) == (*groups, *(shape[::-1] if is_b else shape))
            and value_of(scales).dtype is torch.float32
        ):
            return BlockScales(scales, Scales(DType.F32, block_rows, _BLOCK))
    raise UnsupportedError("its scales are not fp32, for a tensor, for rows, or for blocks of 1x128 or 128x128")


def _as_its_operand_lies(scales: Node, block_rows: int, k: int, is_b: bool) -> Argument:
    """The op's second version takes scales as cuBLAS reads them, but versions of torch differ in the shape that they
    give that memory. Those of 1x128 blocks are contiguous along the rows, and the others along K, padded to four.
    """
    layout, steps = layout_at(value_of(scales)), math.ceil(k / _BLOCK)
    for k_dim in (1, 0) if len(layout.shape) == 2 else ():
        inner = 1 - k_dim if block_rows == 1 else k_dim
        lengths = (steps,) if block_rows == 1 else (steps, 4 * math.ceil(steps / 4))
        if layout.shape[k_dim] in lengths and 1 in (layout.strides[inner], layout.shape[inner]):
            lying: Argument = scales if (k_dim == 0) == is_b else transposed(scales)
            if block_rows == 1:
                return lying
            if is_static(value_of(scales)):
                return then(lying, (aten.slice.Tensor, (0 if is_b else 1, 0, steps)))
    raise UnsupportedError("its block scales are not static, or do not lie as cuBLAS reads them")


class IntMatmul(GemmOp):
    def multiplies(self, a: DType, b: DType) -> bool:
        return a is b is DType.I8


class ScaledMatmul(GemmOp):
    """`a @ b * scale_a * scale_b + bias` in FP8. A scale is for a whole operand, for each row, or for each block."""

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_fp8 and b.is_fp8

    def block_scales(self, node: Node) -> tuple[BlockScales | None, BlockScales | None]:
        (m, n), k, given = traced_shape(node), traced_shape(node.all_input_nodes[0])[1], named_arguments(node)
        a, b = (self._scale(node, side) for side in "ab")
        recipes = [given.get(f"recipe_{side}", [0])[0] for side in "ab"]
        is_plain = traced_shape(a) in ((), (1,), (1, 1), (m, 1)) and traced_shape(b) in ((), (1,), (1, 1), (1, n))
        if is_plain and set(recipes) <= set(_PLAIN_RECIPES) and {value_of(x).dtype for x in (a, b)} == {torch.float32}:
            return None, None
        if "recipe_a" not in given:
            return _in_blocks(a, m, k, is_b=False), _in_blocks(b, n, k, is_b=True)
        if not _BLOCK_RECIPES.keys() >= set(recipes) or not is_static(value_of(node.args[1])):
            raise UnsupportedError("its recipes are not for a tensor, rows, or blocks of a static B")
        first, second = (
            _in_blocks(_as_its_operand_lies(scales, _BLOCK_RECIPES[recipe], k, is_b), rows, k, is_b)
            for scales, recipe, rows, is_b in ((a, recipes[0], m, False), (b, recipes[1], n, True))
        )
        return first, second

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        given, value = named_arguments(node), product
        if given.get("scale_result") is not None and value_of(node).element_size() == 1:
            raise UnsupportedError("scale_result is not supported: some versions of torch apply it, and others do not")
        for side in "" if any(self.block_scales(node)) else "ab":
            value = builder.apply("mul", value, read(self._scale(node, side)))
        if given["bias"] is None:
            return value
        n = traced_shape(node)[-1]
        if traced_shape(given["bias"]) not in ((n,), (1, n)):
            raise UnsupportedError("its bias is not a row")
        return builder.apply("add", value, read(given["bias"]))

    def _scale(self, node: Node, side: str) -> Node:
        given = named_arguments(node)
        scale: Node = given[f"scale_{side}"]
        if isinstance(scale, list | tuple):  # the op's second version
            if len(scale) > 1 or any(given[f"swizzle_{side}"]) or given["contraction_dim"]:
                raise UnsupportedError("swizzled scales, two levels of scales and contraction_dim are not supported")
            (scale,) = scale
        return scale


@dataclass(frozen=True)
class TorchaoBlockMatmul(GemmOp):
    """`(a, a_scales, b, b_scales, block_size)` in FP8, with B and its scales transposed."""

    operands: tuple[int, int] = (0, 2)
    takes_b_transposed: bool = True

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_fp8 and b.is_fp8

    def block_scales(self, node: Node) -> tuple[BlockScales | None, BlockScales | None]:
        given = named_arguments(node)
        if given["block_size"] != _BLOCK or any(value_of(x).dim() != 2 for x in node.all_input_nodes):
            raise UnsupportedError(f"it takes only matrices, in blocks of {_BLOCK}")
        (m, k), n = traced_shape(given["a"]), traced_shape(node)[1]
        a, b = _in_blocks(given["a_s"], m, k, is_b=False), _in_blocks(transposed(given["b_s"]), n, k, is_b=True)
        if (a.blocks.block_rows, b.blocks.block_rows if n > 1 else _BLOCK) != (1, _BLOCK):
            raise UnsupportedError("its scales are not those of 1x128 and 128x128 blocks")
        return a, b


class TorchaoGroupedBlockMatmul(GemmOp):
    """`(a, b, a_scales, a_recipe, b_scales, b_recipe, offsets, out_dtype, block_size)`, with ragged rows or K."""

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_fp8 and b.is_fp8

    def offsets(self, node: Node) -> Node | None:
        offsets: Node = named_arguments(node)["offs"]
        return offsets

    def block_scales(self, node: Node) -> tuple[BlockScales | None, BlockScales | None]:
        given = named_arguments(node)
        (*_, m, k), (*groups, _, n) = traced_shape(given["a"]), traced_shape(given["b"])
        a, b = _in_blocks(given["a_s"], m, k, False), _in_blocks(given["b_s"], n, k, True, tuple(groups))
        named = [_BLOCK_RECIPES.get(given[f"scale_recipe_{side}"]) for side in "ab"]
        if given["block_size"] != _BLOCK or k % _BLOCK or named != [a.blocks.block_rows, b.blocks.block_rows]:
            raise UnsupportedError(f"its scales are not those of its recipes, for whole blocks of {_BLOCK} terms")
        return a, b


@dataclass(frozen=True)
class Int8Weights(GemmOp):
    """`linear(x, weight.to(x.dtype)) * scales`"""

    takes_b_transposed: bool = True

    def multiplies(self, a: DType, b: DType) -> bool:
        return a.is_half and b is DType.I8

    def emit(self, node: Node, builder: Builder, read: Read, product: int) -> int:
        scales = named_arguments(node)["scales"]
        if traced_shape(scales) != traced_shape(node)[-1:]:
            raise UnsupportedError("its scales are not one for each column")
        return builder.apply("mul", product, read(scales))


class Int4Weights(GemmOp):
    """`(x, weights, group_size, scales_and_zeros)`, in the format of ir/int4.py."""

    def multiplies(self, a: DType, b: DType) -> bool:
        return a is DType.BF16 and b is DType.I4

    def type_of_b(self, stored: DType) -> DType:
        return DType.I4 if stored is DType.I32 else stored

    def block_scales(self, node: Node) -> tuple[BlockScales | None, BlockScales | None]:
        x, weights, group, scales = named_arguments(node).values()
        if traced_shape(weights)[2:] != int4.TILE_SHAPE or group not in int4.GROUPS:
            raise UnsupportedError(f"int4 weights must have 8 inner tiles, and groups of a size in {int4.GROUPS}")
        k, n = int4.matrix_shape(traced_shape(weights))
        fits = (traced_shape(x)[1], traced_shape(scales), value_of(scales).dtype) == (
            k,
            (k / group, n, 2),
            torch.bfloat16,
        )
        if not fits:
            raise UnsupportedError("its input or its scales do not fit its int4 weights")
        return None, BlockScales(scales, Scales(DType.BF16, 1, group, int4.Nibbles()))
