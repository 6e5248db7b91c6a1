"""Joins projections of one tensor, such as Q, K and V, into one launch. It is an alternative to separate ones."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from torch.fx import Node

from cutlass_backend.autotune.task import Overhead, Variant
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.aten.symbolic import Values
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import BaselineRegion, Region
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.match.adapters import as_one_part
from cutlass_backend.inductor.plan import sizes
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.inductor.plan.uniform import with_one_fusion
from cutlass_backend.inductor.prepare.pieces import cut_of
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.operands import Operand, Part
from cutlass_backend.ir.product import MAX_PARTS, Form
from cutlass_backend.options import Options

_REACH = 8  # plans


def _region(choice: LayoutChoice) -> Region:
    """With any adapter as a few more terms of one part."""
    return choice.region.with_group(as_one_part(choice.region.group) or choice.region.group)


def _can_join(choice: LayoutChoice) -> bool:
    fusion = _region(choice).fusion
    is_simple = not any(out.reduction or out.half or out.column_major or out.in_place for out in fusion.outputs)
    product = fusion.product
    is_ordinary = (
        product.is_dense and not fusion.indexes_rows and product.parts == 1 and product.a.bits >= product.b.bits
    )
    return is_simple and is_ordinary and choice.is_natural


def _headless(plan: GemmPlan) -> int:
    """Its first variant without heads."""
    return next((index for index, choice in enumerate(plan.layouts) if not choice.fusion.has_heads), 0)


def _kind(plan: GemmPlan, sharing_a: Sequence[GemmPlan]) -> Fusion:
    """GEMMs of one kind are siblings. V counts as Q does if Q's epilogue starts with V's, such as with a scale."""
    own = plan.layouts[0].fusion
    for other in () if own.has_heads else sharing_a[:_REACH]:
        theirs, ops = other.layouts[0].fusion, own.epilogue.ops
        if theirs.has_heads and theirs.product == own.product and ops and theirs.epilogue.ops[: len(ops)] == ops:
            plan = other
    return plan.layouts[_headless(plan)].fusion


def _merged(regions: Sequence[Region]) -> Region:
    fusion, a = regions[0].fusion, regions[0].group.parts[0].a
    product = replace(fusion.product, form=Form.SIBLINGS, parts=len(regions))
    groups = [region.group for region in regions]
    return Region(
        GemmGroup(
            product,
            tuple(gemm for group in groups for gemm in group.gemms),
            tuple(Part(replace(a, adapter=part.a.adapter), part.b) for group in groups for part in group.parts),
            prologue=tuple(node for group in groups for node in group.prologue),
            adapters=frozenset().union(*(group.adapters for group in groups)),
        ),
        {node: index_map for region in regions for node, index_map in region.members.items()},
        frozenset().union(*(region.absorbed for region in regions)),
        tuple(argument for region in regions for argument in region.inputs),
        tuple(result for region in regions for result in region.results),
        replace(fusion, product=product, inputs=fusion.inputs * len(regions), outputs=fusion.outputs * len(regions)),
        pieces=frozenset().union(*(region.pieces for region in regions)),
    )


def _totals(overheads: Sequence[Sequence[Overhead]]) -> tuple[Overhead, ...]:
    at_each_size = itertools.zip_longest(*overheads, fillvalue=Overhead())  # not all of them have a small call
    return tuple(functools.reduce(operator.add, at_size) for at_size in at_each_size)


def _calls(plans: Sequence[GemmPlan]) -> Sequence[Values]:
    return max((plan.tuned_at for plan in plans), key=len)


def _joint_variant(
    plans: Sequence[GemmPlan], picks: Sequence[int], info: GraphInfo, contenders: Contenders
) -> tuple[Variant, LayoutChoice]:
    """One launch for a variant of each plan."""
    choices = [plan.layouts[pick] for plan, pick in zip(plans, picks, strict=True)]
    regions, has_heads = [*map(_region, choices)], any(choice.fusion.has_heads for choice in choices)
    if not all(map(_can_join, choices)):
        raise UnsupportedError("one of them is not an ordinary GEMM")
    if len({region.fusion.product if has_heads else region.fusion for region in regions}) > 1:
        raise UnsupportedError("their operands or their epilogues differ")
    region = _merged(with_one_fusion(regions) if has_heads else regions)
    for each in regions:
        if any(x in region.members for node in each.members for x in placement.needs(node, each.members)):
            raise UnsupportedError("one of them reads another")
    placement.check(region, info, instead_of={node for plan in plans for node in plan.layouts[0].region.members})
    choice = LayoutChoice("siblings" + " with heads" * has_heads, region, region.fusion)
    workloads = tuple(map(choice.workload, _calls(plans)))
    if not all(map(contenders.supporting, workloads)):
        raise UnsupportedError("no contender has a kernel for it")
    placement.record(region, info)
    costs = [plan.task.variants[pick].overheads for plan, pick in zip(plans, picks, strict=True) if plan.task]
    return Variant(choice.label, workloads, _totals(costs)), choice


def _joint(plans: Sequence[GemmPlan], info: GraphInfo, contenders: Contenders, options: Options) -> GemmPlan:
    first, picks = plans[0], [*map(_headless, plans)]
    group = _merged([_region(plan.layouts[pick]) for plan, pick in zip(plans, picks, strict=True)]).group
    reasons = [sizes.why_too_small(sizes.sizes_at(group, at), options, False) for at in first.main_calls]
    if all(reasons) and all(plan.reason for plan in plans):
        raise UnsupportedError("they are too small even together")
    offers = []
    for each in dict.fromkeys([(0,) * len(plans), tuple(picks)]):
        try:
            offers.append(_joint_variant(plans, each, info, contenders))
        except UnsupportedError as error:
            if not offers and (each == tuple(picks) or not contenders.raced):
                raise
            log.debug("%s are not joined in the variants %s: %s", group.gemms, each, error)
    variants = [replace(each, backup=index > 0 and not contenders.raced) for index, (each, _) in enumerate(offers)]

    tasks = [plan.task for plan in plans if plan.task]
    overhead = _totals([task.rival for task in tasks if task.rival]) or None
    task = replace(tasks[0], variants=tuple(variants), rival=overhead, dynamic=any(task.dynamic for task in tasks))
    baselines = [plan.baseline_region for plan in plans if plan.baseline_region]
    members = {node: index_map for each in baselines for node, index_map in each.members.items()}
    baseline = BaselineRegion(group, members, frozenset().union(*(each.absorbed for each in baselines)))
    layouts = [choice for _, choice in offers]
    return GemmPlan(first.gemm, sizes.sizes_at(group, {}), None, task, layouts, baseline, _calls(plans), plans)


def _leave_headless_to_joint(plan: GemmPlan) -> None:
    """The joint plan already races the GEMM without its heads, so that spares a round of builds."""
    if plan.task and plan.layouts[0].fusion.has_heads:
        pairs = zip(plan.task.variants, plan.layouts, strict=True)
        variants = (each if choice.fusion.has_heads else replace(each, backup=True) for each, choice in pairs)
        plan.task = replace(plan.task, variants=tuple(variants))


def join(
    plans: Sequence[GemmPlan],
    info: GraphInfo,
    identity: Callable[[Operand[Argument]], Hashable],
    contenders_for: Callable[[Node], Contenders],
    options: Options,
) -> list[GemmPlan]:
    """`plans`, with a joint plan before each group of siblings.

    The group's own plans go if there is no race, or if they are the pieces of one GEMM.
    """
    sharing_a, groups = defaultdict[Hashable, list[GemmPlan]](list), defaultdict[Hashable, list[GemmPlan]](list)
    for plan in plans:
        if plan.task and _can_join(first := plan.layouts[_headless(plan)]):
            a = identity(replace(_region(first).group.parts[0].a, adapter=None))
            sharing_a[a, info.segment[plan.gemm], str(plan.main_calls)].append(plan)
    for key, alike in sharing_a.items():
        for plan in alike:
            groups[key, _kind(plan, alike)].append(plan)
    joints = {}
    for group in groups.values():
        while len(group) > 1:
            for count in range(min(len(group), MAX_PARTS), 1, -1):
                try:
                    joints[group[0]] = _joint(group[:count], info, contenders_for(group[0].gemm), options)
                    break
                except UnsupportedError as error:
                    log.debug("%s are not joined: %s", [plan.gemm for plan in group[:count]], error)
            del group[: len(joints[group[0]].instead_of) if group[0] in joints else 1]
    for plan in (plan for joint in joints.values() for plan in joint.instead_of):
        _leave_headless_to_joint(plan)
    sole = [joint for joint in joints.values() if (joint.task and not joint.task.rival) or cut_of(joint.gemm)]
    dropped = {plan for joint in sole for plan in joint.instead_of}
    return [each for plan in plans for each in (joints.get(plan), plan) if each and each not in dropped]
