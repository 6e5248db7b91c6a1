"""Tunes one fused kernel, without torch.compile. Needs a GPU."""

import sys

import torch
import torch.nn.functional as F

import cutlass_backend


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This example times kernels, so it needs a GPU.")

    shapes = [(8192, 1024), (4096, 1024), (4096,)]
    x, weight, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    kernel = cutlass_backend.tune(layer, x, weight, bias)
    y, eager = kernel(x, weight, bias), layer(x, weight, bias)

    error = ((y - eager).norm() / eager.norm()).item()
    print(kernel.source or "cuBLASLt won, so there is no source.")
    print(f"{kernel.name} differs from eager by {error:.2%}.")
