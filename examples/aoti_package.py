"""Packages an MLP with AOTInductor, for any number of rows. aoti_run.cpp runs such a package from C++.

Without a GPU the model is tiny, and stays with Inductor.
"""

import tempfile

import torch
from torch import nn

import cutlass_backend

device, width, rows = ("cuda", 1024, 8192) if torch.cuda.is_available() else ("cpu", 64, 16)
model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).to(device, torch.bfloat16)
x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)

with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    path, settings = f"{folder}/mlp.pt2", cutlass_backend.aoti_configs(tune_sizes=[rows])
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)

    packaged = torch._inductor.aoti_load_package(path)  # this needs torch alone
    y, eager = packaged(x[: rows // 2]), model(x[: rows // 2])

error = ((y - eager).norm() / eager.norm()).item()
print(cutlass_backend.report())
print(f"The result differs from eager's by {error:.2%}.")
