"""How to compute a problem: the values that name one kernel, and the interface of a kernel family."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import Problem, Sizes


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # compute capability, such as 90
    sm_count: int


class Schedule(enum.Enum):
    PING_PONG = "pingpong"  # two consumer warpgroups, each with a tile of its own
    COOPERATIVE = "cooperative"  # the consumer warpgroups share a tile's rows
    MULTISTAGE = "multistage"  # no warp specialisation


@dataclass(frozen=True)
class Tiling:
    """A gated tile's width counts the columns of both products."""

    schedule: Schedule
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits_k: bool = False  # whether the kernel can take a Walk that divides K

    def __str__(self) -> str:
        shape = f"{self.tile_m}x{self.tile_n}_{self.cluster_m}x{self.cluster_n}"
        return f"{shape}_{self.schedule.value}" + "_splitk" * self.splits_k

    @property
    def ping_pong(self) -> bool:
        return self.schedule is Schedule.PING_PONG

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        """How many of a cluster's tiles cover M, and N."""
        return math.ceil(sizes.m / (self.tile_m * self.cluster_m)), math.ceil(sizes.n / (self.tile_n * self.cluster_n))


STREAM_K = 0


@dataclass(frozen=True)
class Walk:
    """How tiles are shared out, and in which order. It is a run-time argument, and costs no build."""

    swizzle: int = 1
    along_n: bool = False
    splits: int = 1  # the pieces into which each tile of the last wave is cut along K, or STREAM_K

    def __str__(self) -> str:
        division = {STREAM_K: ", stream-K", 1: ""}.get(self.splits, f", split-K {self.splits}")
        return f"swizzle {self.swizzle} along {'N' if self.along_n else 'M'}{division}"


@dataclass(frozen=True)
class KernelSpec:
    """All that a kernel's source and binary depend on."""

    family: str
    problem: Problem
    tiling: Tiling | None  # the pointwise kernel has none
    fast_math: bool
    arch: int = 90

    @property
    def name(self) -> str:
        """The kernel's symbol, which profilers show."""
        problem, product = self.problem, self.problem.product
        parts = ["cutlass_backend", self.family, str(product)]
        if self.tiling:
            parts += ["nt"[problem.a.k_major] + "tn"[problem.b.k_major], str(self.tiling)]
        parts += [product.form.name.lower()] * (product.parts > 1)
        reductions = [output.reduction.combine.value for output in problem.outputs if output.reduction]
        return "_".join([*parts, *list(dict.fromkeys(problem.epilogue.ops))[:6], *dict.fromkeys(reductions)])

    @property
    def approximates(self) -> bool:
        """Whether ops take their fast forms. An fp32 output would show the difference."""
        outputs = self.problem.outputs
        matrices = [output for output in outputs if not output.reduction]
        return self.fast_math and all(output.dtype is not DType.F32 for output in matrices or outputs)


@dataclass(frozen=True)
class Binary:
    """A built kernel, by its keys in the cache."""

    spec: KernelSpec
    key: str
    library: str  # the shared library that launches it, which may be itself


class Family(Protocol):
    """What a module in this package provides."""

    def adapt(self, problem: Problem, arch: int) -> Problem:
        """The problem, less what its kernels make no use of. Raises UnsupportedError if the family cannot run it."""

    def tilings(self, problem: Problem, arch: int) -> Iterator[Tiling]:
        """Every tiling that can run an adapted problem."""

    def estimate(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
        """The kernel's time in cycles. It only has to get the winner onto a short list."""

    def walks(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[Walk]:
        """Those that are worth timing."""

    def plan(self, problem: Problem, tiling: Tiling, arch: int) -> Any:
        """The remaining choices, for the family's template."""
