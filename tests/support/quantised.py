"""int4 weights, scaled 8-bit weights and block-scaled FP8, as torch and torchao write them.

Most of these ops have no kernel on a CPU, so outside a graph the functions here dequantise and multiply.
"""

import functools
import importlib
from unittest import mock

import torch
import torch.nn.functional as F

from tests.support import cases
from tests.support.cases import r

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
ONE_ROW, SQUARE = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128


def _runs_the_op(x):
    is_traced = torch.compiler.is_compiling() or type(x) is not torch.Tensor or torch._is_functional_tensor(x)
    return is_traced or (x.is_cuda and x.dtype is not torch.float64)


def _places():
    """For each nibble of a tile, in the order of memory: its column, and its term."""
    for lane in range(32):
        for word in range(4):
            terms = [32 * word + 16 * tile + 2 * (lane % 4) + step for tile in (0, 1) for step in (0, 1, 8, 9)]
            yield from ((lane // 4, terms[i]) for i in (0, 2, 4, 6, 1, 3, 5, 7))


_COLUMNS, _TERMS = map(list, zip(*_places(), strict=True))


def packed(nibbles):
    """An (N, K) matrix of numbers from 0 to 15, in tiles."""
    if nibbles.is_cuda:
        return torch._convert_weight_to_int4pack((nibbles[:, ::2] << 4 | nibbles[:, 1::2]).byte(), 8)
    tiles = nibbles.unflatten(0, (-1, 8)).unflatten(2, (-1, 128)).transpose(1, 2)[..., _COLUMNS, _TERMS]
    return (tiles.unflatten(-1, (32, 4, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def _unpacked(words):
    tiles = words.new_empty(*words.shape[:2], 8, 128)
    tiles[..., _COLUMNS, _TERMS] = (words[..., None] >> torch.arange(0, 32, 4).to(words) & 15).flatten(2)
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)


def int4_in_eager_ops(x, words, group, scales):
    scale, zero = scales.double().repeat_interleave(group, 0).unbind(-1)
    return x @ ((_unpacked(words).T - 8) * scale + zero).to(x.dtype)


def int4_linear(x, words, scales):
    multiply = torch._weight_int4pack_mm if _runs_the_op(x) else int4_in_eager_ops
    return multiply(x.flatten(0, -2), words, x.shape[-1] // len(scales), scales).view(*x.shape[:-1], -1)


def int4_weights(n, k, group):
    return packed(torch.randint(16, (n, k), device=cases.DEVICE)), r(k // group, n, 2) / 16


def unpacked(data, group, high_first=False):
    pair = ((data >> 4) & 0xF, data & 0xF) if high_first else (data & 15, data >> 4)
    return torch.stack(pair, -1).view(len(data), -1, group)


def nibbles_linear(x, data, scales, formula=lambda q, scale, zero: (q - zero) * scale, high_first=False):
    """The graph unpacks the weights itself. `scales` has the zeros too."""
    q = unpacked(data, x.shape[-1] // scales.shape[2], high_first)
    return F.linear(x, formula(q, *scales[..., None]).flatten(1))


def nibbles_weights(n, k, group):
    data = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=cases.DEVICE)
    return data, torch.stack((r(n, k // group) / 16, r(n, k // group) + 8))


def _nibbles(group, formula, high_first=False):
    function = functools.partial(nibbles_linear, formula=formula, high_first=high_first)
    return lambda *xs: function(*xs).relu(), lambda m: (r(m, 512), *nibbles_weights(104, 512, group)), "u4xbf16"


def _scaled(x, scales):
    rows = 1 if len(scales) == len(x) else 128
    return x.double() * scales.double().repeat_interleave(rows, 0).repeat_interleave(128, 1)[: len(x), : x.shape[1]]


def block_linear(x, x_scales, w, w_scales, op="first"):
    """The weights are (N, K), and all scales lie as their operands do."""
    if not _runs_the_op(x):
        product = _scaled(x, x_scales) @ _scaled(w, w_scales).T
        return product if x.dtype is torch.float64 else product.to(BF16)
    if op == "torchao":
        return torch.ops.ao.blockwise_fp8_gemm(x, x_scales, w, w_scales, 128)
    if op == "first":
        return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=BF16)
    recipes = [ONE_ROW if len(scales) == len(data) else SQUARE for data, scales in ((x, x_scales), (w, w_scales))]
    a, b = (
        scales if recipe is ONE_ROW else scales.T for scales, recipe in zip((x_scales, w_scales), recipes, strict=True)
    )
    of_a, of_b = ([recipe.value] for recipe in recipes)
    # Dynamo 2.11 cannot trace F.scaled_mm, which calls this op.
    return torch.ops.aten._scaled_mm_v2(x, w.T, [a], of_a, [], [b], of_b, [], None, BF16)


def in_blocks(rows, k, block_rows, as_cublas=True):
    """An operand and its scales. cuBLAS wants those of single rows to be contiguous along the rows."""
    scales = 2 ** torch.randn(-(-rows // block_rows), -(-k // 128), device=cases.DEVICE) / 8
    return r(rows, k, dtype=E4M3), scales.T.contiguous().T if as_cublas and block_rows == 1 else scales


def dequantised_linear(x, w, scale):
    """torchao's weight-only FP8."""
    wide = x.dtype if x.dtype is torch.float64 else torch.float32
    return torch.matmul(x, (w.to(wide) * scale).to(x.dtype).T)


def int8_linear(x, w, scales):
    return torch._weight_int8pack_mm(x, w, scales) if _runs_the_op(x) else F.linear(x, w.to(x.dtype)) * scales


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8, device=cases.DEVICE)


def _torchao(*arguments):
    return block_linear(*arguments, op="torchao").tanh()


def _torchao_arguments(m):
    """torchao registers its op on first use, and only if it finds a GPU for Triton."""
    with mock.patch("torch.utils._triton.has_triton", return_value=True):
        assert importlib.import_module("torchao.kernel.blockwise_quantization")._get_triton_impls().available
    return *in_blocks(m, 384, 1, as_cublas=False), *in_blocks(272, 384, 128)


def _block_swiglu(x, x_scales, *weights):
    return F.silu(block_linear(x, x_scales, *weights[:2])) * block_linear(x, x_scales, *weights[2:])


def _block_projections(x, x_scales, *weights):
    return [block_linear(x, x_scales, *weights[i : i + 2]) for i in (0, 2, 4)]


def _each(linear, x, tensors):
    """`tensors` are weights and their scales, in turn."""
    return [linear(x, *tensors[i : i + 2]) for i in range(0, len(tensors), 2)]


def cast_linear(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


def _swiglu(products):
    gate, up = products if len(products) == 2 else products[0].chunk(2, -1)
    return F.silu(gate) * up


def _narrow_forms(name, linear, weights):
    """A gate of two weights and of one, and three projections."""

    def arguments(*widths):
        return lambda m: (r(m, 1024), *(tensor for n in widths for tensor in weights(n)))

    def gate(x, *tensors):
        return _swiglu(_each(linear, x, tensors))

    return {
        f"gated {name}": (gate, arguments(200, 200), "gated"),
        f"chunked {name}": (gate, arguments(272), "gated"),
        f"sibling {name}": (lambda x, *tensors: _each(linear, x, tensors), arguments(264, 72, 8), "siblings"),
    }


def _weights_in_blocks(*widths):
    return [tensor for n in widths for tensor in in_blocks(n, 512, 128)]


# name: the function, its arguments for some number of rows, and words from its kernel's name
CASES = {
    "int4": (int4_linear, lambda m: (r(m, 1024), *int4_weights(200, 1024, 128)), "i4xbf16"),
    "int4 in groups of 32": (
        lambda x, w, scales, aux: F.silu(aux) * int4_linear(x, w, scales),
        lambda m: (r(2, m // 2, 1024), *int4_weights(136, 1024, 32), r(2, m // 2, 136)),
        "i4xbf16",
    ),
    "int4 in groups of 256": (int4_linear, lambda m: (r(m, 1024), *int4_weights(72, 1024, 256)), "i4xbf16"),
    "nibbles less a zero": _nibbles(32, lambda q, scale, zero: (q.to(scale.dtype) - zero) * scale, high_first=True),
    "nibbles plus a zero": _nibbles(128, lambda q, scale, zero: zero + scale * (q.to(scale.dtype) - 8)),
    "nibbles by row": _nibbles(512, lambda q, scale, _: (q.to(torch.int8) - 7) * scale),
    "int8 op": (int8_linear, lambda m: (r(m, 320), int8(160, 320), r(160) / 64), "i8xbf16"),
    "fp8 weights by row": (
        dequantised_linear,
        lambda m: (r(m, 320), r(168, 320, dtype=E4M3), r(168, 1).float()),
        "e4m3x",
    ),
    "int8 weights by tensor": (dequantised_linear, lambda m: (r(m, 96), int8(168, 96), r(1, 1).float() / 64), "i8x"),
    "1x128 by 128x128": (block_linear, lambda m: (*in_blocks(m, 512, 1), *_weights_in_blocks(384)), "blockscaled"),
    "1x128 by 1x128": (block_linear, lambda m: (*in_blocks(m, 512, 1), *in_blocks(272, 512, 1)), "blockscaled"),
    "128x128 by 1x128": (block_linear, lambda m: (*in_blocks(256, 512, 128), *in_blocks(m, 512, 1)), "blockscaled"),
    "second op": (
        lambda *xs: block_linear(*xs, op="second"),
        lambda m: (*in_blocks(m, 512, 1), *_weights_in_blocks(384)),
        "blockscaled",
    ),
    "second op, by rows": (
        lambda *xs: block_linear(*xs, op="second"),
        lambda m: (*in_blocks(m, 512, 1), *in_blocks(272, 512, 1)),
        "blockscaled",
    ),
    "torchao's op": (_torchao, _torchao_arguments, "blockscaled"),
    "gated blocks": (_block_swiglu, lambda m: (*in_blocks(m, 512, 1), *_weights_in_blocks(256, 256)), "gated_block"),
    "sibling blocks": (
        _block_projections,
        lambda m: (*in_blocks(m, 512, 1), *_weights_in_blocks(256, 128, 128)),
        "siblings_block",
    ),
    **_narrow_forms("int4", int4_linear, lambda n: int4_weights(n, 1024, 64)),
    **_narrow_forms("nibbles", nibbles_linear, lambda n: nibbles_weights(n, 1024, 64)),
    **_narrow_forms("int8", cast_linear, lambda n: (int8(n, 1024), r(n) / 1024)),
    **_narrow_forms("int8 op", int8_linear, lambda n: (int8(n, 1024), r(n) / 1024)),
    **_narrow_forms("fp8", dequantised_linear, lambda n: (r(n, 1024, dtype=E4M3), r(n, 1).float() / 16)),
}


def by_amax(matrix, dim):
    """As torchao's row-wise training has it. Returns the FP8 values, and the scales that restore them."""
    scale = (448 / matrix.abs().amax(dim, keepdim=True).double().clamp(min=1e-12)).float().log2().floor().exp2()
    return (matrix.float() * scale).clamp(-448, 448).to(E4M3), scale.reciprocal()


def weights_gradient(dy, x):
    """Both operands are scaled by column, and the tensor cores need them transposed."""
    (a, a_scales), (b, b_scales) = by_amax(dy, 0), by_amax(x, 0)
    one = a_scales.new_ones(())
    product = torch._scaled_mm(a.T.contiguous(), b.T.contiguous().T, one, one, out_dtype=BF16)
    return (product * (a_scales.T * b_scales)).bfloat16()


def grouped_blocks(a, a_scales, b, b_scales, ends):
    """Both operands are K-major. With one `b` for all groups, the offsets cut K."""
    recipe = (SQUARE if b.dim() == 3 else ONE_ROW).value
    if a.dtype is not torch.float64:
        multiply = torch.ops.torchao.emulated_blockwise_scaled_grouped_mm
        return multiply(a, b.mT, a_scales, ONE_ROW.value, b_scales.mT, recipe, ends, BF16, 128)
    a, spans = _scaled(a, a_scales), [*map(slice, [0, *ends.tolist()], ends.tolist())]
    if b.dim() == 3:
        return torch.cat([a[span] @ _scaled(*each).T for span, *each in zip(spans, b, b_scales, strict=True)])
    return torch.stack([a[:, span] @ _scaled(b, b_scales)[:, span].T for span in spans])


def grouped_blocks_arguments(ragged):
    importlib.import_module("torchao.prototype.blockwise_fp8_training.grouped_kernels")
    ends = torch.tensor([48, 48, 400, 512], dtype=torch.int32, device=cases.DEVICE)
    if ragged == "terms":
        return *in_blocks(144, 512, 1), *in_blocks(272, 512, 1), ends
    return *in_blocks(512, 512, 1), *map(torch.stack, zip(*(in_blocks(256, 512, 128) for _ in ends), strict=True)), ends
