"""The worker process: `python -m cutlass_backend.autotune.measure.worker GPU_UUID PARENT`."""

import sys
from collections.abc import Callable
from typing import Any

from cutlass_backend.process import serve


def _start() -> Callable[[Any], Any]:
    from cutlass_backend.autotune.measure.screening import Screener

    return Screener(sys.argv[1])


if __name__ == "__main__":
    serve(_start)
