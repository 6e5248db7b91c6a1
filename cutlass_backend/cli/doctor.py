"""Check the GPU, driver, compilers, CUTLASS and cache, build a kernel, and say how to fix what is missing."""

import argparse
import importlib.metadata
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cutlass_backend import config
from cutlass_backend.errors import CutlassBackendError, cause_of
from cutlass_backend.jit import housekeeping, toolchain, toolkit
from cutlass_backend.jit.cache import Cache
from cutlass_backend.jit.toolkit import dotted
from cutlass_backend.process import writing_temporary_files

if TYPE_CHECKING:
    from cutlass_backend.jit.pool import Pool
    from cutlass_backend.kernels.spec import Device, KernelSpec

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
    from cutlass_backend.runtime.dispatch import describe_device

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


def _driver_version() -> toolkit.Version:
    """The newest CUDA that the driver supports."""
    from cuda.bindings import driver

    try:
        status, number = driver.cuDriverGetVersion()
    except RuntimeError as error:
        raise CutlassBackendError(f"none was found ({cause_of(error)}); precompile needs none") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CutlassBackendError(f"it does not work ({status.name}); reinstall NVIDIA's driver")
    return number // 1000, number % 1000 // 10


def _check_driver_runs(driver: toolkit.Version, compiler: str, version: toolkit.Version) -> None:
    """We build machine code and no PTX, so only the major version counts."""
    if driver[0] < version[0]:
        raise CutlassBackendError(
            f"a driver for CUDA {dotted(driver)} cannot load what {compiler} {dotted(version)} builds; "
            f"update the driver, or set cuda_home to a CUDA {driver[0]} toolkit"
        )


def _driver() -> str:
    driver, nvrtc = _driver_version(), toolkit.find_nvrtc(config.current().cuda_home)
    _check_driver_runs(driver, "NVRTC", nvrtc.version)
    return f"for CUDA {dotted(driver)}, which loads what NVRTC {dotted(nvrtc.version)} builds"


def _compiler() -> str:
    tools = toolchain.find(config.current())
    nvrtc, headers = tools.nvrtc, tools.nvrtc.headers
    return (
        f"NVRTC {dotted(nvrtc.version)} at {nvrtc.library}, "
        f"CUDA {dotted(headers.version)}'s headers at {headers.folders[0]}, and {tools.cxx}"
    )


@contextmanager
def _fresh_pool() -> Iterator["Pool"]:
    """With an empty cache, as a binary from an earlier day would prove nothing."""
    from cutlass_backend.jit.pool import Pool

    with writing_temporary_files():
        folder = tempfile.TemporaryDirectory(prefix="cutlass_backend_", ignore_cleanup_errors=True)
    with folder, Pool(config.current(cache_dir=folder.name)) as pool:
        yield pool


def _plain_kernel(device: "Device") -> "KernelSpec":
    from cutlass_backend import kernels
    from cutlass_backend.autotune.measure.screening import WARM_UP
    from cutlass_backend.ir.problem import classify, geometry_of

    geometry, options = geometry_of(WARM_UP), config.current(allow_kernels=None, deny_kernels=None)
    family = kernels.first_choice(device.arch)
    assert family
    return kernels.candidates(family.name, classify(WARM_UP.fusion, geometry), geometry.sizes, device, options)[0]


def _build() -> str:
    """Builds a kernel for the first supported GPU, and loads it there. With no GPU, it builds for Hopper."""
    import torch

    from cutlass_backend.autotune.ahead import device_for
    from cutlass_backend.kernels import first_choice
    from cutlass_backend.kernels.spec import DEFAULT_ARCH
    from cutlass_backend.runtime.dispatch import describe_device
    from cutlass_backend.runtime.kernel import Kernel

    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    index = next((each for each in indices if first_choice(describe_device(each).arch)), None)
    spec = _plain_kernel(device_for(DEFAULT_ARCH) if index is None else describe_device(index))
    with _fresh_pool() as pool:
        binary = pool.binary(spec)
        if index is not None:
            Kernel(binary, pool.cache, index)
    return f"built a {spec.family} kernel for sm_{spec.arch}" + ("" if index is None else ", and loaded it")


def _nvcc() -> str:
    from cutlass_backend.jit.job import Job, Target

    with _fresh_pool() as pool:
        pool.submit(Job("probe", "#include <cutlass/half.h>\n", Target.LIBRARY, suffix="a").probe).result()
    nvcc = pool.toolchain.nvcc
    try:
        driver = _driver_version()
    except CutlassBackendError:  # the driver's own line says so
        pass
    else:
        _check_driver_runs(driver, "nvcc", nvcc.version)
    return f"{dotted(nvcc.version)} at {nvcc.program}"


def _cutlass() -> str:
    headers = toolchain.find_cutlass(config.current().cutlass_dir)
    return f"{toolchain.cutlass_version(headers)} at {headers}"


def _cache() -> str:
    options = config.current()
    cache = Cache(options.cache_dir)
    cache.check_readable()
    if not options.frozen:
        cache.write_file(cache.root / "partial" / "probe", b"")
    used = sum(item.bytes for item in housekeeping.items(cache))
    return f"{cache.directory}, {used / 1e6:.1f} MB of {options.cache_size_limit / 1e6:.0f} MB"


_CHECKS: dict[str, Callable[[], str]] = {
    "torch": _torch,
    "backend": _backend,
    "GPU": _gpu,
    "driver": _driver,
    "compiler": _compiler,
    "CUTLASS": _cutlass,
    "build": _build,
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
    try:
        print(f"ok        {'nvcc':24} {_nvcc()}")
    except CutlassBackendError as error:
        print(f"optional  {'nvcc':24} only collective kernels and standalone programs need it: {error}")
    for name, advice in _OPTIONAL.items():
        path = shutil.which(name)
        print(f"ok        {name:24} {path}" if path else f"optional  {name:24} not found: it {advice}")
    for name, advice in _OPTIONAL_PACKAGES.items():
        try:
            print(f"ok        {name:24} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"optional  {name:24} not installed: it {advice}")
    return status
