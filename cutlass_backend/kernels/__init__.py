"""The kernel families, and which of their kernels are worth trying on a problem."""

import importlib
import itertools
import math
import re
from collections.abc import Iterator

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.problem import OperandLayout, Problem, Sizes
from cutlass_backend.kernels.family import Family
from cutlass_backend.kernels.ranking import Ranker, rank
from cutlass_backend.kernels.spec import Device, KernelSpec, TileOrder, Tiling
from cutlass_backend.options import BUILT_IN_FAMILIES, Options, add_family

# By name, in the order in which the tuner tries them.
FAMILIES: dict[str, Family] = {}


def register(family: Family) -> None:
    """Makes a family a contender, by default too. It is tried after those before it, but ahead of any last resort."""
    if family.name in FAMILIES:
        raise ValueError(f"a kernel family named {family.name!r} is already registered")
    add_family(family.name)
    FAMILIES[family.name] = family
    for name in [name for name, each in FAMILIES.items() if each.last_resort]:
        FAMILIES[name] = FAMILIES.pop(name)


for _name in BUILT_IN_FAMILIES:
    register(importlib.import_module(f"{__name__}.{_name}").FAMILY)


def first_choice(arch: int) -> Family | None:
    """The family that is tried first on a card, or None if no family runs on it."""
    return next((family for family in FAMILIES.values() if family.runs_on(arch)), None)


OLDEST_ARCH = next(arch for arch in itertools.count() if first_choice(arch))


def shortlist_length(family: str, options: Options) -> int:
    shortlist = FAMILIES[family].shortlist
    return options.max_candidates or (shortlist.max_autotune if options.max_autotune else shortlist.default)


def _promise(family: Family, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
    """A time between a burst's and that under sustained load, so that the shortlist holds the winners of both."""
    orders = (TileOrder(swizzle, along_n) for swizzle in (2, 4, 8, 16) for along_n in (False, True))
    slowdown = min(family.slowdown(problem, sizes, tiling, order, device) for order in orders)
    return family.estimate(problem, sizes, tiling, device) * math.sqrt(slowdown)


def _is_allowed(spec: KernelSpec, options: Options) -> bool:
    is_named = not options.allow_kernels or re.search(options.allow_kernels, spec.name)
    return bool(is_named) and not (options.deny_kernels and re.search(options.deny_kernels, spec.name))


def _allowed(name: str, problem: Problem, device: Device, options: Options) -> Iterator[tuple[Tiling, KernelSpec]]:
    """Yields at least one kernel, or raises UnsupportedError."""
    family, reason = FAMILIES[name], "none of its tiles has room for this GEMM"
    problem, found = family.accept(problem, device.arch), False
    for tiling in (each for each in family.tilings(problem, device.arch) if options.split_k or not each.splits_k):
        reason = "allow_kernels and deny_kernels leave none of its kernels"
        if _is_allowed(spec := KernelSpec(name, problem, tiling, options.fast_math, device.arch), options):
            found = True
            yield tiling, spec
    if not found:
        raise UnsupportedError(reason)


def check(name: str, problem: Problem, device: Device, options: Options) -> None:
    """Raises UnsupportedError if `candidates` would. It is far quicker, as it ranks nothing."""
    next(_allowed(name, problem, device, options))


def candidates(
    name: str, problem: Problem, sizes: Sizes, device: Device, options: Options, ranker: Ranker | None = None
) -> list[KernelSpec]:
    """All of a family's kernels for a problem, the most promising first."""
    family, specs = FAMILIES[name], dict(_allowed(name, problem, device, options))
    problem = family.accept(problem, device.arch)
    times = {tiling: _promise(family, problem, sizes, tiling, device) for tiling in specs}
    return [specs[tiling] for tiling in rank(ranker(problem, sizes, times, device) if ranker else times)]


def pointwise(problem: Problem, device: Device, options: Options) -> KernelSpec:
    """The kernel that applies the epilogue to a finished product, whatever the alignment. It cannot reduce."""
    general = problem.with_operands_alone_aligned(OperandLayout(), OperandLayout())
    return KernelSpec("pointwise", general, None, options.fast_math, device.arch)
