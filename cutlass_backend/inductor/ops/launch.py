"""Launches the Triton kernel of an op."""

import importlib
from typing import Any

import torch
from torch import Tensor


def launch(op: str, grid: tuple[int, ...], first: Tensor, *others: Any) -> None:
    """The kernel is `op`, in the module `op_kernel`. That is imported only now, because a CPU's torch has no Triton."""
    kernel = getattr(importlib.import_module(f"{__package__}.{op}_kernel"), op)
    with torch.cuda.device(first.device):
        kernel[grid](first, *others)
