"""The tuner's access to one GPU: screening in the worker, and the final race in this process."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import torch

from cutlass_backend import serial
from cutlass_backend.autotune.measure.race import Race, captured
from cutlass_backend.autotune.measure.rotation import Rotation
from cutlass_backend.autotune.measure.screening import Request, Result, bound
from cutlass_backend.autotune.task import Overhead, RunFactory
from cutlass_backend.errors import ChildError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.kernels.spec import Binary, TileOrder
from cutlass_backend.options import Options
from cutlass_backend.process import Child, Keeper, writing_temporary_files
from cutlass_backend.runtime import kernel
from cutlass_backend.runtime.dispatch import describe_device

_START_SECONDS = 300  # importing torch from a network drive can take minutes
_LAUNCH_MICROSECONDS = 3
_CALLS_IN_A_GRAPH = 16

_UNAVAILABLE = "busy or unavailable"  # CUDA's words for cudaErrorDevicesUnavailable
_EXCLUSIVE_ADVICE = (
    "Tuning needs a second process on the GPU, which the exclusive-process compute mode forbids. Allow it with "
    "`nvidia-smi -c DEFAULT` or with MPS, or tune on another GPU of this kind and import that cache"
)

_RANDOM_NUMBERS_PER_MICROSECOND = 2500  # that Inductor's kernel draws on one SM of an H100 or H200

_workers = Keeper(idle_seconds=60)  # until the backward graph comes, but no longer: a worker holds a CUDA context


class Gpu:
    worker_module = "cutlass_backend.autotune.measure.worker"

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = describe_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.uuid = str(properties.uuid)
        self.bytes_per_microsecond = properties.memory_clock_rate * properties.memory_bus_width / 4000

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other tuners off the card. The lock is named by UUID, as indices vary with CUDA_VISIBLE_DEVICES."""
        with writing_temporary_files():
            lock = filelock.FileLock(Path(tempfile.gettempdir(), f"cutlass_backend_{os.getuid()}_{self.uuid}.lock"))
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def microseconds(self, overhead: Overhead) -> float:
        drawing = overhead.random_numbers / (self.device.sm_count * _RANDOM_NUMBERS_PER_MICROSECOND)
        return float(overhead.bytes / self.bytes_per_microsecond + overhead.launches * _LAUNCH_MICROSECONDS + drawing)

    def factory(self, binary: Binary, workload: Workload, order: TileOrder, options: Options) -> RunFactory:
        return lambda tensors: bound(kernel.load(binary, options, self.index), workload, order, tensors)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[Rotation]:
        with self.exclusive(), torch.cuda.device(self.index), torch.no_grad():
            rotation = Rotation(torch.device("cuda", self.index), exact=False)
            try:
                yield rotation
            finally:
                rotation.clear()

    def free_memory(self) -> None:
        """Hands back what earlier races have left with torch's allocator."""
        with torch.cuda.device(self.index):
            torch.cuda.empty_cache()

    def rehearse(self, factory: RunFactory) -> None:
        """Makes a contender's first call, in which it may load and tune kernels, ahead of the race."""
        with contextlib.suppress(torch.OutOfMemoryError), self._alone() as rotation:
            factory(rotation.first)()
        self.free_memory()  # the worker may need it

    @contextlib.contextmanager
    def race(self, factories: Sequence[RunFactory], in_graphs: bool) -> Iterator[Race]:
        """The race's tensors are freed when the block ends."""
        with self._alone() as rotation, contextlib.ExitStack() as stack:
            runs = rotation.runs(factories)
            stack.callback(runs.clear)
            if in_graphs:
                torch.cuda.synchronize()
                stack.callback(torch.cuda.synchronize)
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                stack.enter_context(torch.inference_mode())  # a capture writes to tensors that may come from that mode
                runs[:] = [captured(run, _CALLS_IN_A_GRAPH) for run in runs]
            yield Race(runs, _CALLS_IN_A_GRAPH if in_graphs else 1)

    def start_worker(self) -> None:
        """Starts the process for a later `Worker`. It imports torch, and leaves the GPU alone until it is asked."""
        command = (self.worker_module, self.uuid)
        _workers.give_back(_workers.take(*command), *command)


class Worker:
    """The parent's end of the worker process, which is replaced after any failure. Starting it does not wait."""

    def __init__(self, gpu: Gpu, timeout: float) -> None:
        self._gpu, self._timeout = gpu, timeout
        self._command = (gpu.worker_module, gpu.uuid)
        self._child: Child = _workers.take(*self._command)
        self._ready = self._stopped = False

    def _ask(self, request: Request | None, timeout: float) -> Result:
        try:
            result: Result = serial.typed(Result, self._child.ask(serial.plain(request), timeout))
        except ChildError as error:
            result = Result(failure=str(error), cacheable=False)
        if result.failure:  # its CUDA context may be broken, or its memory overwritten
            self._child.close()
        return result

    def prepare(self) -> None:
        """Raises ChildError if no worker can be started."""
        if not self._child.alive and not self._stopped:
            self._child, self._ready = _workers.take(*self._command), False
        if not self._ready and (failure := self._ask(None, _START_SECONDS).failure):
            advice = f". {_EXCLUSIVE_ADVICE}" if _UNAVAILABLE in failure else ""
            raise ChildError(f"the tuning process could not start: {failure}{advice}")
        self._ready = True

    def screen(self, request: Request) -> Result:
        self.prepare()
        with self._gpu.exclusive():
            return self._ask(request, self._timeout)

    @contextlib.contextmanager
    def running(self) -> Iterator["Worker"]:
        try:
            yield self
        except BaseException:
            self._stopped = True
            self._child.interrupt()
            raise
        if self._child.alive and not self._ask(None, _START_SECONDS).failure:
            _workers.give_back(self._child, *self._command)
