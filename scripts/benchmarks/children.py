"""A process with caches of its own, in which a suite calls the methods of one object."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback

_ANSWER = "answer: "
_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUTLASS_BACKEND_CACHE_DIR": "ours",
    "CUDA_CACHE_PATH": "cuda",
}


def cache_variables(folder):
    """The environment variables that put every cache into `folder`."""
    return {variable: str(folder / name) for variable, name in _CACHES.items()}


class ChildFailure(Exception):
    """A method raised an exception, or the process ended."""


class Child:
    """Runs `script`, which must call `serve`. All that it prints goes to the file `log`."""

    def __init__(self, script, log, variables):
        self._log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | variables,
                text=True,
                start_new_session=True,
            )

    def send(self, method, *arguments):
        """Starts a call. `receive` gives the results in the order of the calls."""
        with contextlib.suppress(BrokenPipeError):  # `receive` then says how the process ended
            print(json.dumps([method, arguments], default=str), file=self._process.stdin, flush=True)

    def receive(self):
        # While it imports its modules, the child can still print here.
        if not (line := next((line for line in self._process.stdout if line.startswith(_ANSWER)), None)):
            last_words = self._log.read_text(errors="replace")[-400:]
            raise ChildFailure(f"its process ended with status {self._process.wait()}: {last_words}")
        answer = json.loads(line.removeprefix(_ANSWER))
        if "error" in answer:
            raise ChildFailure(answer["error"])
        return answer["result"]

    def call(self, method, *arguments):
        self.send(method, *arguments)
        return self.receive()

    def finish(self, seconds=10):
        """Lets the process exit as a program normally does, so that it can still save what it has learnt."""
        with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(seconds)
        self.close()

    def close(self):
        """Kills the process, and the compile workers that it started."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def serve(target):
    """The child's side: answers calls of the target's methods until the parent closes the pipe."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"result": getattr(target, method)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"[:400]}
        print(_ANSWER + json.dumps(answer, default=str), file=answers, flush=True)
