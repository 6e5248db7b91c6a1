"""Lets models compile side by side, while only one of them at a time runs anything on the GPU.

The `real` suite has a `GpuLock` for its processes. Other suites use `taking_turns`. Both lock the same file, so
several suites can run at once.
This is the only file of theirs that knows the backend's internals.
"""

import contextlib
import faulthandler
import functools
import math
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import filelock
import torch
import torch.nn.functional as F

_POLL_SECONDS = 0.005
_LONGEST_HOLD_SECONDS = 60  # a process that holds the lock for longer has hung, and is ended so that the others go on


def load_cuda_libraries(device):
    """Takes seconds on the host and next to nothing on the GPU, so it is done before a lock is asked for."""
    x = torch.randn(1, 2, 128, 64, device=device, dtype=torch.bfloat16)
    F.scaled_dot_product_attention(x, x, F.linear(x, x[0, 0, :64], x[0, 0, 0]) @ x[0, 0, :64])


def lock_path():
    """The file that our tuner locks while it uses the GPU."""
    card = torch.cuda.get_device_properties().uuid if torch.cuda.is_available() else "cpu"
    return Path(tempfile.gettempdir(), f"cutlass_backend_{os.getuid()}_{card}.lock")


class GpuLock:
    """A lock between processes, and between threads. The thread that holds it may take it again.

    The holder runs on `quiet_cores`, which the compilers stay off. Otherwise the GPU would wait for a busy host.
    """

    def __init__(self, path, quiet_cores=()):
        self.seconds_waited = 0.0  # for other processes
        self.seconds_held = 0.0
        self.least_free_bytes = math.inf  # of the GPU's memory, which all processes share
        self._path, self._quiet_cores = Path(path), quiet_cores
        self._among_threads = threading.RLock()
        self._holder = None  # the thread of this process that holds it

    @contextlib.contextmanager
    def held(self):
        with self._among_threads, contextlib.nullcontext() if self._holder else self._among_processes():
            yield

    @contextlib.contextmanager
    def _among_processes(self):
        asked = time.perf_counter()
        with filelock.FileLock(self._path).acquire(poll_interval=_POLL_SECONDS):
            granted = time.perf_counter()
            self._holder = threading.get_ident()
            faulthandler.dump_traceback_later(_LONGEST_HOLD_SECONDS, exit=True, file=2)
            try:
                with _running_on(self._quiet_cores):
                    yield
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                    self.least_free_bytes = min(self.least_free_bytes, torch.cuda.mem_get_info()[0])
            finally:
                faulthandler.cancel_dump_traceback_later()
                self._holder = None
                self.seconds_waited += granted - asked
                self.seconds_held += time.perf_counter() - granted

    @contextlib.contextmanager
    def around_inductor(self):
        """Within this block, Inductor takes the lock to run a compiled graph, and to time its own kernels."""
        from torch._inductor.output_code import CompiledFxGraph
        from torch._inductor.runtime.benchmarking import benchmarker

        def locked(owner, name):
            function = getattr(owner, name)

            def call(*arguments, **keywords):
                if self._holder == threading.get_ident():  # our tuner is racing Inductor's code
                    return function(*arguments, **keywords)
                with self.held():
                    result = function(*arguments, **keywords)
                    torch.cuda.empty_cache()  # the other processes need the memory
                return result

            return mock.patch.object(owner, name, call)

        with locked(CompiledFxGraph, "__call__"), locked(type(benchmarker), "benchmark_gpu"):
            yield

    def around_our_tuner(self):
        """Within this block, our tuner takes this lock in place of its own."""
        from cutlass_backend.autotune.measure.gpu import Gpu

        return mock.patch.object(Gpu, "exclusive", lambda _: self.held())


def split_cores():
    """The cores for compiling, and two that are kept quiet for the lock's holder. A small machine has none to spare."""
    cores = sorted(os.sched_getaffinity(0))
    return (cores[:-2], cores[-2:]) if len(cores) >= 8 else (cores, [])


def _move_threads(cores):
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cores)


@contextlib.contextmanager
def taking_turns():
    """Within this block, the process holds our tuner's own lock on the GPU, except while it compiles or tunes."""
    from torch._dynamo import convert_frame
    from torch._inductor import compile_fx

    import cutlass_backend

    lock = filelock.FileLock(lock_path(), thread_local=False)  # autograd compiles on a thread of its own
    (cores, quiet_cores), compiling = split_cores(), []  # compilations nest

    def take():
        lock.acquire(poll_interval=_POLL_SECONDS)
        _move_threads(quiet_cores or cores)

    def give():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        _move_threads(cores)
        lock.release()

    def unlocked(owner, name):
        function = getattr(owner, name)

        @functools.wraps(function)
        def call(*arguments, **keywords):
            if not compiling:
                give()
            compiling.append(name)
            try:
                return function(*arguments, **keywords)
            finally:
                compiling.pop()
                if not compiling:
                    take()

        return mock.patch.object(owner, name, call)

    load_cuda_libraries("cuda")
    with (
        unlocked(convert_frame, "_compile"),
        unlocked(compile_fx, "_compile_fx_inner"),
        unlocked(cutlass_backend, "tune"),
    ):
        take()
        try:
            yield
        finally:
            give()


@contextlib.contextmanager
def _running_on(cores):
    """Moves this thread and our tuner's processes to `cores` for a while. With no cores, it moves nothing."""
    usual = {}
    for task in (0, *_tuning_processes()) if cores else ():
        with contextlib.suppress(OSError):  # the process has just ended
            usual[task] = os.sched_getaffinity(task)
            os.sched_setaffinity(task, cores)
    try:
        yield
    finally:
        for task, its_cores in usual.items():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(task, its_cores)


def _tuning_processes():
    """The children that screen kernels for our tuner. Their command lines name the GPU's UUID."""
    found = []
    if torch.cuda.is_initialized():
        uuid = str(torch.cuda.get_device_properties().uuid)
        with contextlib.suppress(OSError):  # a thread or a child has just ended
            for listing in Path("/proc/self/task").glob("*/children"):
                pids = listing.read_text().split()
                found += [int(pid) for pid in pids if uuid.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return found
