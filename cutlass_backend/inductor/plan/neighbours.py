"""Takes the small kernels on either side of a launch into it: the norm before it, and the writes to a cache after it.

This comes last, because either may be shared among siblings. In a decoding step, such kernels are most of the launches.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from cutlass_backend.autotune.task import Overhead, Variant
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.graph.region import Region
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice

_LAUNCH = Overhead(launches=1)


def _extended(
    variant: Variant, choice: LayoutChoice, word: str, extend: Callable[[Region], Region], contenders: Contenders
) -> tuple[Variant, LayoutChoice] | None:
    if variant.backup or replace(choice.fusion, swapped=False) != choice.region.fusion or choice.relayouts:
        return None
    with contextlib.suppress(UnsupportedError):
        region = extend(choice.region)
        wider = LayoutChoice(f"{choice.label}, {word}", region, replace(region.fusion, swapped=choice.fusion.swapped))
        is_new = wider.fusion.transposed or not choice.fusion.swapped
        if is_new and contenders.supporting(workload := wider.workload({})):
            return Variant(wider.label, (workload,), variant.overheads), wider
    return None


def _offer(
    plan: GemmPlan, word: str, extend: Callable[[Region], Region], contenders: Contenders, is_free: bool
) -> None:
    """The variants with the first one's members are extended. All others, and Inductor, are charged for the launch."""
    if not plan.task or plan.task.dynamic:
        return
    extended, others = [], []
    for variant, choice in zip(plan.task.variants, plan.layouts, strict=True):
        is_whole = choice.region.members.keys() == plan.layouts[0].region.members.keys()
        if wider := _extended(variant, choice, word, extend, contenders) if is_whole else None:
            extended.append(wider)
        is_spare = variant.backup or bool(wider and (is_free or not contenders.raced))
        charged = tuple(each + _LAUNCH for each in variant.overheads)
        others.append((replace(variant, overheads=charged, backup=is_spare), choice))
    if extended:
        variants, layouts = zip(*extended, *others, strict=True)
        rival = plan.task.rival and tuple(each + _LAUNCH for each in plan.task.rival)
        plan.task, plan.layouts = replace(plan.task, variants=variants, rival=rival), list(layouts)


def take_cache_writes(plan: GemmPlan, extend: Callable[[Region], Region], contenders: Contenders) -> None:
    _offer(plan, "cache", extend, contenders, is_free=True)


def take_norm(plan: GemmPlan, extend: Callable[[Region], Region], contenders: Contenders) -> None:
    """Every block repeats the norm. So the kernel with it races the kernel without."""
    _offer(plan, "norm", extend, contenders, is_free=False)
