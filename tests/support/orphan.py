"""A helper process that kills its parent in the middle of a request, and then does what the request says."""

import os
import signal
import subprocess
import sys
import time

from cutlass_backend.process import serve

KEEP_WRITING = "i=0; while :; do i=$((i + 1)); : > $i; done"


def _handle(request):
    parent = int(sys.argv[-1])
    if request == "write":
        for _ in range(3):
            subprocess.Popen(["sh", "-c", KEEP_WRITING])
    os.kill(parent, signal.SIGKILL)
    while os.getppid() == parent:
        time.sleep(0.001)
    if request == "raise":
        raise RuntimeError
    if request != "answer":
        time.sleep(1000)


if __name__ == "__main__":
    serve(lambda: _handle)
