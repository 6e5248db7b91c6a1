"""Real models beside default Inductor: step time under sustained load, error, memory, compile time and a profile.

Each model has a thread here, which leads its processes through these stages. All models go through them side by side,
and a lock lets one process at a time use the GPU.

1. Two processes build the model, one for each contender.
2. The baseline compiles all models with empty caches. Then the candidate does, so both meet the same competition.
3. Two new processes compile it from the filled caches. The candidate's then loads the baseline's code too.
4. Once all models have compiled, that process times both contenders.
5. Once all models are timed, it takes a profile, and compares both with an fp32 run.
"""

import contextlib
import importlib
import math
import os
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path

import children
import gpu_lock
import real_models
import real_table

_WORKER = Path(__file__).with_name("real_worker.py")

# Rough costs of the last stages. A run that is short of time skips warm starts, and stops waiting for slow models.
_WARM_START_SECONDS = 50
_TIMING_SECONDS, _INSPECTION_SECONDS = 5, 3  # for each model


class Gate:
    """Holds models back until all of them have arrived, or until the time `latest`."""

    def __init__(self, names, latest):
        self._missing, self._latest, self._changed = set(names), latest, threading.Condition()

    def arrive(self, name):
        with self._changed:
            self._missing.discard(name)
            self._changed.notify_all()

    def wait(self, name):
        """Returns whether all have arrived."""
        self.arrive(name)
        with self._changed:
            return self._changed.wait_for(lambda: not self._missing, self._latest - time.monotonic())


class Suite:
    def __init__(self, names, contenders, scratch, caches, seconds, reuse, warm):
        self.rows = {name: {} for name in names}
        self.files = scratch / "files"  # our reports, and the output of each process
        self.files.mkdir()
        self._baseline, self._candidate = self._contenders = contenders
        self._caches, self._reuse, self._warm = caches, reuse, warm
        self._updates, self._children, self._stages = queue.SimpleQueue(), [], dict.fromkeys(names, "build")

        is_crowded = len(names) > 2
        self._cores, self._quiet_cores = gpu_lock.split_cores() if is_crowded else ([*os.sched_getaffinity(0)], [])
        # A model is not always compiling kernels, so it gets three times its share of the cores.
        self._threads = min(len(self._cores), math.ceil(3 * len(self._cores) / len(names)))

        self._start = time.monotonic()
        self._deadline = self._start + seconds
        last_inspection = self._deadline - _INSPECTION_SECONDS * len(names)
        last_timing = last_inspection - _TIMING_SECONDS * len(names)
        self._last_warm_start = last_timing - _WARM_START_SECONDS
        self._built = Gate(names, self._start + 0.2 * seconds)
        self._baseline_compiled = Gate(names, self._start + 0.35 * seconds)
        self._compiled, self._timed = Gate(names, last_timing), Gate(names, last_inspection)

    def updates(self):
        """Yields a model's name with the parts of its row that have changed, until all are done or time is up."""
        for name in self.rows:
            threading.Thread(target=self._lead, args=[name], daemon=True).start()
        try:
            # Python writes Inductor's bytecode now if it is missing. Otherwise the baseline alone would pay for that.
            importlib.import_module("torch._inductor.compile_fx")
            unfinished = set(self.rows)
            with contextlib.suppress(queue.Empty):
                while unfinished:
                    name, part = self._updates.get(timeout=max(self._deadline - time.monotonic(), 0))
                    if part is None:
                        unfinished.remove(name)
                    else:
                        yield name, self._merge(name, part)
            for name in sorted(unfinished):
                yield name, self._merge(name, {"failures": {self._stages[name]: "time ran out"}})
        finally:
            self._deadline = 0  # so that no thread starts another process
            for _, child in self._children:
                child.close()

    def _merge(self, name, part):
        row = self.rows[name]
        for key, value in part.items():
            row[key] = row.get(key, {}) | value if isinstance(value, dict) else value
        return {key: row[key] for key in part}

    def _record(self, name, part):
        finished = {self._stages[name]: round(time.monotonic() - self._start)}
        self._updates.put((name, part | {"finished_at": finished}))

    @contextlib.contextmanager
    def _stage(self, name, stage, needed=True):
        """Records a failure. If later stages need this one, the failure also ends the model's measurement."""
        self._stages[name] = stage
        try:
            yield
        except Exception as error:
            self._record(name, {"failures": {stage: str(error) or repr(error)}})
            if needed:
                raise

    def _lead(self, name):
        """Takes one model through all stages. However that ends, no other model is left waiting for it."""
        try:
            with contextlib.suppress(children.ChildFailure):  # its stage has recorded it
                worker = self._compile(name) if name in real_models.REAL_MODELS else self._compile_stand_in(name)
                self._measure(name, worker)
        finally:
            for owner, child in self._children:
                if owner == name:
                    child.close()
            for gate in (self._built, self._baseline_compiled, self._compiled, self._timed):
                gate.arrive(name)
            self._updates.put((name, None))

    def _cache(self, name, contender):
        return self._caches / contender / name

    def _start_workers(self, name, contenders, take_lock):
        """A process for each contender, with the model built."""
        if time.monotonic() > self._deadline:
            raise children.ChildFailure("time ran out")
        threads = dict.fromkeys(
            ["TORCHINDUCTOR_COMPILE_THREADS", "CUTLASS_BACKEND_COMPILE_THREADS"], str(self._threads)
        )
        workers = {}
        for contender in contenders:
            variables = threads | children.cache_variables(self._cache(name, contender))
            workers[contender] = children.Child(_WORKER, self.files / f"{name}.{contender}.log", variables)
            self._children.append((name, workers[contender]))
            workers[contender].send("build", name, self._cores, self._quiet_cores, take_lock)
        for worker in workers.values():
            worker.receive()
        return workers

    def _compile_in(self, worker, name, contender):
        return worker.call("compile", contender, self._cache(name, contender))

    def _compile(self, name):
        """Returns a worker in which both contenders are compiled."""
        worker = self._compile_first(name)
        if self._warm and time.monotonic() < self._last_warm_start:
            worker.close()
            worker = self._compile_warm(name)
        with self._stage(name, "load baseline"):
            self._record(name, {"baseline_load": self._compile_in(worker, name, self._baseline)})
        return worker

    def _compile_first(self, name):
        """Compiles each contender with empty caches, unless its caches are reused. Returns the candidate's worker."""
        baseline, candidate = self._contenders
        cold = [contender for contender in self._contenders if contender not in self._reuse]
        with self._stage(name, "build"):
            for contender in cold:
                shutil.rmtree(self._cache(name, contender), ignore_errors=True)
            workers = self._start_workers(name, self._contenders if baseline in cold else [candidate], take_lock=False)
            self._record(name, {"compile_threads": self._threads})
        self._built.wait(name)

        if baseline in cold:
            with self._stage(name, f"compile {baseline}"):
                self._record(name, {"cold": {baseline: self._compile_in(workers[baseline], name, baseline)}})
            workers[baseline].close()
        self._baseline_compiled.wait(name)

        with self._stage(name, f"compile {candidate}"):
            figures = self._compile_in(workers[candidate], name, candidate)
            self._record(name, {"cold" if candidate in cold else "reused": {candidate: figures}})
        self._report(name, workers[candidate])
        return workers[candidate]

    def _report(self, name, worker):
        with self._stage(name, "report", needed=False):
            self._record(name, worker.call("report", self.files / f"{name}.report.json"))

    def _compile_warm(self, name):
        with self._stage(name, "warm start"):
            workers = self._start_workers(name, self._contenders, take_lock=True)
            for contender, worker in workers.items():
                worker.send("compile", contender, self._cache(name, contender))
            self._record(name, {"warm": {contender: worker.receive() for contender, worker in workers.items()}})
        workers[self._baseline].close()
        return workers[self._candidate]

    def _compile_stand_in(self, name):
        """Only the error of a stand-in is wanted, so one process compiles both contenders."""
        with self._stage(name, "build"):
            worker = self._start_workers(name, [self._baseline], take_lock=False)[self._baseline]
        for gate, contender in zip((self._built, self._baseline_compiled), self._contenders, strict=True):
            gate.wait(name)
            with self._stage(name, f"compile {contender}"):
                self._compile_in(worker, name, contender)
        self._report(name, worker)
        return worker

    def _measure(self, name, worker):
        def measure(method, *arguments, **more):
            with self._stage(name, method, needed=False):
                self._record(name, worker.call(method, *arguments) | more)

        is_timed = name in real_models.REAL_MODELS
        all_compiled = self._compiled.wait(name)
        if is_timed:
            measure("time", *self._contenders, timed_while_others_compiled=not all_compiled)
            measure("memory")
        self._timed.wait(name)
        if is_timed:
            measure("profile")
        measure("errors", *self._contenders)


def run(names, contenders, keep=None, reuse=(), warm=True, seconds=1800, archive=None):
    """`archive` is the zip file for our reports and the processes' output."""
    if unknown := set(names) - set(real_models.REAL_MODELS):
        raise SystemExit(f"{', '.join(unknown)}: the models are {', '.join(real_models.REAL_MODELS)}")
    if len(set(contenders)) != 2 or "cublaslt" in contenders:
        raise SystemExit("real compares two ways to compile: name the baseline first")
    if reuse and not (keep and set(reuse) <= set(contenders)):
        raise SystemExit("--reuse names contenders whose caches an earlier run has left in the folder of --keep")
    names = list(dict.fromkeys(names or real_models.REAL_MODELS))
    names += [real_models.STAND_INS[name] for name in names if name in real_models.STAND_INS]
    contenders = list(dict.fromkeys(contenders))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = keep.absolute() if keep else Path(scratch, "caches")
        suite = Suite(names, contenders, Path(scratch), caches, seconds, reuse, warm)

        def save_files():
            if archive:
                shutil.make_archive(str(archive.with_suffix("")), "zip", suite.files)

        for name, part in suite.updates():
            yield name, part
            if "gemms" in part or "failures" in part:
                save_files()
        save_files()
        print(real_table.text(suite.rows, *contenders), flush=True)
