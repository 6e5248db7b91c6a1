"""Orders two parts of a graph that have no data in common, so that the first frees its memory for the second."""

import torch
from torch import Tensor


@torch.library.custom_op("cutlass_backend::after", mutates_args=())
def after(small: Tensor, earlier: Tensor) -> Tensor:
    """A copy of `small`. Inductor cannot run its readers until `earlier` is made."""
    return small.clone()


after.register_fake(lambda small, earlier: small.clone())

OP = torch.ops.cutlass_backend.after.default
