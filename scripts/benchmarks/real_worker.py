"""The process that compiles and measures one model for the `real` suite."""

import collections
import contextlib
import functools
import gc
import operator
import os
import statistics
import time
from pathlib import Path

import children
import harness
import profiles
import real_models
import sustained
import torch
from gpu_lock import GpuLock, load_cuda_libraries, lock_path
from torch._dynamo.utils import counters

_ON_GPU = real_models.DEVICE == "cuda"


def _cpu_ticks():
    """The whole machine's busy and total time so far."""
    user, nice, system, idle, waiting = map(int, Path("/proc/stat").read_text().split()[1:6])
    return user + nice + system, user + nice + system + idle + waiting


@contextlib.contextmanager
def _using(caches):
    """Points every cache at this folder for a while, so that one process can load the code of both contenders."""
    variables = children.cache_variables(Path(caches))
    own = {name: os.environ[name] for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.update(own)


def _compare(got, exact):
    """Relative L2 errors of a step's results, and the list of the errors of each gradient."""
    errors = {"output": harness.relative_error(got[:1], exact[:1])}
    if len(exact) > 1:
        errors["gradients"] = harness.relative_error(got[1:], exact[1:])
    each = [harness.relative_error([a], [b]) for a, b in zip(got[1:], exact[1:], strict=True)]
    return {name: float(f"{error:.4g}") for name, error in errors.items()}, each


class Worker:
    """Its public methods are the stages of a measurement, in their order."""

    def __init__(self):
        self._steps = {}  # for each contender
        self._timed_steps = {}  # the same, under CUDA graphs if the job asks for them

    def build(self, name, cores, quiet_cores, take_lock):
        """`take_lock` is needed once other processes may be timing kernels."""
        os.sched_setaffinity(0, cores)
        self._name, self._lock = name, GpuLock(lock_path(), quiet_cores)
        real_models.import_libraries(name)
        load_cuda_libraries(real_models.DEVICE)
        with self._on_gpu() if take_lock else contextlib.nullcontext():
            torch.manual_seed(0)
            self._job = real_models.BUILDERS[name]()
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _on_gpu(self):
        """Holds the lock, and gives memory back before the next process gets it."""
        with self._lock.held():
            try:
                yield
            finally:
                torch.cuda.empty_cache()

    def _step(self, forward):
        """Returns the output, then the gradients."""
        job = self._job
        job.before()
        with torch.set_grad_enabled(job.training):
            output = forward(*job.inputs)
        if not job.training:
            return [output]
        direction = None
        if output.dim():  # not a loss, so the gradients are those of a fixed random weighting of the output
            generator = torch.Generator(output.device).manual_seed(0)
            direction = torch.randn(output.shape, generator=generator, device=output.device)
        parameters = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, parameters, direction)]

    def compile(self, contender, caches):
        """Times torch.compile and the first step. Of those seconds, "waited" were spent waiting for the GPU's lock."""
        lock, before = self._lock, collections.Counter(counters["inductor"])
        waited, held, ticks = lock.seconds_waited, lock.seconds_held, _cpu_ticks()
        is_ours = harness.COMPILERS.get(contender, {}).get("backend") == "cutlass"
        start = time.perf_counter()
        with _using(caches), lock.around_inductor(), lock.around_our_tuner() if is_ours else contextlib.nullcontext():
            step = functools.partial(self._step, harness.compile_with(contender, self._job.forward))
            step()
        seconds = time.perf_counter() - start
        self._steps[contender] = step
        torch.cuda.empty_cache()
        busy, total = (now - then for now, then in zip(_cpu_ticks(), ticks, strict=True))
        counted = counters["inductor"] - before
        return {
            "seconds": round(seconds, 1),
            "waited": round(lock.seconds_waited - waited, 1),
            "held_gpu": round(lock.seconds_held - held, 1),
            "least_free_gigabytes": round(lock.least_free_bytes / 1e9, 1) if _ON_GPU else None,
            "cpu_load": round(busy / total, 2) if total else None,
            "graphs_from_cache": counted["fxgraph_cache_hit"],
        }

    def report(self, path):
        """Saves our report. Returns its estimated saving, and one line for each group of GEMMs with one outcome."""
        import cutlass_backend

        report = cutlass_backend.report()
        Path(path).write_text(report.to_json())
        saving = getattr(report, "saving", None)
        groups = collections.defaultdict(list)
        for outcome in harness.outcomes():
            place = outcome.pop("place")
            groups[tuple(outcome.items())].append(place)
        gemms = [{"count": len(places), "first": places[0], **dict(outcome)} for outcome, places in groups.items()]
        return {"estimated_microseconds_saved": saving, "gemms": gemms}

    def time(self, baseline, candidate):
        """In turns, so that each contender settles at its own clock. Then step by step, so that both share one."""
        steps = {contender: self._steps[contender] for contender in (baseline, candidate)}
        graphs = self._job.graphs and _ON_GPU
        gc.collect()
        gc.freeze()  # compiling leaves so many objects that a collection during the timing would leave the GPU idle
        with self._on_gpu(), torch._dynamo.config.patch(error_on_recompile=True):
            self._timed_steps = {c: harness.graphed(step, 1) if graphs else step for c, step in steps.items()}
            times = sustained.under_load(self._timed_steps)
            at_one_clock = operator.truediv(*harness.interleaved(self._timed_steps).values()) if _ON_GPU else None
        row = {"time": times, "cuda_graphs": graphs, "speedup_at_one_clock": at_one_clock}
        return row | sustained.compare(*times.values())

    def memory(self):
        """The peak of a step without CUDA graphs, beyond what is held between steps."""
        if not _ON_GPU:
            return {}
        peaks = {}
        with self._on_gpu():
            for contender, step in self._steps.items():
                step()  # cuBLAS allocates its workspace on first use
                torch.cuda.reset_peak_memory_stats()
                resident = torch.cuda.memory_allocated()
                step()
                peaks[contender] = round((torch.cuda.max_memory_allocated() - resident) / 1e6, 1)
        return {"peak_megabytes": peaks, "resident_megabytes": round(resident / 1e6)}

    def profile(self):
        profiles.launches(lambda: None)  # the profiler is slow to start, and needs no lock for that
        launched = {}
        with self._on_gpu():
            for contender, step in (self._steps | self._timed_steps).items():
                step()
                launched[contender] = profiles.launches(step)
        return {"profile": {contender: profiles.summary(each) for contender, each in launched.items()}}

    def errors(self, baseline, candidate):
        """This converts the model to fp32, so it comes last."""
        with self._on_gpu():
            return self._errors(baseline, candidate)

    def _errors(self, baseline, candidate):
        job, results = self._job, {}
        for contender in (baseline, candidate):
            torch.manual_seed(0)  # for the same dropout masks
            results[contender] = self._steps[contender]()
        row = {"difference": _compare(results[candidate], results[baseline])[0]}
        if self._name in real_models.STAND_INS:
            return row

        with torch.no_grad():
            job.widen()
        job.model.float()
        job.inputs = tuple(x.float() if x.is_floating_point() else x for x in job.inputs)
        exact = self._step(job.forward)
        (theirs, their_list), (ours, our_list) = (_compare(result, exact) for result in results.values())
        # A loss is one number, whose error is a matter of luck. So training is judged by its gradients.
        judged = "gradients" if job.training else "output"
        row |= {"error": {baseline: theirs, candidate: ours}, "error_ratio": round(ours[judged] / theirs[judged], 3)}
        if ratios := [a / b for a, b in zip(our_list, their_list, strict=True) if b]:
            spread = {"median": statistics.median(ratios), "worst": max(ratios)}
            row["error_ratio_by_parameter"] = {name: round(ratio, 3) for name, ratio in spread.items()}
        return row


if __name__ == "__main__":
    children.serve(Worker())
