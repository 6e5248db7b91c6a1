"""Starts the tuner's helper processes while torch is still tracing the graph."""

import contextlib

from cutlass_backend import kernels
from cutlass_backend.autotune.gpu import Gpu
from cutlass_backend.errors import CutlassBackendError, log
from cutlass_backend.jit import pool
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.options import Options


def take(options: Options, gpu: Gpu) -> None:
    """Only with a new cache: any other may hold the answer, and a warm start is to start nothing."""
    family = "lean" if gpu.device.arch == 90 else "sm80"
    if options.frozen or family not in options.contenders or Cache(options.cache_dir).keys(Kind.DECISION):
        return
    with contextlib.suppress(CutlassBackendError):  # the tuner says so, if there is a GEMM to tune
        servers = kernels.shortlist_length(family, options) + 1  # and one for the launcher
        pool.warm_up(Job.headers(family, gpu.device.arch), servers, options)
        gpu.start_worker()
        log.debug("started the tuning process early")
