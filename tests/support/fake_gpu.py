"""A stand-in for the GPU, so that the real tuner, worker protocol, compilers and cache run on a machine without one.

As a module it is the worker. A kernel's "time" is its tile's area. In the folder that $FAKE_GPU names, the worker
appends what it screens to `screened`, and reads from `faults` what to do to kernels whose names contain a key.
With $FAKE_GPU_START_FAILURE set, it answers with that failure when it is asked to get ready.
"""

import json
import os
import signal
import time
from pathlib import Path

from cutlass_backend.process import serve


def microseconds(tiling):
    return 100 + tiling["tile_m"] * tiling["tile_n"] / 1000 + tiling["cluster_n"] / 10


def handle(request):
    if request is None:
        return {"failure": os.environ.get("FAKE_GPU_START_FAILURE")}
    folder, spec = Path(os.environ["FAKE_GPU"]), request["binary"]["spec"]
    name = "{family} {tile_m}x{tile_n}_{cluster_m}x{cluster_n}".format(family=spec["family"], **spec["tiling"])
    name += "".join(f" {node['op']}" for node in spec["problem"]["epilogue"]["nodes"])
    with open(folder / "screened", "a") as log:
        print(json.dumps({"name": name, "pid": os.getpid(), "start": time.time()}), file=log)
    faults = json.loads((folder / "faults").read_text()) if (folder / "faults").exists() else {}
    for fault in (fault for key, fault in faults.items() if key in name):
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            time.sleep(1000)
        return {"failure": fault, "out_of_memory": fault == "out of memory", "unloadable": "loaded" in fault}
    busy = os.open(folder / "busy", os.O_CREAT | os.O_EXCL)  # fails if another worker is timing
    time.sleep(0.05)
    os.close(busy)
    (folder / "busy").unlink()
    return {"microseconds": [microseconds(spec["tiling"]) + i for i in range(len(request["orders"]))]}


if __name__ == "__main__":
    serve(lambda: handle)
