"""The kernel families, and which of their kernels are worth trying on a problem."""

import re

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import Operand, Problem, Sizes
from cutlass_backend.kernels import collective, lean, sm80
from cutlass_backend.kernels.ranking import Ranker, rank
from cutlass_backend.kernels.spec import Device, Family, KernelSpec
from cutlass_backend.options import Options

FAMILIES: dict[str, Family] = {"lean": lean, "collective": collective, "sm80": sm80}
OLDEST_ARCH = 75

# How many kernels of a family are built for one problem: (by default, under max-autotune).
_SHORTLIST = {"lean": (6, 12), "collective": (3, 3), "sm80": (3, 6)}


def shortlist_length(family: str, options: Options) -> int:
    return options.max_candidates or _SHORTLIST[family][options.max_autotune]


def candidates(
    family: str, problem: Problem, sizes: Sizes, device: Device, options: Options, ranker: Ranker | None = None
) -> list[KernelSpec]:
    """All of a family's kernels for a problem, the most promising first."""
    module = FAMILIES[family]
    problem = module.adapt(problem, device.arch)
    tilings = [t for t in module.tilings(problem, device.arch) if options.split_k or not t.splits_k]
    if not tilings:
        raise UnsupportedError("none of its tiles has room for this GEMM")
    times = {tiling: module.estimate(problem, sizes, tiling, device) for tiling in tilings}
    ranked = rank(ranker(problem, sizes, times, device) if ranker else times)
    specs = [
        spec
        for spec in (KernelSpec(family, problem, tiling, options.fast_math, device.arch) for tiling in ranked)
        if re.search(options.allow_kernels or "", spec.name)
        and not (options.deny_kernels and re.search(options.deny_kernels, spec.name))
    ]
    if not specs:
        raise UnsupportedError("allow_kernels and deny_kernels leave none of its kernels")
    return specs


def pointwise(problem: Problem, device: Device, options: Options) -> KernelSpec:
    """The kernel that applies the epilogue to a finished product, whatever the alignment. It cannot reduce."""
    general = problem.with_operands_alone_aligned(Operand(), Operand())
    return KernelSpec("pointwise", general, None, options.fast_math, device.arch)
