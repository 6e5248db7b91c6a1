"""Compares a kernel's outputs with the interpreter's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir import interpreter
from cutlass_backend.ir.epilogue import Epilogue
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.ops import OPS

_BLOCK_ELEMENTS = 2**24  # bounds the reference's memory
_TOLERANCE = 2**-6  # of a value plus the typical value: two roundings to bf16

# The share of elements that may be further off. A last-bit difference in an op's result is magnified at a pole, and
# much more often at a jump.
_SMOOTH_OUTLIERS, _JUMPING_OUTLIERS = 1e-5, 5e-3


def bits(tensor: Tensor) -> Tensor:
    """The tensor as integers, under which NaN equals itself."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def poison(outputs: Sequence[Tensor]) -> None:
    """All ones is NaN in every float type, and neither true nor false."""
    for output in outputs:
        bits(output).fill_(-1)


def _blocks(batch: int, m: int, n: int, k: int) -> Iterator[tuple[slice, slice]]:
    rows = max(_BLOCK_ELEMENTS // max(n, k), 1)
    batches = max(min(rows // m, _BLOCK_ELEMENTS // (n * k)), 1)
    for first_batch, first_row in itertools.product(range(0, batch, batches), range(0, m, rows)):
        yield slice(first_batch, first_batch + batches), slice(first_row, first_row + rows)


def _count_wrong(got: Tensor, expected: Tensor) -> Tensor:
    if not got.is_floating_point():
        return (bits(got) != bits(expected.to(got.dtype))).sum()
    got, expected = got.float(), expected.to(got.dtype).float()
    size = expected.nan_to_num(0, 0, 0).abs_()
    close = (got - expected).abs_() <= (size + size.mean()).mul_(_TOLERANCE)
    return (~(close | (got == expected) | (got.isnan() & expected.isnan()))).sum()


def _jumps_after_error(epilogue: Epilogue) -> bool:
    """Whether a discontinuous op takes a value that the kernel and the reference may compute differently."""
    inexact: set[int] = set()
    for index, node in enumerate(epilogue.nodes):
        jumps = OPS[node.op].jumps if node.op in OPS else not node.dtype.is_float
        if jumps and inexact.intersection(node.args):
            return True
        if inexact.intersection(node.args) or (node.op in OPS and not jumps and node.op not in ("add", "sub", "relu")):
            inexact.add(index)
    return False


def mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    """What is wrong with the outputs among `arguments`, if anything."""
    count = len(fusion.inputs)
    a, b, *outputs = (x if x.dim() == 3 else x[None] for x in (*arguments[:2], *arguments[2 + count :]))
    shape = outputs[0].shape
    inputs = [
        interpreter.spread(read, value, shape, a.device).expand(shape)
        for read, value in zip(fusion.inputs, arguments[2:], strict=False)
    ]
    wrong = torch.zeros(len(outputs), dtype=torch.int64, device=a.device)
    for block in _blocks(shape[0], shape[1], shape[2], a.shape[2]):
        product = torch.bmm(a[block].float(), b[block[0]].float())
        results = interpreter.evaluate(fusion.epilogue, product, [value[block] for value in inputs])
        wrong += torch.stack([_count_wrong(out[block], result) for out, result in zip(outputs, results, strict=True)])

    share = _JUMPING_OUTLIERS if _jumps_after_error(fusion.epilogue) else _SMOOTH_OUTLIERS
    for index, errors in enumerate(wrong.tolist()):
        if errors > share * shape.numel():
            return f"wrong result: {errors} of {shape.numel()} elements of output {index} differ from the reference"
    return None
