"""Runs an MLP with int8 weights, which the kernels widen as they load them. Needs torchao.

Without a GPU the model is tiny, and stays with Inductor.
"""

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import cutlass_backend

device, width = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 128)
model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).to(device, torch.bfloat16)
quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
x = torch.randn(32, width, device=device, dtype=torch.bfloat16)

with torch.no_grad():
    y = torch.compile(model, backend="cutlass")(x)
    eager = model(x)

error = ((y - eager).norm() / eager.norm()).item()
print(cutlass_backend.report())
print(f"The result differs from eager's by {error:.2%}.")
