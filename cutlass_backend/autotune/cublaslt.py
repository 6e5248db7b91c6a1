"""cuBLASLt as a contender. It needs no build or screening: its algorithms are checked here, and then raced."""

import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Run, RunFactory
from cutlass_backend.errors import LaunchError, UnsupportedError
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.fusion import Fusion, Workload
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import Algorithm, Matmul, bindings
from cutlass_backend.runtime.cublaslt.recipe import recipe_for
from cutlass_backend.runtime.kernel import data_of

_HOST_SAMPLES = 7


@dataclass(frozen=True)
class Offer:
    """cuBLASLt's algorithms for one workload."""

    algorithms: tuple[Algorithm, ...] = ()  # those that gave the right result
    host_microseconds: float = 0  # the host's time for one call
    failure: str | None = None  # why there is no algorithm


def admit(fusion: Fusion, options: Options) -> None:
    """Raises UnsupportedError if it cannot compute the fusion, and then ToolchainError if it is not installed."""
    if recipe_for(fusion).activation == "GELU" and not (options.fast_math and fusion.outputs[0].dtype.is_half):
        raise UnsupportedError("its GELU is an approximation")
    bindings()


def _plan(workload: Workload, tensors: Tensors) -> Matmul:
    return Matmul(workload.fusion, (*workload.layouts, *workload.output_layouts), tensors.device)


def factory(workload: Workload, algorithm: Algorithm) -> RunFactory:
    def set_up(tensors: Tensors) -> Run:
        data = data_of(workload.fusion, tensors.arguments(workload))
        return functools.partial(_plan(workload, tensors).bind(algorithm), data)

    return set_up


def _mismatch(fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    if fusion.product.a.in_kernels:
        return check.mismatch(fusion, arguments)
    (expected,) = interpreter.run(fusion, arguments, fusion.product.a.native)
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    right = torch.allclose(arguments[-1], expected, tolerance, tolerance, equal_nan=True)
    return None if right else "wrong result: it differs from the reference"


def _failure(run: Run, fusion: Fusion, arguments: Sequence[Any]) -> str | None:
    """What is wrong with an algorithm, if anything. A fused activation must also propagate NaN, as eager's does."""
    a, output = arguments[0], arguments[-1]
    try:
        output.fill_(torch.nan if fusion.outputs[0].dtype.is_float else -1)
        run()
        if (wrong := _mismatch(fusion, arguments)) or not recipe_for(fusion).activation:
            return wrong
        first = (0,) * a.dim()
        saved, a[first] = a[first].clone(), torch.nan
        run()
        a[first] = saved
        return None if output[first].isnan() else "its activation does not keep NaN"
    except LaunchError as error:
        return str(error)


def _host_microseconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def offer(workload: Workload, gpu: Gpu) -> Offer:
    fusion, tensors = workload.fusion, Tensors(torch.device("cuda", gpu.index))
    try:
        matmul = _plan(workload, tensors)
    except UnsupportedError as error:
        return Offer(failure=str(error))
    # Its algorithms differ in their last bits, so with deterministic algorithms on, no race may choose among them.
    algorithms = matmul.algorithms[:1] if torch.are_deterministic_algorithms_enabled() else matmul.algorithms
    with gpu.exclusive(), torch.no_grad():
        arguments = tensors.arguments(workload)
        runs = {each: functools.partial(matmul.bind(each), data_of(fusion, arguments)) for each in algorithms}
        failures = {each: _failure(run, fusion, arguments) for each, run in runs.items()}
        if not (right := tuple(each for each in algorithms if not failures[each])):
            return Offer(failure=failures[algorithms[0]])
        return Offer(right, statistics.median(_host_microseconds(runs[right[0]]) for _ in range(_HOST_SAMPLES)))
