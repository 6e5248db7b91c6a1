"""Joins projections of one tensor, such as Q, K and V, into one launch. It is an alternative to separate ones."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from cutlass_backend.autotune.task import Overhead, Variant
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import BaselineRegion, Region
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.plan import sizes
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.ir.operands import Part
from cutlass_backend.ir.product import MAX_PARTS, Form
from cutlass_backend.options import Options


def _can_join(choice: LayoutChoice) -> bool:
    fusion = choice.fusion
    is_simple = not any(out.reduction or out.half or out.column_major for out in fusion.outputs)
    is_ordinary = fusion.is_direct and fusion.product.parts == 1 and not fusion.product.is_mixed
    return is_simple and is_ordinary and choice.is_natural


def _merged(regions: Sequence[Region]) -> Region:
    fusion, a = regions[0].fusion, regions[0].group.parts[0].a
    product = replace(fusion.product, form=Form.SIBLINGS, parts=len(regions))
    parts = tuple(Part(a, region.group.parts[0].b) for region in regions)
    return Region(
        GemmGroup(product, tuple(region.gemm for region in regions), parts),
        {node: index_map for region in regions for node, index_map in region.members.items()},
        frozenset().union(*(region.absorbed for region in regions)),
        tuple(argument for region in regions for argument in region.inputs),
        tuple(result for region in regions for result in region.results),
        replace(fusion, product=product, inputs=fusion.inputs * len(regions), outputs=fusion.outputs * len(regions)),
    )


def _totals(overheads: Sequence[Sequence[Overhead]]) -> tuple[Overhead, ...]:
    return tuple(functools.reduce(operator.add, at_size) for at_size in zip(*overheads, strict=True))


def _joint(plans: Sequence[GemmPlan], info: GraphInfo, contenders: Contenders, options: Options) -> GemmPlan:
    first, regions = plans[0], [plan.layouts[0].region for plan in plans]
    tasks = [plan.task for plan in plans if plan.task]
    baselines = [plan.baseline_region for plan in plans if plan.baseline_region]
    region = _merged(regions)
    reasons = [sizes.why_too_small(sizes.sizes_at(region.group, at), options, False) for at in first.tuned_at]
    if all(reasons) and all(plan.reason for plan in plans):
        raise UnsupportedError("they are too small even together")
    for each in regions:
        if any(x in region.members for node in each.members for x in placement.needs(node, each.members)):
            raise UnsupportedError("one of them reads another")
    choice = LayoutChoice("siblings", placement.check(region, info), region.fusion)
    workloads = tuple(map(choice.workload, first.tuned_at))
    if not all(map(contenders.supporting, workloads)):
        raise UnsupportedError("no contender has a kernel for it")
    placement.record(region, info)

    variant = Variant(choice.label, workloads, _totals([task.variants[0].overheads for task in tasks]))
    overhead = _totals([task.rival for task in tasks if task.rival]) or None
    task = replace(tasks[0], variants=(variant,), rival=overhead, dynamic=any(task.dynamic for task in tasks))
    members = {node: index_map for each in baselines for node, index_map in each.members.items()}
    baseline = BaselineRegion(region.group, members, frozenset().union(*(each.absorbed for each in baselines)))
    return GemmPlan(first.gemm, sizes.sizes_at(region.group, {}), None, task, [choice], baseline, first.tuned_at, plans)


def join(
    plans: Sequence[GemmPlan],
    info: GraphInfo,
    numbers: Mapping[Any, Node],
    contenders_for: Callable[[Node], Contenders],
    options: Options,
) -> list[GemmPlan]:
    """`plans`, with a joint plan before each group of siblings. If there is no race, the group's own plans go."""
    groups = defaultdict[Hashable, list[GemmPlan]](list)
    for plan in plans:
        if plan.task and _can_join(first := plan.layouts[0]):
            a = numbers[first.region.group.parts[0].a.data]
            groups[a, info.segment[plan.gemm], first.fusion, str(plan.tuned_at)].append(plan)
    joints = {}
    for group in groups.values():
        while len(group) > 1:
            for count in range(min(len(group), MAX_PARTS), 1, -1):
                with contextlib.suppress(UnsupportedError):
                    joints[group[0]] = _joint(group[:count], info, contenders_for(group[0].gemm), options)
                    break
            del group[: len(joints[group[0]].instead_of) if group[0] in joints else 1]
    unraced = {plan for joint in joints.values() if joint.task and not joint.task.rival for plan in joint.instead_of}
    return [each for plan in plans for each in (joints.get(plan), plan) if each and each not in unraced]
