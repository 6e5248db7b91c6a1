"""Builds the kernels that tuning would try, ahead of time and with no GPU."""

from collections.abc import Iterable, Iterator

from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.task import Sample
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.jit.cache import Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.jit.pool import Build, Pool
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import Device
from cutlass_backend.options import Options

SM_COUNT = 132  # of the SXM H100 and the H200


def device_for(arch: int, sm_count: int = SM_COUNT) -> Device:
    return Device(f"sm_{arch}", arch, sm_count)


def build(workloads: Iterable[Workload], options: Options, device: Device) -> Iterator[Build]:
    """Yields each kernel once. With no timings to go by, a second family gets the tilings that it ranks first."""
    searches = [WorkloadSearch(workload, True, options, device) for workload in workloads]
    refusals = [f"no kernel can run {search.sizes}: {search.refusal}" for search in searches if search.refusal]
    if searches and len(refusals) == len(searches):
        raise UnsupportedError(refusals[0])
    for refusal in refusals:  # no error: a report also has variants that only cuBLASLt or another card can run
        log.info("%s", refusal)
    samples = {}
    for search in searches:
        candidates = search.next_round()
        if options.max_autotune:
            candidates += [each for each in search.next_round() if not FAMILIES[each.spec.family].last_resort]
        samples.update({candidate.spec: Sample(candidate.spec, search.workload) for candidate in candidates})
    with Pool(options) as pool:
        slowest_first = sorted(samples, key=lambda spec: -Job.kernel(spec).gigabytes)
        for spec, kernel in [(spec, pool.start(spec)) for spec in slowest_first]:
            pool.cache.store(Kind.KERNEL, pool.binary(spec).key, samples[spec])
            yield kernel.result()
