"""The ways to take a GEMM that are worth a race: each of its regions in a few layouts, with its overhead."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cutlass_backend.autotune.task import Overhead, Variant
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import Values
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Members, Region
from cutlass_backend.inductor.match.matcher import Match
from cutlass_backend.inductor.plan import overheads
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.layouts import LayoutChoice, layout_choices
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.kernels import FAMILIES

_WORTH_A_LAUNCH = 2**26  # bytes


class Variants:
    """Overheads are counted from an ideal kernel that does the whole region, its prologue and its reductions."""

    def __init__(self, match: Match, sizes: Sequence[Values], info: GraphInfo, contenders: Contenders) -> None:
        self._match, self._info, self._contenders = match, info, contenders
        self._main_sizes = self._sizes = sizes
        reduced = match.reduced
        is_worthy = reduced and (not contenders.raced or any(self._could_pay(reduced, values) for values in sizes))
        self._reduced = reduced if reduced and is_worthy and self._supported(reduced, "reduced") else None

    def _could_pay(self, reduced: Region, values: Values) -> bool:
        """The partial results are both written and read."""
        saved = overheads.reducing(reduced, self._match.whole, self._info, values)
        spent = overheads.finishing(reduced, values)
        return saved.bytes > 2 * spent.bytes + max(spent.launches - saved.launches, 0) * _WORTH_A_LAUNCH

    @property
    def have_fast_fallbacks(self) -> bool:
        return not self._reduced and self._match.whole.fusion.has_fast_fallback

    def also_race_at(self, sizes: Sequence[Values]) -> None:
        """These sizes bring no variants of their own."""
        self._sizes = [*self._main_sizes, *sizes]

    def baseline_overheads(self) -> tuple[Overhead, ...]:
        """Inductor's, at each size."""
        return tuple(self._overhead_of_leaving(self._match.baseline.members, values) for values in self._sizes)

    def offered(self) -> dict[Variant, LayoutChoice]:
        """Raises UnsupportedError, with the first variant's reason, if there is none."""
        match, found = self._match, dict[Variant, LayoutChoice]()
        for label, region in self._regions():
            is_common = region.group.product.parts == 1 and not region.reductions and not region.fusion.has_heads
            offers = self._variants(region, label) if is_common else self._supported(region, label)
            known = {variant.workloads for variant in found} if match.simpler else ()
            found |= {variant: offers[variant] for variant in offers if variant.workloads not in known}
        if not found:
            natural = LayoutChoice("", match.whole, match.whole.fusion)
            for values in self._sizes:
                self._contenders.supporting(natural.workload(values))
            raise UnsupportedError("no contender has a kernel for it")
        if not self._contenders.raced:
            chosen = self._unraced(found)
            simpler = {variant: found[variant] for variant in found if found[variant].region is match.simpler}
            found = {chosen: found[chosen]}
            if simpler and found[chosen].fusion.has_heads:
                spare = self._unraced(simpler)
                found[replace(spare, backup=True)] = simpler[spare]
        if match.plain and not match.plain.group.factors:
            plain = self._variants(match.plain.with_group(GemmGroup.of(match.plain.gemm)), "plain")
            bare = self._unraced(plain) if plain else None
            if bare and all(bare.workloads != variant.workloads for variant in found):
                found[replace(bare, backup=True)] = plain[bare]
        return found

    def _regions(self) -> Iterator[tuple[str, Region]]:
        match = self._match
        if self._reduced:
            yield "reduced", self._reduced
        yield "whole", match.whole
        if apart := match.whole.group.without_prologue:
            group = match.whole.group
            step = "gather" if group.product.index_slots else "cat" if group.concatenates else "cast"
            yield f"whole, {step} apart", match.whole.with_group(apart)
        if match.simpler:
            yield "without heads" if match.whole.fusion.has_heads else "mask apart", match.simpler
        if match.short:
            yield "short", match.short

    def _variants(self, region: Region, label: str) -> dict[Variant, LayoutChoice]:
        product, found = region.group.product, {}
        label = label if product.parts == 1 else f"{product.form.name.lower()}, {label}"
        thorough = self._contenders.thorough and self._contenders.raced and region is self._match.whole
        for choice in layout_choices(region, label, self._main_sizes, thorough, self._info.strides):
            with contextlib.suppress(UnsupportedError):
                workloads = tuple(map(choice.workload, self._sizes))
                for workload in workloads:
                    classify(workload.fusion, geometry_of(workload))
                costs = tuple(self._overhead(choice, values) for values in self._sizes)
                found[Variant(choice.label, workloads, costs)] = choice
        return found

    def _supported(self, region: Region, label: str) -> dict[Variant, LayoutChoice]:
        """The region's variants for which a contender has kernels."""
        found = self._variants(region, label)
        return {
            variant: found[variant] for variant in found if all(map(self._contenders.supporting, variant.workloads))
        }

    def _unraced(self, found: dict[Variant, LayoutChoice]) -> Variant:
        """The variant to take with no race: the first that a family can run, in the graph's own layouts if they do."""
        families = {variant: self._contenders.supporting(variant.workloads[0]) for variant in found}
        first = next((variant for variant in found if families[variant]), next(iter(found)))
        alike = [variant for variant in found if found[variant].region is found[first].region]
        if any(FAMILIES[name].operand_alignment > 1 for name in families[first]):
            return first
        return next((v for v in alike if found[v].is_natural and families[v] == families[first]), first)

    def _overhead_of_leaving(self, members: Members, values: Values) -> Overhead:
        """For fusing only `members`, and leaving the rest of the work to Inductor's neighbouring kernels."""
        whole, info = self._match.whole, self._info
        reducing = overheads.reducing(self._reduced, whole, info, values) if self._reduced else Overhead()
        return overheads.leftover(members, whole, info, values) + reducing

    def _overhead(self, choice: LayoutChoice, values: Values) -> Overhead:
        region, match = choice.region, self._match
        total = overheads.layouts(choice, values) + overheads.storing_inputs(region, self._info, values)
        if region.reductions:
            total += overheads.finishing(region, values)
        else:
            total += self._overhead_of_leaving(region.members, values)
        total += overheads.drawing(region, match.whole, values)
        if not region.group.prologue:
            total += overheads.prologue(match.whole.group, values)
        elif region.group.product.index_slots:  # an index is usually computed in passing, and now must be stored
            total += Overhead(launches=1)
        if len(region.members) < len(match.baseline.members):  # Inductor needs a kernel for what is left
            total += Overhead(launches=1)
            if match.whole.fusion.has_heads and not region.fusion.has_heads:
                total += overheads.working_on_heads(region.members, match.whole, self._info, values)
        return total
