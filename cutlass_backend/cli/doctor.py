"""Check the GPU, the compiler, CUTLASS and the cache, and say how to fix what is missing."""

import argparse
import importlib.metadata
import re
import shutil
from collections.abc import Callable

from cutlass_backend import config
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.jit import housekeeping, toolchain
from cutlass_backend.jit.cache import Cache

_OPTIONAL = {
    "compute-sanitizer": "checks standalone kernels for memory errors; it comes with the CUDA toolkit",
    "ncu": "profiles standalone kernels; it comes with Nsight Compute",
    "sccache": "shares nvcc's work between machines; install it and set compiler_launcher=sccache",
}
_OPTIONAL_PACKAGES = {
    "nvmath-python": "lets cuBLASLt compete, and takes float64 and complex GEMMs",
    "nvidia-matmul-heuristics": "is needed for ranker=nvmatmulheuristics",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _torch() -> str:
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11) or not torch.version.cuda:
        raise CutlassBackendError(f"{torch.__version__} will not do; install a CUDA build of torch 2.11 or later")
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _backend() -> str:
    import torch

    if "cutlass" not in torch.compiler.list_backends():
        raise CutlassBackendError('backend="cutlass" is not registered; run `pip install .` in the checkout')
    return 'backend="cutlass" is registered'


def _gpu() -> str:
    import torch

    from cutlass_backend.kernels import OLDEST_ARCH
    from cutlass_backend.runtime.call import describe_device

    if not torch.cuda.is_available():
        raise CutlassBackendError(
            "none is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES (precompile needs none)"
        )
    devices = [describe_device(index) for index in range(torch.cuda.device_count())]
    text = "; ".join(f"{device.name} (sm_{device.arch}, {device.sm_count} SMs)" for device in devices)
    if not any(device.arch >= OLDEST_ARCH for device in devices):
        raise CutlassBackendError(
            f"{text}: our kernels need sm_{OLDEST_ARCH} or later, so models will run on Inductor here"
        )
    return text


def _compiler() -> str:
    options = config.current()
    tools = toolchain.find(options)
    return f"nvcc {tools.cuda_version} at {tools.nvcc}, with NVRTC {tools.nvrtc_version}"


def _cutlass() -> str:
    headers = toolchain.find_cutlass(config.current().cutlass_dir)
    return f"{toolchain.cutlass_version(headers)} at {headers}"


def _cache() -> str:
    options = config.current()
    cache = Cache(options.cache_dir)
    if not options.frozen:
        cache.write_file(cache.root / "partial" / "probe", b"")
    used = sum(item.bytes for item in housekeeping.items(cache))
    return f"{cache.directory}, {used / 1e6:.1f} MB of {options.cache_size_limit / 1e6:.0f} MB"


_CHECKS: dict[str, Callable[[], str]] = {
    "torch": _torch,
    "backend": _backend,
    "GPU": _gpu,
    "compiler": _compiler,
    "CUTLASS": _cutlass,
    "cache": _cache,
}


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if models cannot be tuned here."""
    status = 0
    for name, check in _CHECKS.items():
        try:
            print(f"ok        {name:24} {check()}")
        except CutlassBackendError as error:
            print(f"PROBLEM   {name:24} {error}")
            status = 1
    for name, advice in _OPTIONAL.items():
        path = shutil.which(name)
        print(f"ok        {name:24} {path}" if path else f"optional  {name:24} not found: it {advice}")
    for name, advice in _OPTIONAL_PACKAGES.items():
        try:
            print(f"ok        {name:24} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"optional  {name:24} not installed: it {advice}")
    return status
