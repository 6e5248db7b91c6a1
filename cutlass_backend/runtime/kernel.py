"""A built kernel: in the cache, and loaded on a device."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_backend.errors import LaunchError, log
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import Geometry
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import KernelSpec, Walk
from cutlass_backend.options import Options
from cutlass_backend.runtime import abi

# Launches a kernel on the current stream, given an address or a value for a, b, each input and each output.
Launch = Callable[[Sequence[Any]], None]


@dataclass(frozen=True)
class Binary:
    spec: KernelSpec
    key: str
    library: str  # the key of the shared library that launches it, which may be its own


def obtain(binary: Binary, options: Options) -> Binary:
    """`binary`, rebuilt if the cache has lost it. Only then is a compiler looked for."""
    cache = Cache(options.cache_dir)
    if all(cache.read(Kind.BINARY, key) for key in (binary.key, binary.library)):
        return binary
    from cutlass_backend.jit.job import Job  # a warm start is spared these imports
    from cutlass_backend.jit.pool import Pool

    log.debug("%s is not in the cache; rebuilding it", binary.spec.name)
    job = Job.kernel(binary.spec)
    with Pool(options) as pool:
        kernel, library = pool.submit(job), pool.submit(job.library)
        return Binary(binary.spec, kernel.result().key, library.result().key)


class Kernel:
    def __init__(self, binary: Binary, cache: Cache, device: int) -> None:
        self.spec, self.device = binary.spec, device
        self._sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        image = cache.read(Kind.BINARY, binary.key)
        if image is None or cache.read(Kind.BINARY, binary.library) is None:
            raise LaunchError(f"{self.spec.name} is missing from the cache at {cache.directory}")
        try:
            library = ctypes.CDLL(str(cache.path(Kind.BINARY, binary.library)))
        except OSError as error:
            raise LaunchError(f"{self.spec.name} could not be loaded: {error}") from error
        self._launch = library.cutlass_backend_launch
        library.cutlass_backend_open.restype = self._launch.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p()
        if problem := library.cutlass_backend_open(image, self.spec.name.encode(), device, ctypes.byref(self._handle)):
            raise LaunchError(f"{self.spec.name} could not be loaded: {problem.decode()}")

    def bind(self, fusion: Fusion, geometry: Geometry, walk: Walk) -> Launch:
        """Does once all the work that does not depend on addresses."""
        call = abi.pack_call(geometry.sizes, geometry.views, walk, self._sm_count)
        pack, native, handle, device = abi.data_struct(fusion).pack, self._launch, self._handle, self.device
        current_stream, transposed = torch._C._cuda_getCurrentRawStream, geometry.transposed

        def launch(data: Sequence[Any]) -> None:
            if transposed:
                data = (data[1], data[0], *data[2:])
            if problem := native(handle, call, pack(current_stream(device), *data)):
                raise LaunchError(f"{self.spec.name} could not be launched: {problem.decode()}")

        return launch


@functools.cache
def load(binary: Binary, options: Options, device: int) -> Kernel:
    return Kernel(obtain(binary, options), Cache(options.cache_dir), device)


def readers(fusion: Fusion) -> list[Callable[[Any], Any]]:
    """For each of a, b, the inputs and the outputs, the function that gives its address or its value."""
    address = torch.Tensor.data_ptr
    inputs = [(float if read.dtype.is_float else int) if read.by_value else address for read in fusion.inputs]
    return [address, address, *inputs, *[address] * len(fusion.outputs)]


def data_of(fusion: Fusion, arguments: Sequence[Any]) -> list[Any]:
    """What a Launch takes, from a, b, the inputs and the outputs."""
    return [read(argument) for read, argument in zip(readers(fusion), arguments, strict=True)]
