"""A product of 16-bit matrices that stays in fp32, for a term of a longer sum.

Our kernels take it like any other GEMM. It is not `aten.mm.dtype`, which has no kernel for the CPU, and which promises
more: a call that falls back from our kernels to cuBLAS and a separate epilogue rounds this product.
"""

import torch
from torch import Tensor


@torch.library.custom_op("cutlass_backend::wide_mm", mutates_args=(), tags=[torch.Tag.flexible_layout])
def wide_mm(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


@wide_mm.register_kernel("cuda")
def _on_a_gpu(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


wide_mm.register_fake(lambda a, b: a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32))
OP = torch.ops.cutlass_backend.wide_mm.default
