"""What a fusion means, in eager PyTorch. It is the oracle for kernels and for the matcher."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import Fusion, Input
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.ops import OPS, Typing
from cutlass_backend.ir.problem import level_extents
from cutlass_backend.ir.product import Product, Scales


def spread(read: Input, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """An input as a 3-D tensor that broadcasts to `shape`, which is (batch, M, N)."""
    if read.by_value:
        number = value.item() if isinstance(value, Tensor) else value
        return torch.full((1, 1, 1), number, dtype=read.dtype.native, device=device)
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


def _saturated(values: Tensor, dtype: DType) -> Tensor:
    """Conversions to FP8 saturate, as Inductor's do."""
    if not dtype.is_fp8:
        return values
    limit = torch.finfo(dtype.native).max
    return (values if values.is_floating_point() else values.float()).clamp(-limit, limit)


def _matrix(operand: Operand[Tensor], scales: Scales | None, dtype: torch.dtype, rows: int, k: int) -> Tensor:
    """The values that an operand stands for. `rows` and `k` say which dimension is which."""
    values = operand.data.to(dtype)
    if scales:
        assert operand.scales is not None
        factors = operand.scales.to(dtype)
        for dim, block in ((rows, scales.block_rows), (k, scales.block_k)):
            factors = factors.index_select(dim, torch.arange(values.shape[dim], device=values.device) // block)
        values = values * factors
    return values if operand.row_index is None else values.index_select(rows, operand.row_index)


def accumulate(product: Product, parts: Sequence[Part[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """What the epilogue reads as its accumulators, computed in `dtype`."""
    products = []
    for part in parts:
        a = _matrix(part.a, product.a_scales, dtype, rows=-2, k=-1)
        b = _matrix(part.b, product.b_scales, dtype, rows=-1, k=-2)
        # A sum starts from +0, so it is never -0. For a single term, torch's CPU kernel skips that addition.
        products.append(a @ b + 0 if a.shape[-1] == 1 else a @ b)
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
        output.reduction.apply(result) if output.reduction else _saturated(result, output.dtype)
        for output, result in zip(fusion.outputs, results, strict=True)
    ]


def finish(fusion: Fusion, accumulators: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """As `evaluate`, but with the tensors as a call has them. Siblings must have been taken apart."""
    batched = accumulators[0].dim() == 3
    cubes = [acc if batched else acc[None] for acc in accumulators]
    shape, device = cubes[0].shape, cubes[0].device
    spread_out = [spread(read, value, shape, device) for read, value in zip(fusion.inputs, inputs, strict=True)]
    return [result if batched else result[0] for result in evaluate(fusion, cubes, spread_out)]


def run(fusion: Fusion, arguments: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """The fusion's unrounded results, computed in `dtype` from its operands and inputs."""
    results = []
    for each, flat in fusion.apart(arguments):
        named = each.arguments(flat)
        results += finish(each, accumulate(each.product, named.parts, dtype), named.inputs)
    return results
