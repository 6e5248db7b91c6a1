"""Starts the tuner's helper processes while torch is still tracing the graph."""

import contextlib

from cutlass_backend import kernels
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.errors import CutlassBackendError, log
from cutlass_backend.jit import artifacts, pool
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.options import Options


def take(options: Options, gpu: Gpu, gemms: int = 1) -> None:
    """`gemms` is a guess at the graph's. It does nothing unless the cache is empty: a stored decision may do."""
    family = kernels.first_choice(gpu.device.arch)
    if not family or family.name not in options.contenders:
        return
    cache = Cache(options.cache_dir)
    artifacts.receive(cache)
    if options.frozen or cache.keys(Kind.DECISION):
        return
    with contextlib.suppress(CutlassBackendError):  # the tuner reports the error later, if it has a GEMM to tune
        servers = gemms * kernels.shortlist_length(family.name, options) + 1  # and one for the launcher
        pool.warm_up(Job.headers(family.name, gpu.device.arch), servers, options)
        gpu.start_worker()
        log.debug("started the tuning process early")
