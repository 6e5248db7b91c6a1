"""Times contenders against each other, in bursts or under sustained load."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cutlass_backend.autotune.task import Run
from cutlass_backend.compat import spin

_CYCLES_PER_MICROSECOND = 2000  # at least the clock rate, so that a pause is never too short
_MAX_REPEATS = 20
_LONG_CALL = 4  # bursts: one timing of such a call is an average already, so half of the rounds will do

# An H200's clock follows a change of load within about 70 ms. A turn waits for that, and is then timed in slices.
_SETTLING_MICROSECONDS, _SLICES, _SLICE_MICROSECONDS = 70_000, 5, 6000

_HOST_SHARE = 0.8  # of a call's time on the GPU: if launching it takes longer, the GPU rests between calls
_LONGEST_CALL_MICROSECONDS = 100_000


class _Pace(NamedTuple):
    """The microseconds of one call."""

    on_host: float
    on_gpu: float


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _enqueue(run: Run, repeats: int, pause: float = 0) -> Callable[[], float]:
    """Starts a timing. The GPU first pauses for `pause` microseconds, so that it will not be waiting for the host."""
    if pause:
        spin(int(pause * _CYCLES_PER_MICROSECOND))
    start = _mark()
    for _ in range(repeats):
        run()
    end = _mark()

    def microseconds() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / repeats

    return microseconds


def captured(run: Run, calls: int) -> Run:
    """Replays so many calls as one CUDA graph. The current stream must not be the default one."""
    run()  # a library sets itself up for the stream
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # the user's other threads may go on using the GPU
    try:
        for _ in range(calls):
            run()
    finally:
        graph.capture_end()
    return graph.replay


class Race:
    """All times are in microseconds. A card's clock moves with its load, so they compare only within one method."""

    def __init__(self, contenders: Sequence[Run], calls: int = 1) -> None:
        """Each contender makes `calls` calls when it runs, and its times are those of one."""
        self._runs, self._calls, started = contenders, calls, []
        for run in contenders:
            run()
            begin = time.perf_counter()
            timing = _enqueue(run, 1, pause=300)
            started.append(((time.perf_counter() - begin) * 1e6, timing))
        self._paces = [_Pace(on_host, timing()) for on_host, timing in started]

    def in_bursts(self, rounds: int, burst_microseconds: float) -> list[float]:
        """Each contender's median time. They alternate so quickly that all run at the same clock."""
        if min(pace.on_gpu for pace in self._paces) > _LONG_CALL * burst_microseconds:
            rounds //= 2
        if rounds <= 1:  # measuring the paces was one round
            return [pace.on_gpu / self._calls for pace in self._paces]
        bursts = []
        for run, pace in zip(self._runs, self._paces, strict=True):
            repeats = max(1, min(round(burst_microseconds / pace.on_gpu), _MAX_REPEATS))
            bursts.append((run, repeats, max(pace.on_host - pace.on_gpu, 0) * repeats + 20))
        timings: list[list[Callable[[], float]]] = [[] for _ in bursts]
        for lap in range(rounds):
            for place in range(len(bursts)):
                index = (lap + place) % len(bursts)
                timings[index].append(_enqueue(*bursts[index]))
        return [*map(self._median, timings)]

    def _median(self, timings: Sequence[Callable[[], float]]) -> float:
        return statistics.median(timing() for timing in timings) / self._calls

    def can_sustain(self, index: int) -> bool:
        """Whether the host can keep the GPU busy with this contender, and a turn has room for it."""
        run, on_gpu = self._runs[index], self._paces[index].on_gpu
        if on_gpu > _LONGEST_CALL_MICROSECONDS:
            return False
        on_host = math.inf
        for _ in range(4):
            begin = time.perf_counter()
            run()
            on_host = min(on_host, (time.perf_counter() - begin) * 1e6)
        return on_host <= on_gpu * _HOST_SHARE

    def under_load(self, indices: Sequence[int]) -> list[float]:
        """One round: these contenders' times, each at the clock that its own power draw allows.

        The card should still be busy when it starts.
        """
        turns = [self._turn(index) for index in indices]
        return [*map(self._median, turns)]

    def _turn(self, index: int) -> list[Callable[[], float]]:
        run, on_gpu = self._runs[index], self._paces[index].on_gpu
        _enqueue(run, math.ceil(_SETTLING_MICROSECONDS / on_gpu))
        return [_enqueue(run, math.ceil(_SLICE_MICROSECONDS / on_gpu)) for _ in range(_SLICES)]
