"""Compares a kernel's outputs with the interpreter's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_backend.ir import indexing, interpreter
from cutlass_backend.ir.fusion import Fusion, multiplied_shapes, product_shape
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.ops import OPS
from cutlass_backend.ir.product import Product, Ragged
from cutlass_backend.ir.reduction import GROUP_ROWS

_BLOCK_ELEMENTS = 2**24  # bounds the reference's memory
_TOLERANCE = 2**-6  # two roundings to bf16, relative to an element's magnitude plus the mean magnitude
_FAST_TERMS = 4096  # FP8's fast accumulation drops bits at every addition, and passes the tolerance beyond this K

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


class _Block(NamedTuple):
    """Some of the product's batches and rows, with the matrices whose ordinary product they are."""

    batches: slice
    rows: slice
    parts: list[Part[Tensor]]


def _cut(span: slice, length: int) -> list[slice]:
    return [slice(start, min(start + length, span.stop)) for start in range(span.start, span.stop, length)]


def _blocks(product: Product, parts: Sequence[Part[Tensor]], shape: Sequence[int]) -> Iterator[_Block]:
    """Each is small enough to compute the reference for."""
    pairs = [[*map(_batched, interpreter.matrices(product, part, torch.float32))] for part in parts]
    (batch, m, n), k, offsets = shape, max(a.shape[2] for a, _ in pairs), parts[0].a.offsets
    height = max(_BLOCK_ELEMENTS // max(n, k) // GROUP_ROWS, 1) * GROUP_ROWS
    if offsets is None:
        together = max(min(height // m, _BLOCK_ELEMENTS // (n * k)), 1)
        for batches, rows in itertools.product(_cut(slice(0, batch), together), _cut(slice(0, m), height)):
            yield _Block(batches, rows, [Part.of(a[batches, rows], b[batches]) for a, b in pairs])
    elif product.ragged is Ragged.K:
        for (group, terms), rows in itertools.product(enumerate(indexing.spans(offsets, k)), _cut(slice(0, m), height)):
            yield _Block(slice(group, group + 1), rows, [Part.of(a[:, rows, terms], b[:, terms]) for a, b in pairs])
    else:
        spans = indexing.spans(offsets, m)
        for group, span in enumerate(spans):
            for rows in _cut(span, height):
                yield _Block(slice(0, 1), rows, [Part.of(a[:, rows], b[group]) for a, b in pairs])
        for rows in _cut(slice(spans[-1].stop, m), height):  # a sum of no terms
            yield _Block(slice(0, 1), rows, [Part.of(a[:, rows, :0], b[0, :0]) for a, b in pairs])


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def _count_wrong(got: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    if not got.is_floating_point():
        return (bits(got) != bits(expected.to(got.dtype))).sum()
    tolerance = max(tolerance, torch.finfo(got.dtype).eps)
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
        if node.op in ("head_sum", "row_sum") or (node.op == "acc" and product.norm):
            inexact.add(index)  # it adds in another order
        jumps = OPS[node.op].jumps if node.op in OPS else not node.dtype.is_float or node.dtype.is_fp8
        if jumps and inexact.intersection(node.args):
            return True
        if inexact.intersection(node.args) or (node.op in OPS and not jumps and node.op not in ("add", "sub", "relu")):
            inexact.add(index)
    return False


def _mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    named, product = fusion.arguments(arguments), fusion.product
    shape = (1, *product_shape(*multiplied_shapes(named.parts[0].map(lambda tensor: tensor.shape))))[-3:]
    pairs = zip(fusion.outputs, named.outputs, strict=True)
    outputs = [_batched(interpreter.read_back(output, tensor, named.inputs, shape[1])) for output, tensor in pairs]
    inputs = [value.expand(shape) for value in interpreter.spread_inputs(fusion, named, shape, outputs[0].device)]
    wrong = torch.zeros(len(outputs), dtype=torch.int64, device=outputs[0].device)
    ordinary = Product(product.a, product.b, product.form, product.parts)
    terms = named.parts[0].a.data.shape[-1]
    tolerance = _TOLERANCE * (max(terms / _FAST_TERMS, 1) if product.fast_accumulation else 1)
    for batches, rows, parts in _blocks(product, named.parts, shape):
        accumulators = interpreter.accumulate(ordinary, parts, torch.float32)
        results = interpreter.evaluate(fusion, accumulators, [value[batches, rows] for value in inputs])
        for index, (output, result) in enumerate(zip(fusion.outputs, results, strict=True)):
            first = rows.start // GROUP_ROWS if output.reduction and output.reduction.over_rows else rows.start
            wrong[index] += _count_wrong(outputs[index][batches, first : first + result.shape[1]], result, tolerance)

    share = _JUMPING_OUTLIERS if _jumps_after_error(fusion) else _SMOOTH_OUTLIERS
    for index, (errors, tensor) in enumerate(zip(wrong.tolist(), outputs, strict=True)):
        if errors > share * tensor.numel():
            return f"wrong result: {errors} of {tensor.numel()} elements of output {index} differ from the reference"
    return None


def mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    """What is wrong with the outputs among `arguments`, if anything."""
    return next(filter(None, itertools.starmap(_mismatch, fusion.apart(arguments))), None)
