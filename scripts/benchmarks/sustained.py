"""Times contenders under a load that never lets up, so that the card stays at its power limit, and in short bursts."""

import contextlib
import functools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

_WARM_UP_SECONDS = 0.7
_REST_SECONDS = 0.03  # before a burst
_PAUSE_CYCLES = 200_000  # keeps the GPU from waiting for the host at the start of a burst


class _Mark:
    """A point in the GPU's queue of work. In a rehearsal without a GPU, it is a reading of the host's clock."""

    def __init__(self):
        self._time, self._event = time.perf_counter(), None
        if torch.cuda.is_available():
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def wait(self):
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier):
        self.wait()
        return self._time - earlier._time if self._event is None else earlier._event.elapsed_time(self._event) / 1000


def _repeat(run, count):
    """Returns the mark after the last call."""
    for _ in range(count):
        run()
    return _Mark()


@functools.cache
def _sensors():
    """A function that reads the card's clock and power, or nothing where nvidia-ml-py is missing or fails."""
    try:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    except Exception:
        return dict

    def read():
        readings = {}
        with contextlib.suppress(Exception):
            readings["megahertz"] = pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)
            # The usual reading of power is a mean over a second, which is longer than a turn.
            power = pynvml.nvmlDeviceGetFieldValues(card, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0]
            milliwatts = pynvml.nvmlDeviceGetPowerUsage(card) if power.nvmlReturn else power.value.uiVal
            readings["watts"] = milliwatts / 1000
        return readings

    return read


def _read_at(mark, read):
    mark.wait()
    return read()


def _seconds_for_one(run):
    start = _repeat(run, 2)
    return _repeat(run, 3).seconds_since(start) / 3


def under_load(runs, rounds=6, turn_seconds=0.28, calls=1):
    """Each run's time for one call, where a run makes `calls` of them.

    The runs take turns with no rest, in an order that is reversed from round to round. The first half of a turn lets
    the clock settle, and the second half is timed. "drift" is the time of a turn's last quarter over that of its third:
    it is near 1 if the clock had settled.
    """
    read = _sensors()
    seconds = {name: _seconds_for_one(run) for name, run in runs.items()}
    quarters = {name: max(round(turn_seconds / 4 / each), 1) for name, each in seconds.items()}
    turns = {name: [] for name in runs}
    with ThreadPoolExecutor(1) as reader:  # the host runs ahead of the GPU, so another thread waits to read the sensors
        for name, run in runs.items():
            _repeat(run, math.ceil(_WARM_UP_SECONDS / len(runs) / seconds[name]))
        for lap in range(rounds):
            for name in list(runs)[:: -1 if lap % 2 else 1]:
                start, middle = _repeat(runs[name], 2 * quarters[name]), _repeat(runs[name], quarters[name])
                reading = reader.submit(_read_at, middle, read)
                turns[name].append((start, middle, _repeat(runs[name], quarters[name]), reading))
    return {name: _summary(turns[name], 2 * quarters[name] * calls) for name in runs}


def _summary(turns, calls):
    times = [end.seconds_since(start) / calls * 1e6 for start, _, end, _ in turns]
    drifts = [end.seconds_since(middle) / middle.seconds_since(start) for start, middle, end, _ in turns]
    readings = [reading.result() for *_, reading in turns]
    sensors = [sensor for sensor in readings[0] if all(sensor in each for each in readings)]
    return {
        "microseconds": round(statistics.median(times), 2),
        "turns": [round(each, 2) for each in times],
        "drift": round(statistics.median(drifts), 4),
        **{sensor: round(statistics.median(each[sensor] for each in readings)) for sensor in sensors},
    }


def compare(baseline, candidate):
    """The gain between two results of `under_load`. The spread is the least and greatest speed-up within a round."""
    ratios = [theirs / ours for theirs, ours in zip(baseline["turns"], candidate["turns"], strict=True)]
    return {
        "speedup": round(baseline["microseconds"] / candidate["microseconds"], 4),
        "spread": [round(min(ratios), 4), round(max(ratios), 4)],
        "microseconds_saved": round(baseline["microseconds"] - candidate["microseconds"], 2),
    }


def in_bursts(runs, rounds=9, calls=1):
    """Each run's median microseconds for one of its `calls`, when the card has rested before it."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            _Mark().wait()
            time.sleep(_REST_SECONDS)
            if torch.cuda.is_available():
                torch.cuda._sleep(_PAUSE_CYCLES)
            start = _Mark()
            times[name].append(_repeat(run, 1).seconds_since(start) / calls * 1e6)
    return {name: round(statistics.median(each), 2) for name, each in times.items()}
