"""Takes the small kernels on either side of a launch into it: the norm before it, and the writes to a cache after it.

This comes last, because either may be shared among siblings. In a decoding step, such kernels are most of the launches.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.fx import Node

from cutlass_backend.autotune.task import Overhead, Variant
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.rms_norm import RmsNorm
from cutlass_backend.inductor.aten.symbolic import bytes_of, is_static, value_of
from cutlass_backend.inductor.aten.views import base, readers
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Region, Rules
from cutlass_backend.inductor.match import deferrals, norms
from cutlass_backend.inductor.match.caches import with_caches
from cutlass_backend.inductor.plan import tentative
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice

_LAUNCH = Overhead(launches=1)
_CHEAP_TO_REPEAT = 8  # rows of a norm that every block computes, beside 16-bit weights

_Extend = Callable[[Region], Region]
_Offer = tuple[Variant, LayoutChoice]


class Neighbours:
    """It must be made before any region is matched, to keep the norms out of their epilogues."""

    def __init__(
        self,
        gemms: Sequence[Node],
        info: GraphInfo,
        rules: Rules,
        contenders: Callable[[Node], Contenders],
        has_named_sizes: bool,
    ) -> None:
        self._info, self._rules, self._contenders, self._has_named_sizes = info, rules, contenders, has_named_sizes
        self._norms = norms.read_only_by(gemms, info) if rules.norms else {}
        self._small = {result: norm for result, norm in self._norms.items() if norms.fits_in_a_block(norm)}
        info.reserved.update(*(norm.nodes for norm in self._small.values()))
        info.reserved.update(norm.mean for result, norm in self._norms.items() if self._may_defer(result, norm))

    def take(self, plans: Sequence[GemmPlan]) -> None:
        """All of these plans have a task."""
        for plan in plans if self._rules.in_place else ():
            self._offer(plan, "cache", functools.partial(with_caches, info=self._info), is_free=True)
        alone = set(plans).difference(*(plan.instead_of for plan in plans))
        makers = {x: plan for plan in alone for choice in plan.layouts for x in choice.region.results}
        by_gemms = {frozenset(plan.layouts[0].region.group.gemms): plan for plan in plans}
        for result, norm in self._norms.items():
            maker, reader = makers.get(base(norm.x)), by_gemms.get(frozenset(readers(result)))
            if reader and not (maker and self._defer(result, norm, maker, reader)) and result in self._small:
                # Every block repeats the norm. So the kernel with it races the kernel without.
                self._offer(reader, "norm", functools.partial(norms.with_norm, result=result, norm=norm), is_free=False)

    def _extended(self, plan: GemmPlan, index: int, word: str, extend: _Extend) -> _Offer | None:
        assert plan.task
        variant, choice = plan.task.variants[index], plan.layouts[index]
        if variant.backup or replace(choice.fusion, swapped=False) != choice.region.fusion or choice.relayouts:
            return None
        with contextlib.suppress(UnsupportedError):
            region = extend(choice.region)
            fusion = replace(region.fusion, swapped=choice.fusion.swapped)
            wider = LayoutChoice(f"{choice.label}, {word}", region, fusion)
            is_new, workloads = fusion.transposed or not fusion.swapped, tuple(map(wider.workload, plan.tuned_at))
            if is_new and all(map(self._contenders(plan.gemm).supporting, workloads)):
                return Variant(wider.label, workloads, variant.overheads), wider
        return None

    def _offer(self, plan: GemmPlan, word: str, extend: _Extend, is_free: bool) -> None:
        """The variants with the first one's members are extended. All others, and Inductor, are charged a launch."""
        if not plan.task or plan.task.dynamic:
            return
        extended, others = [], []
        for index, (variant, choice) in enumerate(zip(plan.task.variants, plan.layouts, strict=True)):
            is_whole = choice.region.members.keys() == plan.layouts[0].region.members.keys()
            if wider := self._extended(plan, index, word, extend) if is_whole else None:
                extended.append(wider)
            is_spare = variant.backup or bool(wider and (is_free or not self._contenders(plan.gemm).raced))
            charged = tuple(each + _LAUNCH for each in variant.overheads)
            others.append((replace(variant, overheads=charged, backup=is_spare), choice))
        if extended:
            _replace_variants(plan, [*extended, *others], [_LAUNCH] * len(plan.tuned_at))

    def _may_defer(self, result: Node, norm: RmsNorm) -> bool:
        return self._rules.reductions and deferrals.can_defer(norm) and tentative.may_defer(result)

    def _defer(self, result: Node, norm: RmsNorm, maker: GemmPlan, reader: GemmPlan) -> bool:
        """Leaves both plans only the variants that share the norm, if both have any."""
        if not self._may_defer(result, norm):
            return False
        x, has_narrow_weights = value_of(norm.x), reader.layouts[0].fusion.product.is_mixed
        if result in self._small and math.prod(x.shape[:-1]) <= _CHEAP_TO_REPEAT and not has_narrow_weights:
            return False
        if not is_static(x) and not all(map(self._suits_any_size, (maker, reader))):
            return False
        start = functools.partial(deferrals.starting, result=result, norm=norm, info=self._info)
        finish = functools.partial(deferrals.finishing, result=result, norm=norm)
        offers = {
            plan: [*filter(None, (self._extended(plan, index, word, extend) for index in range(len(plan.layouts))))]
            for plan, word, extend in ((maker, "norm's start", start), (reader, "deferred norm", finish))
        }
        if not all(offers.values()):
            log.debug("the norm before %s is not deferred", operands(reader.gemm)[0])
            return False
        for plan, own in offers.items():  # of Inductor's kernel for the norm, one saves the read and one the write
            _replace_variants(plan, own, [Overhead(bytes_of(x, values), launches=0.5) for values in plan.tuned_at])
            plan.defers = (*plan.defers, result)
        return True

    def _suits_any_size(self, plan: GemmPlan) -> bool:
        """A deferred norm has no fast fallback. Between the tuned sizes, that could cost more than the norm does."""
        had_fast_fallback = plan.layouts[0].fusion.has_fast_fallback and self._contenders(plan.gemm).raced
        return self._rules.dynamic_rows and (self._has_named_sizes or not had_fast_fallback)


def _replace_variants(plan: GemmPlan, offers: Sequence[_Offer], saved: Sequence[Overhead]) -> None:
    """`saved` is what the first of them saves at each size, and Inductor is charged for."""
    assert plan.task
    variants, layouts = zip(*offers, strict=True)
    rival = plan.task.rival and tuple(each + more for each, more in zip(plan.task.rival, saved, strict=True))
    plan.task, plan.layouts = replace(plan.task, variants=variants, rival=rival), list(layouts)
