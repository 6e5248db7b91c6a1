"""Tells on standard error how building and tuning are going: with a bar on a terminal, and in a few lines elsewhere."""

import contextlib
import itertools
import shlex
import sys
import threading
import time
from contextvars import ContextVar
from pathlib import Path

from tqdm import tqdm

_PAUSES = (10.0, 20.0, 30.0, 60.0)  # seconds between two lines. The last one repeats

# The seconds of tuning that were announced, and that no closing line has covered yet.
_unreported: ContextVar[float | None] = ContextVar("unreported", default=None)


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed log must not stop the model
        tqdm.write(f"cutlass_backend: {text}\n", file=sys.stderr, end="")  # one write, so that ranks do not interleave


def _gemms(count: int) -> str:
    return f"{count} GEMM{'s' * (count != 1)}"


class Progress:
    """It writes no line until something is really built or tuned."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._start = shown, time.monotonic()
        self._kernels = self._built = self._gemms = self._timed = 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.is_waiting = False  # for another process's lock on the same GEMMs
        self._writer: threading.Thread | None = None
        # disable=None shows it on a terminal only.
        self._bar = tqdm(
            total=0, desc="cutlass_backend: building", unit="step", disable=None if shown else True, leave=False
        )

    def count(self, kernels: int = 0, built: int = 0, timed: int = 0) -> None:
        """Adds kernels to build, kernels that are built, and GEMMs that are timed."""
        with self._lock:
            self._kernels, self._built, self._timed = self._kernels + kernels, self._built + built, self._timed + timed
            self._bar.total, self._bar.n = self._kernels + self._gemms, self._built + self._timed
            is_timing = self._gemms and self._built == self._kernels
            self._bar.set_description_str(f"cutlass_backend: {'timing' if is_timing else 'building'}")

    def announce_tuning(self, gemms: int, gpu: str) -> None:
        self._gemms = gemms
        if self._shown:
            _say(f"tuning {_gemms(gemms)} on {gpu}; later runs will reuse the result")
        self.start_lines()

    def start_lines(self) -> None:
        with self._lock:
            if self._shown and self._bar.disable and not self._writer:
                self._writer = threading.Thread(target=self._write_lines, name="cutlass_backend_progress", daemon=True)
                self._writer.start()

    def _write_lines(self) -> None:
        for pause in itertools.chain(_PAUSES, itertools.repeat(_PAUSES[-1])):
            if self._closed.wait(pause):
                return
            state = f"{self._built} of {self._kernels} kernels built"
            if self.is_waiting:
                state = "waiting for another process that tunes the same GEMMs"
            elif self._gemms:
                state += f", {self._timed} of {_gemms(self._gemms)} timed"
            _say(f"after {time.monotonic() - self._start:.0f} s, {state}")

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._bar.close()
        if self._writer:
            self._writer.join()
        if self._shown and self._gemms:
            _unreported.set((_unreported.get() or 0) + time.monotonic() - self._start)


def conclude(taken: int, seen: int, cache_dir: Path) -> None:
    """The closing line for a graph, if any tuning was announced for it."""
    if (seconds := _unreported.get()) is not None:
        _unreported.set(None)
        command = f"cutlass-backend explain --cache-dir {shlex.quote(str(cache_dir))}"
        _say(f"took {taken} of {_gemms(seen)}, tuned in {seconds:.1f} s. For the report, run: {command}")
