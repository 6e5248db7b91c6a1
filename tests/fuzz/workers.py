"""Runs tasks in other processes, so that a crash or a hang costs one task and not the whole run."""

import contextlib
import multiprocessing
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

_EXIT_SECONDS = 10
_TASKS_EACH = 500  # Dynamo and Inductor keep some memory for each compile, so a process is replaced after this many


@dataclass(frozen=True)
class Crash:
    cause: str


def _serve(connection):
    while task := connection.recv():
        connection.send(task())


class _Worker:
    def __init__(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()
        self.served = 0

    def start(self, task, timeout):
        self.task, self.deadline = task, time.monotonic() + timeout
        self.served += 1
        self.connection.send(task)

    def result(self):
        if not self.connection.poll():
            return Crash("it ran out of time")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            return Crash(f"its process ended with status {self._process.exitcode}")

    def stop(self, patience=0):
        """It has `patience` seconds to end by itself."""
        with contextlib.suppress(ConnectionError):
            self.connection.send(None)
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        self.connection.close()


def results(queue, jobs, timeout):
    """Yields each task with its result, or with a Crash. Tasks are callables in a deque, which may change meanwhile."""
    idle, busy = [], []
    try:
        while queue or busy:
            while queue and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].start(queue.popleft(), timeout)
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in [each for each in busy if each.connection in ready or each.deadline < time.monotonic()]:
                result = worker.result()
                busy.remove(worker)
                if isinstance(result, Crash) or worker.served == _TASKS_EACH:
                    worker.stop(_EXIT_SECONDS)
                else:
                    idle.append(worker)
                yield worker.task, result
    finally:
        for worker in busy:
            worker.stop()
        for worker in idle:
            worker.stop(_EXIT_SECONDS)
