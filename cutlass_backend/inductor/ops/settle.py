"""Makes a head's stored exponentials safe to multiply.

A head stores `exp(logit - offset)` before it knows a row's largest logit. Where that would be too large, it stores the
logit itself, exactly, as a negative number. Only a row that has such a *code* is read and written again here, with its
largest logit for an offset. That takes a loss of about 39 or more, so usually the op touches no row at all.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.ops.launch import launch

aten = torch.ops.aten

_LIMIT = 2.0**56  # the backward GEMMs have room for this, and for its inverse
_SHIFT = 2.0**60  # a positive logit's code is below -1, and any other's is above


def encoded(call: Callable[..., Node], logits: Node, exponentials: Node) -> Node:
    """Adds the nodes that choose what to store."""
    large, small = (call(aten.mul.Tensor, logits, factor) for factor in (-_SHIFT, 1 / _SHIFT))
    codes = call(aten.clamp_max.default, call(aten.minimum.default, large, small), -(2.0**-100))
    return call(aten.where.self, call(aten.gt.Scalar, exponentials, _LIMIT), codes, exponentials)


# If it had to fix a column's strides, Inductor would copy it back, and earlier readers would then wait for that copy.
@torch.library.custom_op(
    "cutlass_backend::settle", mutates_args=("codes", "totals", "offsets"), tags=[torch.Tag.flexible_layout]
)
def settle(codes: Tensor, totals: Tensor, offsets: Tensor) -> None:
    """Afterwards `codes` has only exponentials. The two columns have each row's sum, and the offset that it has now."""
    values, is_over = codes.float(), totals > _LIMIT
    logs = torch.where(values < 0, torch.where(values < -1, values / -_SHIFT, values * _SHIFT) - offsets, values.log())
    shifts = torch.where(is_over, logs.amax(1, keepdim=True), 0)
    values = torch.where(is_over, (logs - shifts).exp(), values)
    totals.copy_(torch.where(is_over, values.sum(1, keepdim=True), totals))
    offsets.add_(shifts)
    codes.copy_(values)


@settle.register_kernel("cuda")
def _on_a_gpu(codes: Tensor, totals: Tensor, offsets: Tensor) -> None:
    strides = (*codes.stride(), totals.stride(0), offsets.stride(0))
    launch("settle", (len(codes),), codes, totals, offsets, *strides, codes.shape[1], _LIMIT, _SHIFT)


OP = torch.ops.cutlass_backend.settle.default
