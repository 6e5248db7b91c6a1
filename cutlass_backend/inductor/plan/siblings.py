"""Joins projections of one tensor, such as Q, K and V, into one launch, and keeps that launch only where it wins."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Decision, Surcharge, Variant
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import BaselineRegion, Region
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.inductor.plan.variants import Contenders
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.ir.product import MAX_PARTS, Form


def _can_join(choice: LayoutChoice) -> bool:
    fusion = choice.fusion
    is_simple = not any(out.reduction or out.half or out.column_major for out in fusion.outputs)
    return is_simple and choice.is_natural and fusion.product.parts == 1 and not fusion.product.is_mixed


def _merged(regions: Sequence[Region]) -> Region:
    fusion, a = regions[0].fusion, regions[0].group.operands[0]
    product = replace(fusion.product, form=Form.SIBLINGS, parts=len(regions))
    operands = tuple(operand for region in regions for operand in (a, region.group.operands[1]))
    return Region(
        GemmGroup(product, tuple(region.gemm for region in regions), operands),
        {node: index_map for region in regions for node, index_map in region.members.items()},
        frozenset().union(*(region.absorbed for region in regions)),
        tuple(argument for region in regions for argument in region.inputs),
        tuple(result for region in regions for result in region.results),
        replace(fusion, product=product, inputs=fusion.inputs * len(regions), outputs=fusion.outputs * len(regions)),
    )


def _totals(charges: Sequence[Sequence[Surcharge]]) -> tuple[Surcharge, ...]:
    return tuple(functools.reduce(operator.add, at_size) for at_size in zip(*charges, strict=True))


def _joint(plans: Sequence[GemmPlan], info: GraphInfo, field: Contenders) -> GemmPlan:
    first, regions = plans[0], [plan.layouts[0].region for plan in plans]
    tasks, rivals = [plan.task for plan in plans if plan.task], [plan.rival for plan in plans if plan.rival]
    region = _merged(regions)
    for each in regions:
        if any(x in region.members for node in each.members for x in placement.needs(node, each.members)):
            raise UnsupportedError("one of them reads another")
    choice = LayoutChoice("siblings", placement.check(region, info), region.fusion)
    workloads = tuple(map(choice.workload, first.tuned_at))
    if not all(map(field.supporting, workloads)):
        raise UnsupportedError("no contender has a kernel for it")
    placement.reserve(region, info)

    variant = Variant(choice.label, workloads, _totals([task.variants[0].surcharges for task in tasks]))
    charge = _totals([task.rival for task in tasks if task.rival]) or None
    task = replace(tasks[0], variants=(variant,), rival=charge, dynamic=any(task.dynamic for task in tasks))
    members = {node: index_map for rival in rivals for node, index_map in rival.members.items()}
    rival = BaselineRegion(region.group, members, frozenset().union(*(rival.absorbed for rival in rivals)))
    sizes = geometry_of(choice.workload({})).sizes
    return GemmPlan(first.gemm, sizes, None, task, [choice], rival, first.tuned_at, plans)


def join(
    plans: Sequence[GemmPlan], info: GraphInfo, numbers: Mapping[Any, Node], field_of: Callable[[Node], Contenders]
) -> list[GemmPlan]:
    """`plans`, with a joint one before each group of siblings. Where nothing is raced, it takes the group's place."""
    groups = defaultdict[Hashable, list[GemmPlan]](list)
    for plan in plans:
        if plan.task and _can_join(first := plan.layouts[0]):
            a = numbers[first.region.group.operands[0]]
            groups[a, info.segment[plan.gemm], first.fusion, str(plan.tuned_at)].append(plan)
    joints = {}
    for group in groups.values():
        while len(group) > 1:
            for count in range(min(len(group), MAX_PARTS), 1, -1):
                with contextlib.suppress(UnsupportedError):
                    joints[group[0]] = _joint(group[:count], info, field_of(group[0].gemm))
                    break
            del group[: len(joints[group[0]].instead_of) if group[0] in joints else 1]
    unraced = {plan for joint in joints.values() if joint.task and not joint.task.rival for plan in joint.instead_of}
    return [each for plan in plans for each in (joints.get(plan), plan) if each and each not in unraced]


def _speedup_apart(decisions: Sequence[Decision]) -> float:
    """Over Inductor. Clocks drift between races, so the times only weigh each race's own ratio."""
    theirs = [next((t.microseconds for t in d.trials if t.contender == INDUCTOR), None) or 1 for d in decisions]
    speedups = [d.speedup or 1 if d.variant is not None else 1 for d in decisions]
    return sum(theirs) / sum(map(operator.truediv, theirs, speedups))


def settle(decided: dict[GemmPlan, Decision]) -> dict[GemmPlan, Decision]:
    """Keeps either a joint plan or the separate ones."""
    dropped: set[GemmPlan] = set()
    for plan, decision in decided.items():
        if parts := [part for part in plan.instead_of if part in decided]:
            apart = _speedup_apart([decided[part] for part in parts])
            wins = decision.variant is not None and (decision.speedup is None or decision.speedup >= apart * MARGIN)
            log.debug(
                "the siblings of %s: a speedup of %s together, and of %.3f apart", plan.gemm, decision.speedup, apart
            )
            dropped.update(parts if wins else [plan])
    return {plan: decision for plan, decision in decided.items() if plan not in dropped}
