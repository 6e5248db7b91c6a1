"""Tasks for the tuner, and the parent's side of the fake GPU. As a script, it tunes one task and prints the winner."""

import json
import os
import sys
from pathlib import Path

from cutlass_backend import config, serial
from cutlass_backend.autotune import tuner
from cutlass_backend.autotune.gpu import Gpu
from cutlass_backend.autotune.task import Surcharge, Task, Variant
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Layout, Output, Workload
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import Device
from tests.support import fake_gpu

THREE = {"allow_kernels": "_128x(32|64|96)_1x1_pingpong", "contenders": "lean inductor"}  # they build fastest
NO_SURCHARGE = (Surcharge(),)


class FakeGpu(Gpu):
    worker_module = fake_gpu.__name__

    def __init__(self):
        self.index, self.device = 0, Device("Fake H100", 90, 132)
        self.uuid, self.bytes_per_microsecond = serial.digest(os.environ["FAKE_GPU"]), 1e6

    def entrant(self, binary, workload, walk, options):
        return lambda _: fake_gpu.microseconds(serial.plain(binary.spec.tiling))

    def race(self, entrants):
        return [entrant(None) for entrant in entrants]


def workload(m=512, n=512, k=256, op="relu"):
    builder = Builder()
    epilogue = builder.finish([builder.apply(op, builder.accumulator())])
    fusion = Fusion(Product(DType.BF16, DType.BF16), (), (Output(DType.BF16),), epilogue)
    return Workload(fusion, (Layout((m, k), (k, 1)), Layout((k, n), (1, k))))


def task(rival=NO_SURCHARGE, dynamic=False, **sizes):
    return Task((Variant("whole", (workload(**sizes),), (Surcharge(),)),), rival, dynamic)


def decide(each=None, inductor=500.0, **options):
    """The decision for one task, against an Inductor that takes `inductor` microseconds."""
    each = each or task()
    return tuner.decide({each: lambda size: lambda _: inductor}, config.current(**THREE | options), FakeGpu())[each]


def winner(decision):
    return decision.choices[0].binary.spec.name if decision.choices else None


def screened():
    path = Path(os.environ["FAKE_GPU"], "screened")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def inject(faults):
    Path(os.environ["FAKE_GPU"], "faults").write_text(json.dumps(faults))


if __name__ == "__main__":
    sys.stdout.write(f"winner {winner(decide())}\n")
