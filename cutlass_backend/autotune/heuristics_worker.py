"""The process in which nvMatmulHeuristics runs.

Version 0.1 crashes as it releases a used handle, or at exit, on a machine without a driver. So it runs in a process of
its own, which never imports torch and never releases its handle.
"""

import ctypes
import importlib.metadata
from collections.abc import Callable
from typing import Any

from cutlass_backend.process import serve

_VERSION = "0.1."  # its structs may change with the minor version
_STAGES = 3  # its estimates do not depend on them, but it refuses more than would fit


def _make_handler() -> Callable[[Any], list[float]]:
    if not (version := importlib.metadata.version("nvidia-matmul-heuristics")).startswith(_VERSION):
        raise SystemExit(f"nvidia-matmul-heuristics is {version}, and we need {_VERSION}x")
    import nvMatmulHeuristics as package

    library, targets = package.NvMatmulHeuristicsInterface(), package.NvMatmulHeuristicsTarget

    def nearest_gpu(name: str, arch: int) -> Any:
        if not (known := [gpu for gpu in package.NvMatmulHeuristicsNvidiaGpu if gpu // 100 == arch]):
            raise SystemExit(f"it knows no GPU of sm_{arch}")
        return max(known, key=lambda gpu: sum(word in name.upper() for word in gpu.name.split("_")))

    def handle(request: Any) -> list[float]:
        """For each kernel, the least time in seconds among its configurations, or 0 if it knows none of them."""
        target = targets.CUTLASS3 if request["warpgroups"] else targets.CUTLASS
        layout = package.boolsToNvMatmulHeuristicsLayout(*request["transposed"])
        problem = library.makeNvMatmulHeuristicsProblem(*request["mnk"], layout, request["batch"])
        question = (library.handle, request["precision"].encode(), int(target), ctypes.byref(problem))
        gpu = library.createHardwareDescriptor()

        def seconds(tile: list[int], warp: list[int], cluster: list[int], splits: int) -> float:
            shapes = (tuple(tile), tuple(warp), tuple(request["instruction"]))
            kernel = library.nvmmhKernelConfiguration(*shapes, splits, _STAGES, 1, 0, tuple(cluster))
            return float(library.nvMatmulHeuristicsEstimateRuntime(*question, ctypes.byref(kernel), gpu))

        try:
            library.setHardwarePredefinedGpu(gpu, nearest_gpu(*request["device"]))
            return [min(filter(None, (seconds(*each) for each in kernel)), default=0) for kernel in request["kernels"]]
        finally:
            library.destroyHardwareDescriptor(gpu)

    return handle


if __name__ == "__main__":
    serve(_make_handler)
