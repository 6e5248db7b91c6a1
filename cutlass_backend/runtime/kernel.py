"""A built kernel: in the cache, and loaded on a device."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutlass_backend.compat import raw_stream_getter, sm_carveout
from cutlass_backend.errors import LaunchError, log
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import Geometry
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.kernels.spec import Binary, TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime import abi

# Launches a kernel on the current stream, given an address or a value for each operand, input and output.
Launch = Callable[[Sequence[Any]], None]

_LARGEST_CLUSTER = 2


def usable_sms(sm_count: int, carveout: int | None) -> int:
    return max(sm_count - (carveout or 0), _LARGEST_CLUSTER)


def obtain(binary: Binary, options: Options) -> Binary:
    """`binary`, rebuilt if the cache has lost it. Only then is a compiler looked for."""
    cache = Cache(options.cache_dir)
    if all(cache.read(Kind.BINARY, key) for key in (binary.key, binary.library)):
        return binary
    log.debug("%s is not in the cache; rebuilding it", binary.spec.name)
    with Pool(options) as pool:
        return pool.binary(binary.spec)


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
        self._library, self._launch = library, library.cutlass_backend_launch
        library.cutlass_backend_open.restype = self._launch.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p()
        if problem := library.cutlass_backend_open(image, self.spec.name.encode(), device, ctypes.byref(self._handle)):
            raise LaunchError(f"{self.spec.name} could not be loaded: {problem.decode()}")

    def bind(self, fusion: Fusion, geometry: Geometry, order: TileOrder) -> Launch:
        """Does once all the work that does not depend on addresses."""
        call = functools.cache(lambda carveout: abi.pack_call(geometry, order, usable_sms(self._sm_count, carveout)))
        pack, native, handle, device = abi.data_struct(fusion).pack, self._launch, self._handle, self.device
        current_stream = raw_stream_getter()
        exchange = operator.itemgetter(*abi.transposed_order(fusion)) if geometry.transposed else None

        def launch(data: Sequence[Any], workspace: int = 0) -> None:
            packed = pack(current_stream(device), workspace, *(exchange(data) if exchange else data))
            if problem := native(handle, call(sm_carveout()), packed):
                raise LaunchError(f"{self.spec.name} could not be launched: {problem.decode()}")

        if order.splits == 1 and not fusion.row_width:
            return launch
        self._library.cutlass_backend_workspace_bytes.restype = ctypes.c_longlong
        size = functools.cache(lambda carveout: self._library.cutlass_backend_workspace_bytes(handle, call(carveout)))
        place = torch.device("cuda", device)

        def launch_with_workspace(data: Sequence[Any]) -> None:
            # torch's allocator keeps it from other streams, and from other graphs, until the kernel has run.
            workspace = torch.empty(size(sm_carveout()), dtype=torch.uint8, device=place)
            launch(data, workspace.data_ptr())

        return launch_with_workspace


@functools.cache
def load(binary: Binary, options: Options, device: int) -> Kernel:
    return Kernel(obtain(binary, options), Cache(options.cache_dir), device)


def data_of(fusion: Fusion, arguments: Sequence[Any]) -> list[Any]:
    """What a Launch takes, from the operands, the inputs and the outputs."""
    address = torch.Tensor.data_ptr
    inputs = [(float if read.dtype.is_float else int) if read.by_value else address for read in fusion.inputs]
    readers: list[Any] = [*[address] * fusion.product.tensor_count, *inputs, *[address] * len(fusion.outputs)]
    return [read(argument) for read, argument in zip(readers, arguments, strict=True)]
