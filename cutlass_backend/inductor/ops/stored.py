"""Gives a pointwise result a buffer of its own, where Inductor would compute it again for each reader."""

from typing import Any

import torch
from torch import Tensor

from cutlass_backend.inductor.compat import V, ir, lowering


@torch.library.custom_op("cutlass_backend::stored", mutates_args=())
def stored(values: Tensor, alone: bool) -> Tensor:
    """A contiguous copy, which Inductor computes only once. If `alone`, its kernel does nothing else."""
    return values.clone(memory_format=torch.contiguous_format)


stored.register_fake(lambda values, _: values.new_empty(values.shape))
OP = torch.ops.cutlass_backend.stored.default


@lowering.register_lowering(OP, type_promotion_kind=None)
def _lower(values: Any, alone: bool) -> Any:
    copy = lowering.clone(values)
    copy.realize()
    ir.as_storage_and_layout(copy, freeze=True, want_contiguous=True)
    if alone:
        V.graph.no_fuse_buffer_names.add(copy.get_name())
    return copy


# Inductor would store a custom op's arguments, to give them exact strides.
lowering.add_layout_constraint(OP, lambda _, *arguments: (arguments, {}))
