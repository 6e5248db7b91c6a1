"""The kernel families, and which of their kernels are worth trying on a problem."""

import re
from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import Access, Align, Problem, Sizes
from cutlass_backend.kernels import collective, lean
from cutlass_backend.kernels.ranking import rank
from cutlass_backend.kernels.spec import Device, Family, KernelSpec
from cutlass_backend.options import Options

FAMILIES: dict[str, Family] = {"lean": lean, "collective": collective}

# How many kernels of a family are built for one problem: (by default, under max-autotune).
_SHORTLIST = {"lean": (6, 12), "collective": (3, 3)}


def shortlist_length(family: str, options: Options) -> int:
    return options.max_candidates or _SHORTLIST[family][options.max_autotune]


def candidates(family: str, problem: Problem, sizes: Sizes, device: Device, options: Options) -> list[KernelSpec]:
    """All of a family's kernels for a problem, the most promising first."""
    if device.arch not in FAMILIES[family].ARCHS:
        raise UnsupportedError(f"it has no kernel for sm_{device.arch}")
    tilings = rank(problem, sizes, FAMILIES[family].tilings(problem), device)
    specs = [
        spec
        for spec in (KernelSpec(family, problem, tiling, options.fast_math) for tiling in tilings)
        if re.search(options.allow_kernels or "", spec.name)
        and not (options.deny_kernels and re.search(options.deny_kernels, spec.name))
    ]
    if not specs:
        raise UnsupportedError("allow_kernels and deny_kernels leave none of its kernels")
    return specs


def pointwise(problem: Problem, options: Options) -> KernelSpec:
    """The kernel that applies the problem's epilogue to a finished product, whatever the alignment."""

    def unaligned(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
        return tuple(replace(access, align=Align.ELEMENT) for access in accesses)

    general = Problem(
        problem.dtype, True, True, unaligned(problem.inputs), unaligned(problem.outputs), problem.epilogue
    )
    return KernelSpec("pointwise", general, None, options.fast_math)
