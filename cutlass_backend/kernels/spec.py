"""How to compute a problem: the values that name one kernel and one way to launch it."""

import enum
import math
from dataclasses import dataclass

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import Problem, Sizes

DEFAULT_ARCH = 90  # the card that we plan and build for on a machine that has none


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # compute capability, such as 90
    sm_count: int


class Schedule(enum.Enum):
    PING_PONG = "pingpong"  # two consumer warpgroups, each with a tile of its own
    COOPERATIVE = "cooperative"  # the consumer warpgroups share a tile's rows
    CO_RESIDENT = "coresident"  # two small blocks on an SM
    MULTISTAGE = "multistage"  # no warp specialisation


@dataclass(frozen=True)
class Tiling:
    """A gated tile's sizes count both products."""

    schedule: Schedule
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits_k: bool = False  # whether the kernel can take a TileOrder that divides K
    slices: int = 1  # under sliced-K: the consumers that share a tile's steps

    def __str__(self) -> str:
        shape = f"{self.tile_m}x{self.tile_n}_{self.cluster_m}x{self.cluster_n}"
        return (
            f"{shape}_{self.schedule.value}" + f"_sliced{self.slices}" * (self.slices > 1) + "_splitk" * self.splits_k
        )

    @property
    def ping_pong(self) -> bool:
        return self.schedule is Schedule.PING_PONG

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        """How many of a cluster's tiles cover M, and N."""
        return math.ceil(sizes.m / (self.tile_m * self.cluster_m)), math.ceil(sizes.n / (self.tile_n * self.cluster_n))


STREAM_K = 0


@dataclass(frozen=True)
class TileOrder:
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
    arch: int = DEFAULT_ARCH

    @property
    def name(self) -> str:
        """The kernel's symbol, which profilers show."""
        problem, product = self.problem, self.problem.product
        parts = ["cutlass_backend", self.family, str(product)]
        if self.tiling:
            parts += ["nt"[problem.a.k_major] + "tn"[problem.b.k_major], str(self.tiling)]
        parts += [product.form.name.lower()] * (product.parts > 1)
        gathers = bool(product.index_slots) or any(read.row_index is not None for read in problem.inputs)
        parts += ["grouped"] * bool(product.groups) + ["gather"] * gathers
        parts += ["norm" if product.normalises else "deferred"] * bool(product.norm) + ["adapter"] * bool(product.rank)
        parts += ["cache" if out.cached else "scatter" for out in problem.outputs if out.row_index is not None][:1]
        parts += ["blockscaled"] * bool(product.a_scales and product.b_scales)
        parts += ["dropout"] * any(read.draws for read in problem.inputs)
        parts += ["rows" if problem.row_width else "heads"] * bool(problem.head_widths)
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
