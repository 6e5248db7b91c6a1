"""The rules on who imports whom are import-linter's contracts, in pyproject.toml."""

import subprocess
import sys


def test_importing_starts_nothing():
    script = """
import sys, cutlass_backend, cutlass_backend.jit.server
assert "torch" not in sys.modules
import torch
def forbidden(*_): raise SystemExit("CUDA was initialised")
torch.cuda._lazy_init = torch._C._cuda_init = forbidden
import cutlass_backend.inductor.backend, cutlass_backend.cli, cutlass_backend.direct
cutlass_backend.enable()
print(cutlass_backend.report())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("No GEMM has been compiled"), done.stderr
