"""Times two versions of a graph in turns, with no rest, so that the card stays at its power limit as in real use."""

import statistics
import time

import torch

from cutlass_backend.autotune.task import Run

ROUNDS = 6
TURN_SECONDS = 0.3


class _Mark:
    """A point in the GPU's queue of work, or for a graph on the CPU, a reading of the clock."""

    def __init__(self, on_gpu: bool) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "_Mark") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def _repeat(run: Run, count: int, on_gpu: bool) -> _Mark:
    """Returns the mark after the last run."""
    for _ in range(count):
        run()
    return _Mark(on_gpu)


def _runs_in_half_a_turn(run: Run, on_gpu: bool) -> int:
    start = _repeat(run, 3, on_gpu)  # the first runs tune Triton's kernels and record CUDA graphs
    seconds = _repeat(run, 3, on_gpu).seconds_since(start) / 3
    return max(1, round(TURN_SECONDS / 2 / max(seconds, 1e-6)))


def take_turns(ours: Run, theirs: Run, before_turn: Run, on_gpu: bool) -> tuple[float, float, list[float]]:
    """Our median microseconds for a run, theirs, and the difference in each round.

    The first half of a turn lets the card's clock settle, and the second is timed. The order is reversed from round to
    round. One more round comes first, to warm the card.
    """
    runs = (ours, theirs)
    counts = [_runs_in_half_a_turn(run, on_gpu) for run in runs]
    marks: tuple[list[tuple[_Mark, _Mark]], ...] = ([], [])
    for lap in range(1 + ROUNDS):
        for index in (1, 0) if lap % 2 else (0, 1):
            before_turn()
            middle = _repeat(runs[index], counts[index], on_gpu)
            marks[index].append((middle, _repeat(runs[index], counts[index], on_gpu)))
    our_times, their_times = (
        [end.seconds_since(middle) / count * 1e6 for middle, end in turns[1:]]
        for turns, count in zip(marks, counts, strict=True)
    )
    savings = [their - our for our, their in zip(our_times, their_times, strict=True)]
    return statistics.median(our_times), statistics.median(their_times), savings
