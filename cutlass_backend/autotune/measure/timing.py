"""Times GPU work. A card's clock moves with its load, so only contenders that ran interleaved can be compared."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from cutlass_backend.autotune.task import Run
from cutlass_backend.compat import spin

_CYCLES_PER_MICROSECOND = 2000  # at least the clock rate, so that a pause is never too short
_MAX_REPEATS = 20


def _enqueue(run: Run, repeats: int, pause: float) -> Callable[[], float]:
    """Starts a timing. The GPU first pauses for `pause` microseconds, so that it will not be waiting for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    spin(int(pause * _CYCLES_PER_MICROSECOND))
    start.record()
    for _ in range(repeats):
        run()
    end.record()

    def microseconds() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / repeats

    return microseconds


def race(contenders: Sequence[Run], rounds: int, round_microseconds: float) -> list[float]:
    """Each contender's median time on the GPU, in microseconds."""
    plans = []
    for run in contenders:
        run()
        begin = time.perf_counter()
        timing = _enqueue(run, 1, pause=300)
        host = (time.perf_counter() - begin) * 1e6
        device = timing()
        repeats = max(1, min(round(round_microseconds / device), _MAX_REPEATS))
        plans.append((run, repeats, max(host - device, 0) * repeats + 20))
    timings: list[list[Callable[[], float]]] = [[] for _ in contenders]
    for lap in range(rounds):
        for place in range(len(plans)):
            index = (lap + place) % len(plans)
            timings[index].append(_enqueue(*plans[index]))
    return [statistics.median(timing() for timing in laps) for laps in timings]
