"""Tasks for the tuner, and the parent's side of the fake GPU. As a script, it tunes one task and prints the winner."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

from cutlass_backend import config, serial
from cutlass_backend.autotune import tuner
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Overhead, Task, Variant
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Layout, Output, Workload
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import Device
from cutlass_backend.runtime import cublaslt
from tests.support import fake_gpu

# The kernels that build fastest.
THREE = {"allow_kernels": "_128x(32|64|96)_1x1_pingpong", "split_k": False, "contenders": "lean inductor"}
NO_OVERHEAD = (Overhead(),)


class FakeRace:
    """A contender is its time, or a pair of times: in bursts, and under load."""

    def __init__(self, contenders):
        self._contenders = contenders

    def in_bursts(self, rounds, burst_microseconds):
        return [each[0] if isinstance(each, tuple) else each for each in self._contenders]

    def can_sustain(self, index):
        return isinstance(self._contenders[index], tuple)

    def under_load(self, indices):
        return [self._contenders[index][1] for index in indices]


class FakeGpu(Gpu):
    worker_module = fake_gpu.__name__
    library_microseconds = 50

    def __init__(self):
        self.index, self.device = 0, Device("Fake H100", 90, 132)
        self.uuid, self.bytes_per_microsecond = serial.digest(os.environ["FAKE_GPU"]), 1e6

    def factory(self, binary, workload, order, options):
        return lambda _: fake_gpu.microseconds(serial.plain(binary.spec.tiling))

    def free_memory(self):
        pass

    def rehearse(self, factory):
        factory(Tensors(torch.device("cpu")))

    @contextlib.contextmanager
    def race(self, factories, in_graphs):
        """A factory gives its time, but for cuBLASLt's, which are run. Its second algorithm is the fastest."""
        tensors = Tensors(torch.device("cpu"))
        runs = [factory(tensors) for factory in factories]
        yield FakeRace([self._library_time(run) if callable(run) else run for run in runs])

    def _library_time(self, run):
        run()
        return self.library_microseconds + abs(cublaslt.bindings().calls[-1][1] - 1)


def workload(m=512, n=512, k=256, op="relu", dtype=DType.BF16):
    builder = Builder()
    acc = builder.accumulator(dtype.wide)
    epilogue = builder.finish([builder.apply(op, acc) if op else acc])
    fusion = Fusion(Product(dtype, dtype), (), (Output(dtype),), epilogue)
    return Workload(fusion, (Layout((m, k), (k, 1)), Layout((k, n), (1, k))))


def task(rival=NO_OVERHEAD, dynamic=False, **sizes):
    return Task((Variant("whole", (workload(**sizes),), (Overhead(),)),), rival, dynamic)


def decide(each=None, inductor=500.0, **options):
    """The decision for one task, against an Inductor that takes `inductor` microseconds."""
    each = each or task()
    return tuner.decide({each: lambda size: lambda _: inductor}, config.current(**THREE | options), FakeGpu())[each]


def winner(decision):
    return decision.choices[0].winner if decision.choices else None


def screened():
    path = Path(os.environ["FAKE_GPU"], "screened")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def inject(faults):
    Path(os.environ["FAKE_GPU"], "faults").write_text(json.dumps(faults))


if __name__ == "__main__":
    sys.stdout.write(f"winner {winner(decide())}\n")
