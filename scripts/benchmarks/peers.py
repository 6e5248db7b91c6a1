"""The contenders that take more than an argument to torch.compile: cuBLASLt, and torch's own CUTLASS backend."""

import functools
import importlib.util
import os
import re
import tempfile
from pathlib import Path

import torch

# All of its kernels would take half an hour to build. These are the tiles that win on our workloads.
_KERNELS = r"_(128x128|128x256|256x128)x64_2x1x1_0_..._align8_warpspecialized_(cooperative|pingpong)_epi_tma"
TORCH_CUTLASS = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "CUTLASS",
    "benchmark_epilogue_fusion": False,
    "cutlass.cutlass_epilogue_fusion_enabled": True,
    "cutlass.cutlass_op_allowlist_regex": _KERNELS,
}

# What cuBLASLt cannot fuse, as (its own part, the rest as a function of that part's result). Its GELU is the tanh form.
_UNFUSED = {
    "gelu(linear(x, w, bias))": ("linear(x, w, bias)", "gelu(x)"),
    "linear(x, w) * silu(aux)": ("linear(x, w)", "x * silu(aux)"),
}


def cublaslt(case, arguments):
    """The fastest of cuBLASLt's algorithms with as much fused as it can, and Inductor's pointwise code for the rest."""
    import cutlass_backend  # not before the startup suite has started its clock

    own, rest = _UNFUSED.get(case.expression, (None, None))
    first = cutlass_backend.tune(case.function(own), *arguments, contenders=["cublaslt"])
    if not rest:
        return first
    second = torch.compile(case.function(rest), dynamic=False)
    return lambda *tensors: second(first(*tensors), *tensors[1:])


def _package(name):
    return [Path(folder) for folder in importlib.util.find_spec(name).submodule_search_locations]


@functools.cache
def set_up_torch_cutlass():
    """Lays the nvidia-cutlass wheel out as the checkout that torch expects, beside what its builds need of CUDA."""
    from cutlass_backend.jit import toolkit

    torch.zeros(1, device="cuda")
    loaded = re.findall(r"(/\S*/(libcuda|libcudart)\.so\S*)", Path("/proc/self/maps").read_text())
    source = _package("cutlass_library")[0] / "source"
    links = {f"python/{name}": _package(name)[0] for name in ("cutlass_library", "cutlass_cppgen", "pycute")}
    links |= {"include": source / "include", "tools": source / "tools"}
    links |= {f"cuda/{name}.so": Path(path) for path, name in loaded}
    links |= {f"cuda/{h.name}": h for folder in _package("nvidia") for h in folder.glob("*/include/curand*.h")}
    root = Path(tempfile.gettempdir(), f"torch_cutlass_{os.getuid()}")  # its path is part of Inductor's cache keys
    for name, target in links.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if not (root / name).is_symlink():
            (root / name).symlink_to(target)
    for variable in ("CPATH", "LIBRARY_PATH"):
        os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(root / "cuda")]))
    os.environ.setdefault("CUDA_HOME", str(toolkit.find_nvcc(None).program.resolve().parents[1]))
    os.environ["TORCHINDUCTOR_CUTLASS_DIR"] = str(root)
    from torch._inductor import config

    config.cutlass.cutlass_dir = str(root)
