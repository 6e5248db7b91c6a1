"""What a fusion means, in eager PyTorch. It is the oracle for kernels and for the matcher."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir import heads, indexing, int4, philox
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ByHead, Fusion, Input, Output
from cutlass_backend.ir.operands import Arguments, Operand, Part
from cutlass_backend.ir.ops import OPS, Typing
from cutlass_backend.ir.problem import level_extents
from cutlass_backend.ir.product import Norm, Product, Ragged, Scales


def spread(read: Input, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """An input as a 3-D tensor that broadcasts to `shape`, which is (batch, M, N)."""
    if read.by_value:
        number = value.item() if isinstance(value, Tensor) else value
        return torch.full((1, 1, 1), number, dtype=read.dtype.native, device=device)
    if read.draws:
        return philox.uniform(value, math.prod(shape)).view(*shape) > read.threshold
    if read.period:
        *rows, n = shape
        return spread(replace(read, period=None), value, (*rows, read.period), device).repeat(1, 1, n // read.period)
    used = [dim for levels in read.axes for level in levels for dim in level]
    unused = [dim for dim in range(value.dim()) if dim not in used]
    own, full = [], []
    for levels, extent in zip(read.axes, shape, strict=True):
        extents = level_extents(levels, value.shape, extent)
        own += [size if level else 1 for level, size in zip(levels, extents, strict=True)]
        full += extents
    ordered: Tensor = value.permute(unused + used)[(0,) * len(unused)]
    axes = [extent if levels else 1 for levels, extent in zip(read.axes, shape, strict=True)]
    return ordered.reshape(own).expand(full).reshape(axes)


def spread_inputs(fusion: Fusion, named: Arguments[Any], shape: Sequence[int], device: torch.device) -> list[Tensor]:
    """As `spread`, for all inputs. Those that depend on an index or on a row's group get their own rows."""
    spread_out = []
    for read, value in zip(fusion.inputs, named.inputs, strict=True):
        if read.row_index is not None:
            value = indexing.gather(value, 0, named.inputs[read.row_index])
        if fusion.product.ragged is Ragged.ROWS and read.axes[0]:
            offsets, (_, m, n) = named.parts[0].a.offsets, shape
            assert offsets is not None
            by_group = spread(read, value, (len(offsets), m, n), device).expand(-1, m, -1)
            spread_out.append(by_group[None, indexing.group_of_each(offsets, m), torch.arange(m, device=device)])
        else:
            spread_out.append(spread(read, value, shape, device))
    return spread_out


def _saturated(values: Tensor, dtype: DType) -> Tensor:
    """Conversions to FP8 saturate, as Inductor's do."""
    if not dtype.is_fp8:
        return values
    limit = torch.finfo(dtype.native).max
    return (values if values.is_floating_point() else values.float()).clamp(-limit, limit)


def _matrix(operand: Operand[Tensor], scales: Scales | None, dtype: torch.dtype, rows: int, k: int) -> Tensor:
    """The values that an operand stands for. `rows` and `k` say which dimension is which."""
    values = operand.data
    if scales and scales.nibbles and operand.scales is not None:
        values = int4.weights(values, operand.scales, scales.nibbles).to(dtype)
    elif scales and operand.scales is not None:
        factors = operand.scales.to(dtype)
        for dim, block in ((rows, scales.block_rows), (k, scales.block_k)):
            factors = factors.index_select(dim, torch.arange(values.shape[dim], device=values.device) // block)
        values = values.to(dtype) * factors
    if operand.adapter is not None:
        values = torch.cat([values, operand.adapter], k)
    for dim, index in ((rows, operand.row_index), (k, operand.k_index)):
        values = values if index is None else indexing.gather(values, dim, index)
    return values


def _normalised(x: Tensor, weights: Tensor | None, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    if not norm or weights is None:
        return x
    if norm.is_deferred:
        return x.to(dtype) * (weights.to(dtype).sum(-1, keepdim=True) / x.shape[-1] + norm.epsilon).rsqrt()
    factors = x.float().square().mean(-1, keepdim=True).add(norm.epsilon).rsqrt()
    return (x * factors * (weights.float() + 1 if norm.adds_one else weights)).to(x.dtype)


def matrices(product: Product, part: Part[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A part's `a` and `b`, scaled, gathered, normalised and adapted. Only one with factors is converted to `dtype`."""
    a = _matrix(part.a, product.a_scales, dtype, rows=-2, k=-1)
    b = _matrix(part.b, product.b_scales, dtype, rows=-1, k=-2)
    return _normalised(a, part.a.norm, product.a_norm, dtype), b


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """A sum starts from +0, so it is never -0. For a single term, torch's CPU kernel skips that addition."""
    return a @ b + 0 if a.shape[-1] == 1 else a @ b


def multiply_groups(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """It waits for the device, to read the offsets."""
    if b.dim() == 2:
        return torch.stack([_multiply(a[:, span], b[span]) for span in indexing.spans(offsets, len(b))])
    result = a.new_zeros(len(a), b.shape[-1])
    for span, matrix in zip(indexing.spans(offsets, len(a)), b, strict=True):
        result[span] = _multiply(a[span], matrix)
    return result


def accumulate(
    product: Product,
    parts: Sequence[Part[Tensor]],
    dtype: torch.dtype,
    grouped: Callable[[Tensor, Tensor, Tensor], Tensor] = multiply_groups,
) -> list[Tensor]:
    """What the epilogue reads as its accumulators, computed in `dtype`."""
    products = []
    for part in parts:
        a, b = (matrix.to(dtype) for matrix in matrices(product, part, dtype))
        products.append(_multiply(a, b) if part.a.offsets is None else grouped(a, b, part.a.offsets))
    return [functools.reduce(torch.add, products)] if product.form.sums_products else products


def evaluate(fusion: Fusion, accumulators: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results before they are stored. Floats are computed in the accumulators' type, or fp32 if that is none."""
    epilogue, acc = fusion.epilogue, accumulators[0]
    real = acc.dtype if acc.is_floating_point() or acc.is_complex() else torch.float32

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(real) if tensor.is_floating_point() else tensor

    last_use = {arg: index for index, node in enumerate(epilogue.nodes) for arg in node.args}
    values: dict[int, Tensor] = {}
    for index, node in enumerate(epilogue.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "acc":
            value = accumulators[int(node.number)]
            value = value.to(torch.int32) if node.dtype is DType.I32 else value
        elif node.op == "input":
            value = inputs[int(node.number)]
        elif node.op == "constant":
            value = torch.full((), node.number, dtype=node.dtype.native, device=acc.device)
        elif node.op == "cast":
            value = _saturated(args[0], node.dtype).to(real if node.dtype is DType.F32 else node.dtype.native)
        elif node.op in heads.OPS:
            value = heads.evaluate(node, acc, *args)
        elif OPS[node.op].typing is Typing.STORED:
            value = OPS[node.op].reference(*(arg.to(node.dtype.native) for arg in args))
        else:
            value = OPS[node.op].reference(*args)
        values[index] = widen(value)
        for arg in set(node.args).difference(epilogue.results):
            if last_use[arg] == index:
                del values[arg]
    results = [values[result].expand(acc.shape) for result in epilogue.results]
    return [
        output.reduction.apply(result) if output.reduction else _saturated(result[..., :: output.every], output.dtype)
        for output, result in zip(fusion.outputs, results, strict=True)
    ]


def _placed(output: Output, result: Tensor, inputs: Sequence[Any]) -> Tensor:
    """The result with its elements where the output has them. For a cache, it is only the new positions."""
    if output.cached:
        return result.reshape(output.shape(result.shape))
    if by_head := output.by_head:
        *_, m, n = result.shape
        placed = result.new_empty(output.shape((m, n * output.every)))
        view = _by_token(by_head, placed, m)
        view.copy_(result.reshape(view.shape))
        return placed
    return result if output.row_index is None else indexing.scatter(result, inputs[output.row_index])


def _by_token(by_head: ByHead, tensor: Tensor, m: int) -> Tensor:
    """A view of such an output as (batch, token, head, feature), which is the order of the product's elements."""
    if by_head.tokens_first:
        return tensor.view(by_head.tokens, -1, 1, by_head.width).transpose(0, 1)
    return tensor.view(m // by_head.tokens, -1, by_head.tokens, by_head.width).transpose(1, 2)


def positions(output: Output, inputs: Sequence[Any]) -> Tensor:
    """Those that a call writes in a cache."""
    assert output.cached
    assert output.row_index is not None
    index: Tensor = inputs[output.row_index]
    return index if index.dim() else index + torch.arange(output.cached.tokens, device=index.device)


def store(output: Output, tensor: Tensor, result: Tensor, inputs: Sequence[Any]) -> None:
    """Writes one of the results of `finish`."""
    if output.cached:
        tensor[:, positions(output, inputs)] = result.to(tensor.dtype)
    else:
        tensor.copy_(result)


def read_back(output: Output, tensor: Tensor, inputs: Sequence[Any], m: int) -> Tensor:
    """What a call has stored, in the order of the product's elements. The product has `m` rows."""
    if output.cached:
        return tensor[:, positions(output, inputs)].reshape(m, -1)
    if output.by_head:
        return _by_token(output.by_head, tensor, m).reshape(m, -1)
    return tensor if output.row_index is None else tensor[inputs[output.row_index]]


def finish(fusion: Fusion, accumulators: Sequence[Tensor], named: Arguments[Any]) -> list[Tensor]:
    """As `evaluate`, but with the tensors as a call has them. Siblings must have been taken apart."""
    batched = accumulators[0].dim() == 3
    cubes = [acc if batched else acc[None] for acc in accumulators]
    results = evaluate(fusion, cubes, spread_inputs(fusion, named, cubes[0].shape, cubes[0].device))
    pairs = zip(fusion.outputs, results, strict=True)
    return [_placed(output, result if batched else result[0], named.inputs) for output, result in pairs]


def run(fusion: Fusion, arguments: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """The fusion's unrounded results, computed in `dtype` from its operands and inputs."""
    results = []
    for each, flat in fusion.apart(arguments):
        named = each.arguments(flat)
        results += finish(each, accumulate(each.product, named.parts, dtype), named)
    return results
