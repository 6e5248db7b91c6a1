"""The tuner's input, a `Task`, and its output, a `Decision`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from cutlass_backend import serial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import Sizes
from cutlass_backend.kernels.spec import Binary, Device, KernelSpec, TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Choice
from cutlass_backend.version import __version__, fingerprint

if TYPE_CHECKING:
    from cutlass_backend.autotune.measure.tensors import Tensors

INDUCTOR = "inductor"
MARGIN = 1.01  # the least speedup for which we replace Inductor's code

# The options that change which kernels are tried, or their code.
_STEERING = (
    *("max_autotune", "contenders", "max_candidates", "split_k", "ranker", "allow_kernels", "deny_kernels"),
    *("fast_math", "optimization_level", "line_info"),
)


@dataclass(frozen=True)
class Fact:
    """One thing that a decision depends on, as a user would name it."""

    name: str
    value: str


def conditions(options: Options, device: Device) -> list[Fact]:
    """All that a decision depends on apart from its task."""
    return [
        Fact("GPU", f"{device.name} (sm_{device.arch}, {device.sm_count} SMs)"),
        Fact("torch", str(torch.__version__)),
        Fact("cutlass_backend", f"{__version__} with source {fingerprint()}"),
        *(Fact(name, repr(getattr(options, name))) for name in _STEERING),
    ]


@dataclass(frozen=True)
class Overhead:
    """The work that a contender adds to the rest of the graph. It is estimated, not timed."""

    bytes: int = 0
    launches: float = 0
    random_numbers: int = 0

    def __add__(self, other: "Overhead") -> "Overhead":
        return Overhead(
            self.bytes + other.bytes, self.launches + other.launches, self.random_numbers + other.random_numbers
        )


@dataclass(frozen=True)
class Variant:
    """One way to run a GEMM on our kernels: which ops are fused into it, and which layouts its tensors have."""

    label: str
    workloads: tuple[Workload, ...]  # one for each size that is tuned for
    overheads: tuple[Overhead, ...]  # likewise
    backup: bool = False  # if so, it is tuned only when no kernel can run any other variant


@dataclass(frozen=True)
class Task:
    """One launch to tune. Identical layers of a model give equal tasks, and are tuned once."""

    variants: tuple[Variant, ...]  # the preferred one first
    rival: tuple[Overhead, ...] | None  # the overhead of Inductor's code at each size; None if it does not compete
    dynamic: bool = False  # whether calls may have sizes other than those tuned for
    cuda_graphs: bool = False  # if so, time on the host does not count

    def key(self, options: Options, device: Device) -> str:
        """The cache key of its decision. It leaves out the compiler, so that a machine without one can compute it."""
        return serial.digest(self, conditions(options, device))


# Launches a contender once, on tensors that are already bound to it.
Run = Callable[[], object]

# Binds a contender to tensors from the given store.
RunFactory = Callable[["Tensors"], Run]

# Compiles Inductor's code for a task, given the index of one of the task's sizes.
Baseline = Callable[[int], RunFactory]


@dataclass(frozen=True)
class Trial:
    """One timing, or one failure."""

    contender: str  # a kernel's name, "cublaslt", or INDUCTOR
    variant: str
    sizes: Sizes
    microseconds: float | None = None  # including the variant's overhead
    final: bool = False  # whether the time decided the race, or only chose who went on
    walk: TileOrder | None = None  # reports and logs know the tile order by this name
    key: str | None = None  # of the binary
    compile_seconds: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Decision:
    """How a task is to be run, with the measurements behind that."""

    variant: int | None = None  # an index into the task's variants, or None if the GEMM stays with Inductor
    reason: str | None = None  # why it stays
    speedup: float | None = None  # of our best over Inductor, at the size where we did best
    choices: tuple[Choice, ...] = ()  # one for each size
    pointwise: Binary | None = None  # the epilogue alone, for dynamic sizes that go to cuBLAS
    trials: tuple[Trial, ...] = ()
    # False after a failure that may not recur, such as running out of memory. The task is then tuned again next time.
    cacheable: bool = field(default=True, metadata=serial.stored_as("lasting"))
    key: str | None = None  # in the cache; None if it is not stored
    facts: tuple[Fact, ...] = ()  # what the key was made from, to tell a user why another task has a different one


@dataclass(frozen=True)
class Sample:
    """A kernel and a workload to run it on, from which a standalone program can be generated."""

    spec: KernelSpec
    workload: Workload
    order: TileOrder = field(default=TileOrder(), metadata=serial.stored_as("walk"))
