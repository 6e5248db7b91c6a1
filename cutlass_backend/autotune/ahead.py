"""Builds the kernels that tuning would try, ahead of time and with no GPU."""

from collections.abc import Iterable, Iterator

from cutlass_backend.autotune.search import Heat
from cutlass_backend.autotune.task import Sample
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.jit.cache import Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.jit.pool import Build, Pool
from cutlass_backend.kernels.spec import Device
from cutlass_backend.options import Options

SM_COUNT = 132  # of the SXM H100 and the H200


def device_for(arch: int, sm_count: int = SM_COUNT) -> Device:
    return Device(f"sm_{arch}", arch, sm_count)


def build(workloads: Iterable[Workload], options: Options, device: Device) -> Iterator[Build]:
    """Yields each kernel once. With no timings to go by, `collective` gets the tilings that the model ranks first."""
    samples = {}
    for workload in workloads:
        heat = Heat(workload, True, options, device)
        if heat.refusal:
            raise UnsupportedError(f"no kernel can run {heat.sizes}: {heat.refusal}")
        candidates = heat.next_round() + (heat.next_round() if options.max_autotune else [])
        samples.update({Job.kernel(candidate.spec): Sample(candidate.spec, workload) for candidate in candidates})
    with Pool(options) as pool:
        slowest_first = sorted(samples, key=lambda job: -job.gigabytes)
        for job, kernel, library in [(job, pool.submit(job), pool.submit(job.library)) for job in slowest_first]:
            library.result()
            pool.cache.store(Kind.KERNEL, kernel.result().key, samples[job])
            yield kernel.result()
