"""AOTInductor packages for CPU tensors, whose kernels are real `lean` ones that run on the emulator."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from cutlass_backend import kernels, serial
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.graph_pass import FusionPass, rules_for
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.jit import toolkit
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import Binary, Device, TileOrder
from cutlass_backend.runtime import dispatch
from cutlass_backend.runtime.program import Choice
from tests.emulator import build

DEVICE = Device("emulator", 90, 4)
_HERE = Path(__file__).parent


def stored(spec, options, image=b"not built"):
    """A binary in the cache. It is its own library, which a package does not need."""
    key = serial.digest(spec, image.hex())
    Cache(options.cache_dir).write(Kind.BINARY, key, image)
    return Binary(spec, key, key)


def best_spec(workload, options, family="lean"):
    geometry = geometry_of(workload)
    return kernels.candidates(family, classify(workload.fusion, geometry), geometry.sizes, DEVICE, options)[0]


def unbuilt(workload, options):
    """The cost model's choice, for a package that is not run."""
    return Choice(geometry_of(workload).sizes, stored(best_spec(workload, options), options))


def emulated(workload, options):
    """The same, built for the emulator, to which a cubin is the path of a library. It splits K if it can."""
    spec = best_spec(workload, options)
    binary = stored(spec, options, bytes(build.kernel(spec, None).path))
    return Choice(geometry_of(workload).sizes, binary, TileOrder(splits=2 if spec.tiling.splits_k else 1))


@contextlib.contextmanager
def tuner(choose=emulated):
    """Our pass takes GEMMs on the CPU, however it was installed, and `choose` tunes each size. Yields the plans."""
    seen = []

    def plan(self, graph, options):
        return plan_graph(graph, options, rules_for(options), any_device=True)

    def decide(self, plans, options):
        seen.extend(plans)
        return [
            Decision(0, choices=tuple(choose(workload, options) for workload in each.task.variants[0].workloads))
            if each.task
            else Decision(reason=each.reason)
            for each in plans
        ]

    headers = ":".join(map(str, [_HERE / "include", *toolkit.find_nvrtc(None).headers.folders]))
    with (
        mock.patch.multiple(FusionPass, plan=plan, decide=decide),
        mock.patch.object(dispatch, "describe_device", lambda index: DEVICE),
        mock.patch.dict(os.environ, CPLUS_INCLUDE_PATH=headers),
    ):
        yield seen


class Generated(BaseException):
    """It stops Inductor before it compiles a wrapper, and holds the source."""


def stop_compiling(graph, source, *_, **__):
    """In place of `AotCodeCompiler.compile`."""
    raise Generated(source)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def driver():
    folders = [f"-I{folder}" for folder in toolkit.find_nvrtc(None).headers.folders]
    source = f'#include "{_HERE / "driver.cpp"}"\n'
    return build._compile(source, "-Wl,--no-as-needed,-soname,libcuda.so.1", build._machine_path(), *folders)


@dataclass(frozen=True)
class Result:
    outcome: object  # the outputs, or the text of an error
    kernels: list[str]
    streams: set[int]
    blocks: list[int]


def run(package, calls, folder):
    """A Result for each call's arguments, from a process that has only torch and the emulated driver."""
    torch.save(calls, folder / "calls.pt")
    command = [sys.executable, "-I", _HERE / "serve.py", driver(), package, folder / "calls.pt", folder / "results.pt"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=folder)
    assert done.returncode == 0, done.stdout
    return [
        Result(outcome, [x[0] for x in launches], {int(x[1]) for x in launches}, [int(x[2]) for x in launches])
        for outcome, launches in torch.load(folder / "results.pt")
    ]


def build_cpp_example(folder, libraries):
    """examples/aoti_run.cpp, built as docs/deployment.md says."""
    root, program = Path(torch.__file__).parent, folder / "aoti_run"
    flags = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed"]
    source = _HERE.parents[2] / "examples/aoti_run.cpp"
    subprocess.run(["g++", source, "-o", program, *flags, *(f"-l{name}" for name in libraries)], check=True)
    return program
