"""Each row of the op table as a fusion of its own, with special values to try it on."""

import itertools

import torch

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Output
from cutlass_backend.ir.ops import OPS, Typing
from cutlass_backend.ir.product import Product

INF, NAN = float("inf"), float("nan")
_MAGNITUDES = [0.0, 1e-20, 1e-3, 0.3, 0.5, 0.99, 1.0, 1.5, 2.0, 2.5, 3.0, 5.7, 20.0, 100.0, 1e4, 3e38, INF]
_REALS = [*_MAGNITUDES, *(-x for x in _MAGNITUDES), NAN]
_INTEGERS = [-100, -7, -2, -1, 1, 2, 3, 6, 7, 31, 40, 100]
_BOOL_OPS = ("add", "mul", "minimum", "maximum", "eq", "lt", "where", "logical_", "bitwise_not", "bitwise_and")

# (op, type): bf16 and fp16 take the fast forms, and fp32 the exact ones.
ROWS = [
    (name, dtype)
    for name, op in OPS.items()
    for dtype in (DType.BF16, DType.F16, DType.F32, DType.I8, DType.I64, DType.BOOL)
    if (op.real or op.typing is Typing.LOGICAL if dtype.is_float else op.integer)
    and (dtype is not DType.BOOL or name.startswith(_BOOL_OPS))
]


def operands(name, dtype, device):
    """Every combination of special values, as matrices with one row."""
    op = OPS[name]
    values = _REALS if dtype.is_float else [False, True] if dtype is DType.BOOL else _INTEGERS
    values = [0, *values] if op.arity == 1 else values
    columns = [values] * op.arity
    if op.typing is Typing.SELECT:
        columns[0] = [False, True]
    grid = zip(*itertools.product(*columns), strict=True)
    tensors = [torch.tensor([column], dtype=torch.float64, device=device).to(dtype.native) for column in grid]
    return [tensors[0].bool(), *tensors[1:]] if op.typing is Typing.SELECT else tensors


def fusion(name, dtype, tensors):
    builder = Builder()
    inputs = tuple(Input(DType.of(tensor.dtype), ((), (), ((1,),))) for tensor in tensors)
    result = builder.apply(name, *(builder.input(i, read.dtype) for i, read in enumerate(inputs)), dtype=dtype)
    output = DType.BOOL if OPS[name].typing in (Typing.COMPARE, Typing.LOGICAL) else dtype
    return Fusion(
        Product(DType.BF16, DType.BF16), inputs, (Output(output),), builder.finish([builder.for_output(result, output)])
    )


def eager(name, tensors):
    """torch has no 16-bit form of the two ops that are ours, so they are computed wide and rounded."""
    if name in ("erfcinv", "normal_cdf"):
        return OPS[name].reference(tensors[0].double()).to(tensors[0].dtype)
    return OPS[name].reference(*tensors)
