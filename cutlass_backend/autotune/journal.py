"""The autotuning log: JSON Lines, one timing or failure a line."""

import datetime
import json
import re
from pathlib import Path

from cutlass_backend import serial
from cutlass_backend.autotune.task import Decision, Task
from cutlass_backend.errors import warn_once
from cutlass_backend.kernels.spec import Device

FORMAT = 1


def _holds_something_else(path: Path) -> bool:
    """Whether the file has content that is not an autotuning log. A stream such as /dev/stderr may hold anything."""
    if not path.is_file() or re.fullmatch(r"/dev/std\w+|/(dev|proc/\w+)/fd/\d+", str(path)):
        return False
    with open(path, "rb") as file:
        start = file.read(64)
    return bool(start.strip()) and not re.match(rb'\s*\{"format": ?\d+, ?"time":', start)


def append(path: Path, task: Task, decision: Decision, device: Device) -> None:
    fusions = {variant.label: variant.workloads[0].fusion for variant in task.variants}
    lines = []
    for trial in decision.trials:
        fusion = fusions.get(trial.variant, task.variants[0].workloads[0].fusion)
        fields = serial.plain(trial)
        problem = {**fields.pop("sizes"), "dtype": str(fusion.product), "epilogue": str(fusion.epilogue)}
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        line = {"format": FORMAT, "time": now, "gpu": device.name, "arch": f"sm_{device.arch}", "problem": problem}
        lines.append(json.dumps(line | fields) + "\n")
    try:
        if _holds_something_else(path):
            return warn_once(f"{path} is not an autotuning log, so nothing is added to it; set autotune_log to another")
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab", buffering=0) as file:  # one write, so that ranks that share the log do not interleave
            file.write("".join(lines).encode())
    except OSError as error:
        warn_once(f"cannot write the autotuning log {path}: {error.strerror}")
