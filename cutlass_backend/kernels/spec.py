"""How to compute a problem: the values that name one kernel, and the interface of a kernel family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import Problem

SHARED_BYTES = 227 * 1024
TILE_K = 64


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # compute capability, such as 90
    sm_count: int


@dataclass(frozen=True)
class Tiling:
    ping_pong: bool
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1

    def __str__(self) -> str:
        schedule = "pingpong" if self.ping_pong else "cooperative"
        return f"{self.tile_m}x{self.tile_n}_{self.cluster_m}x{self.cluster_n}_{schedule}"

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * TILE_K * 2


@dataclass(frozen=True)
class Walk:
    """The order in which tiles are computed. It is a run-time argument, and costs no build."""

    swizzle: int = 1
    along_n: bool = False

    def __str__(self) -> str:
        return f"swizzle {self.swizzle} along {'N' if self.along_n else 'M'}"


@dataclass(frozen=True)
class KernelSpec:
    """All that a kernel's source depends on."""

    family: str
    problem: Problem
    tiling: Tiling | None  # the pointwise kernel has none
    fast_math: bool

    @property
    def name(self) -> str:
        """The kernel's symbol, which profilers show."""
        problem = self.problem
        parts = ["cutlass_backend", self.family, problem.dtype.value]
        if self.tiling:
            parts += ["nt"[problem.a_k_major] + "tn"[problem.b_k_major], str(self.tiling)]
        return "_".join(parts + list(dict.fromkeys(problem.epilogue.ops))[:6])

    @property
    def approximates(self) -> bool:
        """Whether ops take their fast forms. An fp32 output would show the difference."""
        return self.fast_math and all(output.dtype is not DType.F32 for output in self.problem.outputs)


class Family(Protocol):
    """What a module in this package provides."""

    ARCHS: tuple[int, ...]

    def tilings(self, problem: Problem) -> Iterator[Tiling]:
        """Every tiling that can run the problem. Raises UnsupportedError, with the reason, if the family cannot."""

    def plan(self, problem: Problem, tiling: Tiling) -> Any:
        """The remaining choices, for the family's template."""
