"""Whether a GEMM with a symbolic M reaches full speed on large calls although its first call was small."""

import contextlib
import functools
import itertools
import tempfile
import threading
import time
from pathlib import Path

import cases
import children
import gpu_lock
import harness
import profiles
import sustained
import torch
from torch._dynamo.utils import counters

_SMALL, _LARGE = 96, 16384
_CASE = cases.dense("gelu(linear(x, w, bias))", _LARGE, 3072, 768)
_PATIENCE_SECONDS = 30  # how long large calls go on, if no kernel of ours shows
_LOOK_SECONDS = 0.5  # between two looks at which kernels run
_TIMEOUT_SECONDS = 120  # for one process
_CALLS = 10  # in a CUDA graph


def _seconds(run):
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Worker:
    def prepare(self):
        self._x, self._w, self._bias = _CASE.arguments().values()

    def measure(self, first_rows):
        with gpu_lock.taking_turns():
            return self._measure(first_rows)

    def _measure(self, first_rows):
        x, w, bias = self._x, self._w, self._bias
        compiled = torch.compile(_CASE.function(), backend="cutlass")
        first = x[:first_rows].clone()
        torch._dynamo.mark_dynamic(first, 0)
        row = {"first_call_seconds": round(_seconds(lambda: compiled(first, w, bias)), 2)}
        graphs = counters["stats"]["unique_graphs"]

        large = functools.partial(compiled, x, w, bias)
        row |= _call_until_ours_runs(large)
        exact = [_CASE.function()(x.double(), w.double(), bias.double())]
        errors = [harness.relative_error([result], exact) for result in (large(), _CASE.function()(x, w, bias))]
        row["error_over_eager"] = round(errors[0] / errors[1], 2)

        # The four processes run at different times, so each is compared with the same bare cuBLAS GEMM.
        runs = {"ours": large, "cublas": functools.partial(_CASE.function(_CASE.bare), x, w, bias)}
        times = sustained.under_load({c: harness.graphed(run, _CALLS) for c, run in runs.items()}, 4, calls=_CALLS)
        return row | {
            "microseconds": times["ours"]["microseconds"],
            "over_cublas": round(times["ours"]["microseconds"] / times["cublas"]["microseconds"], 4),
            "recompiles": counters["stats"]["unique_graphs"] - graphs,
        }


def _call_until_ours_runs(run):
    """Calls `run` until a profile shows a GEMM of ours. Every call is timed, so a stall for tuning shows too."""
    start, seconds = time.perf_counter(), []

    def call():
        seconds.append(_seconds(run))

    while True:
        next_look = time.perf_counter() + _LOOK_SECONDS
        while time.perf_counter() < next_look:
            call()
        calls_before, elapsed = len(seconds), time.perf_counter() - start
        kernels = list(dict.fromkeys(name[:100] for name, _ in profiles.launches(call)))
        # If the backend tuned during the profiled call, the profile holds all its candidates. We then look again.
        is_ours = len(kernels) <= 2 and any(profiles.kind_of(name) == "our_gemms" for name in kernels)
        if is_ours or elapsed > _PATIENCE_SECONDS:
            return {
                "kernels": kernels[:4],
                "ours_seen_after": {"seconds": round(elapsed, 1), "calls": calls_before} if is_ours else None,
                "longest_call_seconds": round(max(seconds), 4),
            }


def _measure_in(worker, first_rows):
    timer = threading.Timer(_TIMEOUT_SECONDS, worker.close)
    timer.start()
    try:
        return worker.call("measure", first_rows)
    finally:
        timer.cancel()
        worker.finish()


def measure():
    """Four processes, one after the other. The two with the same first call share caches, which start empty."""
    row, failures, workers = {}, {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, contextlib.ExitStack() as cleanup:
        for rows, process in itertools.product((_LARGE, _SMALL), ("first", "next")):
            caches = children.cache_variables(Path(scratch, str(rows)))
            worker = workers[rows, process] = children.Child(__file__, Path(scratch, f"{rows}.{process}.log"), caches)
            cleanup.callback(worker.close)
            worker.send("prepare")
        for worker in workers.values():  # they import torch side by side, and are idle before the first is measured
            worker.receive()
        for (rows, process), worker in workers.items():
            name = f"{rows} rows, {process} process"
            try:
                row[name] = _measure_in(worker, rows)
                print(name, row[name], flush=True)
                if not row[name]["error_over_eager"] <= 1.5:
                    failures[name] = "its result is wrong"
            except children.ChildFailure as error:
                failures[name] = str(error)
    if standard := row.get(f"{_LARGE} rows, first process"):
        for each in row.values():
            each["over_large_first"] = round(each["over_cublas"] / standard["over_cublas"], 4)
    return row | ({"failures": failures} if failures else {})


def run(_names, _contenders):
    yield "small first call", measure()


if __name__ == "__main__":
    children.serve(Worker())
