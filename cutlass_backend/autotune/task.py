"""What the tuner is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from cutlass_backend import serial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import Sizes
from cutlass_backend.kernels.spec import Binary, Device, KernelSpec, Walk
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Choice
from cutlass_backend.version import fingerprint

if TYPE_CHECKING:
    from cutlass_backend.autotune.tensors import Tensors

INDUCTOR = "inductor"
MARGIN = 1.01  # a smaller lead is within the noise of a race


@dataclass(frozen=True)
class Surcharge:
    """What a contender costs outside its own kernels: traffic that it leaves to its neighbours, and copies."""

    bytes: int = 0
    launches: int = 0

    def __add__(self, other: "Surcharge") -> "Surcharge":
        return Surcharge(self.bytes + other.bytes, self.launches + other.launches)


@dataclass(frozen=True)
class Variant:
    """One way for us to take a GEMM: how much is fused, and in which layouts."""

    label: str
    workloads: tuple[Workload, ...]  # one for each size that is tuned for
    surcharges: tuple[Surcharge, ...]
    reserve: bool = False  # tuned only if no kernel can run any other variant


@dataclass(frozen=True)
class Task:
    variants: tuple[Variant, ...]  # the preferred one first
    rival: tuple[Surcharge, ...] | None  # Inductor's, for each size; None if it does not compete
    dynamic: bool = False
    cuda_graphs: bool = False  # if so, time on the host does not count

    def key(self, options: Options, device: Device) -> str:
        """The key of its decision. The compiler is no part of it, so that a machine without one finds it too."""
        search = (options.max_autotune, options.contenders, options.max_candidates, options.split_k, options.ranker)
        filters = (options.allow_kernels, options.deny_kernels)
        code = (options.fast_math, options.optimization_level, options.line_info)
        return serial.digest(self, search, filters, code, device, str(torch.__version__), fingerprint())


# Compiles Inductor's code for a task at one of its sizes. The result sets up a run on tensors from the given store.
Baseline = Callable[[int], Callable[["Tensors"], Callable[[], object]]]


@dataclass(frozen=True)
class Trial:
    """One timing, or one failure."""

    contender: str  # a kernel's name, "cublaslt", or INDUCTOR
    variant: str
    sizes: Sizes
    microseconds: float | None = None  # with the surcharge
    final: bool = False  # from the interleaved race, and not from screening
    walk: Walk | None = None
    key: str | None = None  # of the binary
    compile_seconds: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Decision:
    variant: int | None = None  # None: the GEMM stays with Inductor
    reason: str | None = None  # why it stays
    speedup: float | None = None  # of our best over Inductor, at the size where we did best
    choices: tuple[Choice, ...] = ()
    pointwise: Binary | None = None
    trials: tuple[Trial, ...] = ()
    lasting: bool = True  # False if the cause may be gone next time; such a decision is not stored


@dataclass(frozen=True)
class Sample:
    """A kernel with something to run it on: what a standalone program is made from."""

    spec: KernelSpec
    workload: Workload
    walk: Walk = Walk()
