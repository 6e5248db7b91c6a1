"""The lines and the bar that tell how tuning is going."""

import contextvars
import io
import queue
import sys
from pathlib import Path

from cutlass_backend.jit import progress
from cutlass_backend.jit.progress import Progress


def test_a_log_hears_of_waiting_building_and_timing(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(progress, "_say", lines.put)
    monkeypatch.setattr(progress, "_PAUSES", (0.001,))

    def wait_for(text):
        assert any(text in lines.get(timeout=60) for _ in range(100_000))

    def tune():
        state = Progress(shown=True)
        state.announce_tuning(2, "H100")
        wait_for("tuning 2 GEMMs on H100")
        state.is_waiting = True
        wait_for("waiting for another process")
        state.is_waiting = False
        state.count(kernels=3, built=1)
        wait_for("1 of 3 kernels built, 0 of 2 GEMMs timed")
        state.count(built=2, timed=1)
        wait_for("3 of 3 kernels built, 1 of 2 GEMMs timed")
        state.close()
        for _ in range(2):
            progress.conclude(5, 6, Path("/my cache"))
        wait_for("took 5 of 6 GEMMs")

    contextvars.Context().run(tune)
    assert lines.empty()


def test_a_terminal_gets_a_bar_for_timing_too(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    state = Progress(shown=True)
    state.announce_tuning(1, "H100")
    state.count(kernels=1)
    assert "timing" not in sys.stderr.getvalue()
    state.count(built=1)
    contextvars.Context().run(state.close)
    assert "cutlass_backend: timing:  50%" in sys.stderr.getvalue()


def test_a_closed_log_does_not_stop_tuning(monkeypatch):
    state, closed = Progress(shown=True), io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    state.announce_tuning(1, "H100")
    context = contextvars.Context()
    context.run(state.close)
    assert context.run(progress._unreported.get) is not None
