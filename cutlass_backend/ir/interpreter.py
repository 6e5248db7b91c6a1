"""What a fusion means, in eager PyTorch. It is the oracle for kernels and for the matcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue
from cutlass_backend.ir.fusion import Fusion, Input
from cutlass_backend.ir.ops import OPS, Typing
from cutlass_backend.ir.problem import level_extents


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


def evaluate(epilogue: Epilogue, acc: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The epilogue's results before they are stored. Floats are computed in the type of `acc`."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(acc.dtype) if tensor.is_floating_point() else tensor

    last_use = {arg: index for index, node in enumerate(epilogue.nodes) for arg in node.args}
    values: dict[int, Tensor] = {}
    for index, node in enumerate(epilogue.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "acc":
            value = acc
        elif node.op == "input":
            value = inputs[int(node.number)]
        elif node.op == "constant":
            value = torch.full((), node.number, dtype=node.dtype.native, device=acc.device)
        elif node.op == "cast":
            value = args[0].to(acc.dtype if node.dtype is DType.F32 else node.dtype.native)
        elif OPS[node.op].typing is Typing.STORED:
            value = OPS[node.op].reference(*(arg.to(node.dtype.native) for arg in args))
        else:
            value = OPS[node.op].reference(*args)
        values[index] = widen(value)
        for arg in set(node.args).difference(epilogue.results):
            if last_use[arg] == index:
                del values[arg]
    return [values[result].expand(acc.shape) for result in epilogue.results]


def finish(fusion: Fusion, product: Tensor, inputs: Sequence[Any]) -> list[Tensor]:
    """The fusion's unrounded results, given `a @ b` in the type in which to compute."""
    acc = product if product.dim() == 3 else product[None]
    spread_out = [spread(read, value, acc.shape, acc.device) for read, value in zip(fusion.inputs, inputs, strict=True)]
    return [result.reshape(product.shape) for result in evaluate(fusion.epilogue, acc, spread_out)]
