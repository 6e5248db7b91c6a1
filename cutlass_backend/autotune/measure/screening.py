"""Checks and times one candidate. This runs in the worker process, where a bad kernel can do no harm."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutlass_backend import serial
from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.race import Race
from cutlass_backend.autotune.measure.rotation import Rotation
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Run
from cutlass_backend.errors import LaunchError, cause_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Epilogue, Node
from cutlass_backend.ir.fusion import Fusion, Layout, Output, Workload
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.ir.product import Product
from cutlass_backend.jit.cache import Cache
from cutlass_backend.kernels.spec import Binary, TileOrder
from cutlass_backend.runtime.kernel import Kernel, data_of

_FAULTS = ("illegal", "misaligned", "launch failure", "invalid argument")  # in CUDA errors that a kernel caused

_PLAIN = Fusion(
    Product(DType.F16, DType.F16), (), (Output(DType.F16),), Epilogue((Node("acc", DType.F32, (), "0"),), (0,))
)
WARM_UP = Workload(_PLAIN, (Layout((256, 256), (256, 1)), Layout((256, 256), (1, 256))))


@dataclass(frozen=True)
class Request:
    binary: Binary
    workload: Workload
    orders: tuple[TileOrder, ...]
    cache_dir: Path


@dataclass(frozen=True)
class Result:
    microseconds: tuple[float, ...] = ()  # for each tile order
    failure: str | None = None
    cacheable: bool = True  # whether the failure is the kernel's fault, and so would recur
    out_of_memory: bool = False
    unloadable: bool = False  # the driver or the system refuses what this toolchain builds


def bound(kernel: Kernel, workload: Workload, order: TileOrder, tensors: Tensors) -> Run:
    launch = kernel.bind(workload.fusion, geometry_of(workload), order)
    return functools.partial(launch, data_of(workload.fusion, tensors.arguments(workload)))


def check_orders(
    fusion: Fusion, arguments: Sequence[Any], runs: Mapping[TileOrder, Run], right: list[Tensor]
) -> str | None:
    """What is wrong with a kernel, if anything. Tile orders that leave K whole must give the same bits.

    `right` holds the bits of the last outputs that agreed with the reference, if any, and is kept up to date. Most
    kernels give the same bits as the one before, which spares them the reference.
    """
    outputs = fusion.arguments(arguments).outputs
    first, *_ = orders = sorted(runs, key=lambda order: order.splits != 1)
    for order in orders:
        check.poison(outputs)
        runs[order]()
        if right and all(map(torch.equal, map(check.bits, outputs), right)):
            continue
        if order != first and order.splits == 1:
            return f"wrong result: {order} gives other bits than {first}"
        right.clear()
        if wrong := check.mismatch(fusion, arguments):
            return f"{wrong}, with {order}"
        right += [check.bits(output).clone() for output in outputs]
    return None


class Screener:
    def __init__(self, uuid: str) -> None:
        """The GPU is named by its UUID, as the parent may have changed CUDA_VISIBLE_DEVICES since it numbered them."""
        visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
        if uuid not in visible:
            raise SystemExit(f"CUDA_VISIBLE_DEVICES now hides the model's GPU, {uuid}")
        self._device = torch.device("cuda", visible.index(uuid))
        self._workload: Workload | None = None
        self._rotation, self._right = Rotation(self._device), list[Tensor]()

    def __call__(self, request: Any) -> Any:
        """Answers a Request. None asks the worker to get ready for requests, and to free its tensors."""
        try:
            torch.cuda.set_device(self._device)
            result = self._screen(serial.typed(Request, request)) if request else self._rest()
        except Exception as error:
            cause = cause_of(error)
            kernels_fault = any(word in cause for word in _FAULTS)
            out_of_memory = "out of memory" in cause
            not_loaded = isinstance(error, LaunchError) and "could not be loaded" in cause
            unloadable = not_loaded and not (kernels_fault or out_of_memory)
            result = Result(failure=cause, cacheable=kernels_fault, out_of_memory=out_of_memory, unloadable=unloadable)
        return serial.plain(result)

    def _turn_to(self, workload: Workload | None) -> None:
        self._workload = workload
        self._rotation.clear()
        self._right.clear()

    def _rest(self) -> Result:
        self._turn_to(None)
        torch.backends.cuda.matmul.allow_tf32 = True  # for the reference; TF32 holds 16-bit operands exactly
        # A first check loads cuBLAS and torch's kernels. Do that now, while the first candidates are being built.
        check.mismatch(WARM_UP.fusion, Tensors(self._device).arguments(WARM_UP))
        torch.cuda.empty_cache()
        return Result()

    def _screen(self, request: Request) -> Result:
        workload, fusion = request.workload, request.workload.fusion
        if workload != self._workload:
            self._turn_to(workload)
        arguments = self._rotation.first.arguments(workload)
        kernel = Kernel(request.binary, Cache(request.cache_dir), self._device.index)
        factories = {order: functools.partial(bound, kernel, workload, order) for order in request.orders}

        runs = {order: factory(self._rotation.first) for order, factory in factories.items()}
        if failure := check_orders(fusion, arguments, runs, self._right):
            return Result(failure=failure)
        race = Race(self._rotation.runs([*factories.values()]))
        return Result(tuple(race.in_bursts(rounds=3, burst_microseconds=400)))
