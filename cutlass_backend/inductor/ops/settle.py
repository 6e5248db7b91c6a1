"""Makes a head's stored exponentials safe to multiply, and picks each target's out of them.

A head stores `exp(logit - offset)` before it knows a row's largest logit. Where that would be too large, it stores the
logit itself, exactly, as a negative number. Only a row that has such a *code* is read and written again here, with its
largest logit for an offset. That takes a loss of about 39 or more, so usually the op touches one element of each row.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten

LIMIT = 2.0**56  # the backward GEMMs have room for this, and for its inverse
SHIFT = 2.0**60  # a positive logit's code is below -1, and any other's is above


def encoded(call: Callable[..., Node], logits: Node, exponentials: Node) -> Node:
    """Adds the nodes that choose what to store."""
    either = call(aten.minimum.default, call(aten.mul.Tensor, logits, -SHIFT), call(aten.mul.Tensor, logits, 1 / SHIFT))
    codes = call(
        torch.ops.prims.convert_element_type.default, call(aten.clamp_max.default, either, -(2.0**-100)), torch.bfloat16
    )
    return call(aten.where.self, call(aten.gt.Scalar, exponentials, LIMIT), codes, exponentials)


@torch.library.custom_op("cutlass_backend::settle", mutates_args=("codes", "totals", "offsets"))
def settle(codes: Tensor, totals: Tensor, offsets: Tensor, targets: Tensor) -> None:
    """Afterwards `codes` has exponentials with zero for each target, `totals` has their sums with the target's, and
    `offsets` has the targets' log-probabilities.
    """
    values, is_over = codes.float(), totals > LIMIT
    logs = torch.where(values < 0, torch.where(values < -1, values / -SHIFT, values * SHIFT) - offsets, values.log())
    logs -= torch.where(is_over, logs.amax(1, keepdim=True), 0)
    totals.copy_(torch.where(is_over, logs.exp().sum(1, keepdim=True), totals))
    offsets.copy_(logs.gather(1, targets[:, None]) - totals.log())
    codes.copy_(torch.where(is_over, logs.exp(), values).scatter_(1, targets[:, None], 0))


@settle.register_kernel("cuda")
def _on_a_gpu(codes: Tensor, totals: Tensor, offsets: Tensor, targets: Tensor) -> None:
    kernel = importlib.import_module(f"{__package__}.settle_kernel").settle_rows  # a CPU's torch has no Triton
    strides = (tensor.stride(0) for tensor in (codes, totals, offsets, targets))
    with torch.cuda.device(codes.device):
        kernel[(len(codes),)](codes, totals, offsets, targets, *strides, codes.shape[1], LIMIT, SHIFT)


OP = torch.ops.cutlass_backend.settle.default
