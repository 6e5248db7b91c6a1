"""Turns a kernel into a source file and an executable that need neither Python nor torch."""

import math
import shlex
from collections.abc import Collection
from pathlib import Path

from cutlass_backend import serial
from cutlass_backend.autotune.task import Sample
from cutlass_backend.codegen.render import flatten, render_template
from cutlass_backend.errors import CacheError, ToolchainError
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.job import Job, Target
from cutlass_backend.jit.pool import Pool


def source(sample: Sample) -> str:
    """One file, which includes only CUTLASS's and CUDA's headers."""
    job, geometry = Job.kernel(sample.spec), geometry_of(sample.workload)
    text = render_template(
        "standalone.cu.j2",
        name=sample.spec.name,
        kernel=job.source,
        has_manifest=job.target is Target.CUBIN,
        code=job.code,
        problem=sample.spec.problem,
        product=sample.spec.problem.product,
        sizes=geometry.whole or geometry.sizes,
        extents=geometry.extents,
        order=sample.order,
        head=math.lcm(*sample.spec.problem.head_widths),
    )
    return flatten(text)


def _job(sample: Sample) -> Job:
    return Job.executable(sample.spec, source(sample))


def _write_source(sample: Sample, cache: Cache) -> Path:
    path = cache.root / "standalone" / f"{sample.spec.name}-{serial.digest(sample)[:8]}.cu"
    cache.write_file(path, source(sample).encode())
    return path


def generate(samples: Collection[Sample], pool: Pool) -> list[Path]:
    """Writes both files for each sample into the cache, and returns the executables' paths."""
    paths = []
    for sample, build in [(sample, pool.submit(_job(sample))) for sample in samples]:
        paths.append(_write_source(sample, pool.cache).with_suffix(""))
        if (content := pool.cache.read(Kind.BINARY, build.result().key)) is None:
            raise CacheError(f"the executable for {sample.spec.name} vanished from the cache")
        pool.cache.write_file(paths[-1], content, executable=True)
    return paths


def leave_reproducer(sample: Sample, pool: Pool) -> str:
    """Writes the source of a failed candidate, and returns the shell command that builds and runs it."""
    path = _write_source(sample, pool.cache)
    program = str(path.with_suffix(""))
    try:
        request = _job(sample).request(pool.toolchain, pool.options)
    except ToolchainError as error:
        return f"build {shlex.quote(str(path))} with nvcc ({error})"
    command = [*request["command"], *request["link"], str(path), "-o", program]
    return f"{shlex.join(command)} && {shlex.quote(program)}"
