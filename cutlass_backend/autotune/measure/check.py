"""Compares a kernel's outputs with the interpreter's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir import interpreter
from cutlass_backend.ir.fusion import Fusion, product_shape
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.ops import OPS
from cutlass_backend.ir.reduction import GROUP_ROWS

_BLOCK_ELEMENTS = 2**24  # bounds the reference's memory
_TOLERANCE = 2**-6  # two roundings to bf16, relative to an element's magnitude plus the mean magnitude

# The share of elements that may miss the tolerance. A difference in the last bit of an intermediate value becomes
# large near a pole, such as that of a division, and far more often at a discontinuity, such as that of a comparison.
_SMOOTH_OUTLIERS, _JUMPING_OUTLIERS = 1e-5, 5e-3


def bits(tensor: Tensor) -> Tensor:
    """The tensor as integers, under which NaN equals itself."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def poison(outputs: Sequence[Tensor]) -> None:
    """Sets every bit, so that an unwritten element shows: that is NaN in every float type, and an invalid bool."""
    for output in outputs:
        bits(output).fill_(-1)


def _blocks(batch: int, m: int, n: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of the rows, each small enough to compute the reference for."""
    rows = max(_BLOCK_ELEMENTS // max(n, k) // GROUP_ROWS, 1) * GROUP_ROWS
    batches = max(min(rows // m, _BLOCK_ELEMENTS // (n * k)), 1)
    for first_batch, first_row in itertools.product(range(0, batch, batches), range(0, m, rows)):
        yield slice(first_batch, first_batch + batches), slice(first_row, first_row + rows)


def _count_wrong(got: Tensor, expected: Tensor) -> Tensor:
    if not got.is_floating_point():
        return (bits(got) != bits(expected.to(got.dtype))).sum()
    tolerance = max(_TOLERANCE, torch.finfo(got.dtype).eps)
    got, expected = got.float(), expected.to(got.dtype).float()
    size = expected.nan_to_num(0, 0, 0).abs_()
    close = (got - expected).abs_() <= (size + size.mean()).mul_(tolerance)
    return (~(close | (got == expected) | (got.isnan() & expected.isnan()))).sum()


def _jumps_after_error(fusion: Fusion) -> bool:
    """Whether a discontinuous op takes a value that the kernel and the reference may compute differently."""
    product, inexact = fusion.product, set[int]()
    for index, node in enumerate(fusion.epilogue.nodes):
        if node.op == "acc" and product.multiplied.is_fp8:
            inexact.add(index)  # FP8 tensor cores drop low bits as they add
        jumps = OPS[node.op].jumps if node.op in OPS else not node.dtype.is_float or node.dtype.is_fp8
        if jumps and inexact.intersection(node.args):
            return True
        if inexact.intersection(node.args) or (node.op in OPS and not jumps and node.op not in ("add", "sub", "relu")):
            inexact.add(index)
    return False


def _mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    def batched(tensor: Tensor) -> Tensor:
        return tensor if tensor.dim() == 3 else tensor[None]

    named = fusion.arguments(arguments)
    parts, outputs = [part.map(batched) for part in named.parts], [*map(batched, named.outputs)]
    shape, device = product_shape(parts[0].a.data.shape, parts[0].b.data.shape), outputs[0].device
    inputs = [
        interpreter.spread(read, value, shape, device).expand(shape)
        for read, value in zip(fusion.inputs, named.inputs, strict=True)
    ]
    wrong = torch.zeros(len(outputs), dtype=torch.int64, device=device)
    for batches, rows in _blocks(shape[0], shape[1], shape[2], max(part.a.data.shape[2] for part in parts)):
        pieces = [Part.of(part.a.data[batches, rows], part.b.data[batches]) for part in parts]
        accumulators = interpreter.accumulate(fusion.product, pieces, torch.float32)
        results = interpreter.evaluate(fusion, accumulators, [value[batches, rows] for value in inputs])
        for index, (output, result) in enumerate(zip(fusion.outputs, results, strict=True)):
            first = rows.start // GROUP_ROWS if output.reduction and output.reduction.over_rows else rows.start
            wrong[index] += _count_wrong(outputs[index][batches, first : first + result.shape[1]], result)

    share = _JUMPING_OUTLIERS if _jumps_after_error(fusion) else _SMOOTH_OUTLIERS
    for index, (errors, tensor) in enumerate(zip(wrong.tolist(), outputs, strict=True)):
        if errors > share * tensor.numel():
            return f"wrong result: {errors} of {tensor.numel()} elements of output {index} differ from the reference"
    return None


def mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    """What is wrong with the outputs among `arguments`, if anything."""
    return next(filter(None, itertools.starmap(_mismatch, fusion.apart(arguments))), None)
