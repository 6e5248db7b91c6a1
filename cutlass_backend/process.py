"""Helper processes that answer JSON requests, one at a time.

A helper is a fresh interpreter, so it needs no main guard and works from notebooks and daemons. It leads its own
process group, which is killed as a whole: by us on a timeout, and by the helper itself once we are gone.
"""

import contextlib
import errno
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from cutlass_backend.errors import ChildError, TemporaryFolderError, cause_of
from cutlass_backend.version import PACKAGE

# A folder with fewer free bytes counts as full. Other helpers free a little as they fail.
_LEAST_ROOM = 1 << 20


def temporary_folder_error(cause: str) -> TemporaryFolderError:
    folder = " ".join(filter(None, ["the temporary folder", tempfile.tempdir]))  # None if Python has found none
    return TemporaryFolderError(f"cannot write to {folder} ({cause}); make room there, or set TMPDIR to another folder")


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise temporary_folder_error(error.strerror or cause_of(error)) from error


def _destroy(process: "subprocess.Popen[bytes]", scratch: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of the parent
        return
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), process:
        pass  # leaving the block closes the pipes and reaps the process
    shutil.rmtree(scratch, ignore_errors=True)


class Child:
    """Runs `python -m module`, which must call `serve`. The module's working directory is `scratch`."""

    def __init__(self, module: str, *arguments: str) -> None:
        self.requests = 0
        path = os.pathsep.join([*map(os.path.abspath, sys.path), str(PACKAGE.parent)])
        with contextlib.ExitStack() as on_failure:
            with writing_temporary_files():
                self.scratch = Path(tempfile.mkdtemp(prefix="cutlass_backend_"))
                on_failure.callback(shutil.rmtree, self.scratch, ignore_errors=True)
                stderr = (self.scratch / "stderr").open("wb")
            try:
                with stderr:
                    self._process = subprocess.Popen(
                        [sys.executable, "-m", module, *arguments, str(os.getpid())],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=stderr,
                        cwd=self.scratch,
                        env={**os.environ, "PYTHONPATH": path, "TMPDIR": str(self.scratch)},
                        start_new_session=True,
                    )
            except OSError as error:
                raise ChildError(f"a helper process could not be started: {error}") from error
            on_failure.pop_all()
        self.close = weakref.finalize(self, _destroy, self._process, self.scratch, os.getpid())

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def interrupt(self) -> None:
        """Ends the request that another thread is waiting for."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def ask(self, request: Any, timeout: float) -> Any:
        """The helper's answer. If there is none, the helper is dead afterwards."""
        self.requests += 1
        try:
            return json.loads(self._exchange(json.dumps(request).encode() + b"\n", timeout))
        except BaseException:
            self.close()
            raise

    def _exchange(self, line: bytes, timeout: float) -> bytes:
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # the read below then finds out why
            self._process.stdin.write(line)
            self._process.stdin.flush()
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        deadline, answer = time.monotonic() + timeout, b""
        while not answer.endswith(b"\n"):
            if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise ChildError(f"timed out after {timeout:g} s")
            if not (piece := os.read(self._process.stdout.fileno(), 1 << 16)):
                raise self._cause_of_death()
            answer += piece
        return answer

    def _cause_of_death(self) -> ChildError | TemporaryFolderError:
        status, last_words = self._process.wait(), []
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        with contextlib.suppress(OSError):  # a helper that leaves in order removes its folder
            disk = shutil.disk_usage(self.scratch)
            if disk.total and disk.free < _LEAST_ROOM:  # then it may not even have written its last words
                return temporary_folder_error(os.strerror(errno.ENOSPC))
            last_words = (self.scratch / "stderr").read_text(errors="replace").strip().splitlines()[-1:]
        return ChildError(": ".join([f"the process {how}", *last_words]))


def _destroy_self(scratch: str) -> NoReturn:
    """A shell outside our process group kills the group first, so that nothing writes to the folder as it goes."""
    script = 'kill -KILL -"$1"; command -p rm -rf -- "$2"'
    subprocess.run(["/bin/sh", "-c", script, "sh", str(os.getpgrp()), scratch], cwd="/", start_new_session=True)
    raise SystemExit


def serve(make_handler: Callable[[], Callable[[Any], Any]]) -> NoReturn:
    """The helper's side. Slow imports belong in `make_handler`, which runs once the parent is being watched."""
    parent, scratch = int(sys.argv[-1]), os.getcwd()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        _destroy_self(scratch)

    threading.Thread(target=watch, daemon=True).start()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    try:
        handle = make_handler()
        for line in sys.stdin:
            answer = json.dumps(handle(json.loads(line)))
            with contextlib.suppress(BrokenPipeError):  # the parent is gone, so this was its last request
                print(answer, file=answers, flush=True)
    except BaseException:
        if os.getppid() == parent:  # it will read our last words from the folder, and then remove it
            raise
    _destroy_self(scratch)


class Keeper:
    """Keeps idle helpers for a while, so that a model's next graph finds them warm."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[Child, tuple[tuple[str, ...], threading.Timer]] = {}

    def take(self, *command: str) -> Child:
        """The busiest so far, which is the warmest: a compile server may have no precompiled header yet."""
        with self._lock:
            if idle := [child for child, (kind, _) in reversed(self._idle.items()) if kind == command and child.alive]:
                child = max(idle, key=lambda child: child.requests)
                _, timer = self._idle.pop(child)
                timer.cancel()
                return child
        return Child(*command)

    def give_back(self, child: Child, *command: str) -> None:
        timer = threading.Timer(self._idle_seconds, self._expire, [child])
        timer.daemon = True
        with self._lock:
            self._idle[child] = (command, timer)
        timer.start()

    def _expire(self, child: Child) -> None:
        with self._lock:
            if self._idle.pop(child, None):
                child.close()
