"""Takes the norm after a GEMM into its epilogue, or the norm's gradient: all that reads reductions of whole rows.

The tiles of a row must then wait for one another, which does not always pay. So this is an alternative to the GEMM's
own plan, and it races Inductor's code for the GEMM together with the norm.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutlass_backend.autotune.task import Overhead, Task, Variant
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten import dropout
from cutlass_backend.inductor.aten.symbolic import Values, is_static, value_of
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import BaselineRegion, Region, Rules
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.match.matcher import Matcher
from cutlass_backend.inductor.plan import overheads, sizes
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.ir import heads
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import FEW_ROWS
from cutlass_backend.options import Options

_LONGEST_K = 8192  # beyond it, a norm takes so little of its GEMM's time that fusing it gains under 2%
_LEAST_SHARE = 0.05  # of a graph's multiply-adds, for all the GEMMs that one race decides


def _is_worth_a_race(plan: GemmPlan, options: Options) -> bool:
    """With dynamic rows, a kernel that has no fast fallback could cost more between the tuned sizes than it saves."""
    assert plan.task
    largest = max((sizes.sizes_at(plan.layouts[0].region.group, at) for at in plan.tuned_at), key=lambda each: each.m)
    could_pay = sizes.fills_the_card(largest) and (largest.k <= _LONGEST_K or options.max_autotune)
    is_large = largest.m > FEW_ROWS and (could_pay or options.min_gemm_size == 0)
    has_a_fallback_to_lose = plan.task.dynamic and plan.task.rival and plan.layouts[0].fusion.has_fast_fallback
    return is_large and not plan.reason and bool(options.tune_sizes or not has_a_fallback_to_lose)


def _reads_them_back(fusion: Fusion) -> bool:
    """Reductions that are only stored need no waiting: the GEMM's own plan writes partial results for those."""
    epilogue = fusion.epilogue
    wide = (result for result, output in zip(epilogue.results, fusion.outputs, strict=True) if output.every == 1)
    return any(epilogue.nodes[value].op in heads.ROW_REDUCTIONS for value in heads.sources(epilogue, wide))


def _baseline(region: Region) -> BaselineRegion:
    """Inductor may take the sums over rows in its norm's kernel, so its code has those too."""
    reduced = {node: each.index_map for each in region.reductions for node in (each.node, *each.results)}
    absorbed = region.absorbed | region.shared | dropout.nodes_behind(region.members)
    return BaselineRegion(region.group, {**region.members, **reduced}, absorbed)


def _overhead(region: Region, info: GraphInfo, values: Values) -> Overhead:
    finishing = overheads.finishing(region, values) if region.reductions else Overhead()
    return overheads.storing_inputs(region, info, values) + overheads.rereading(region, info, values) + finishing


def _alternative(plan: GemmPlan, info: GraphInfo, rules: Rules, contenders: Contenders) -> GemmPlan | None:
    assert plan.task
    match = Matcher(plan.layouts[0].region.group, info, replace(rules, whole_rows=True)).match()
    if not _reads_them_back(match.whole.fusion):
        return None
    region = match.reduced or placement.check(match.whole, info)
    choice = LayoutChoice("whole rows" + ", reduced" * bool(region.reductions), region, region.fusion)
    workloads = tuple(map(choice.workload, plan.tuned_at))
    if not all(map(contenders.supporting, workloads)):
        raise UnsupportedError("no contender has a kernel for it")
    variant = Variant(choice.label, workloads, tuple(_overhead(region, info, at) for at in plan.tuned_at))
    rival = plan.task.rival and (Overhead(),) * len(workloads)
    dynamic = not all(is_static(value_of(argument)) for argument in region.arguments)
    task = replace(plan.task, variants=(variant,), rival=rival, dynamic=dynamic)
    return replace(plan, task=task, layouts=[choice], baseline_region=_baseline(region), instead_of=[plan])


def alternative_to(
    plan: GemmPlan, info: GraphInfo, rules: Rules, contenders: Contenders, options: Options
) -> GemmPlan | None:
    """The plan's region must not have been claimed yet."""
    if not (rules.epilogues and rules.heads and _is_worth_a_race(plan, options)):
        return None
    try:
        return _alternative(plan, info, rules, contenders)
    except UnsupportedError as error:
        log.debug("%s reduces no whole rows: %s", plan.gemm, error)
        return None


def with_alternatives(
    plans: Sequence[GemmPlan], found: Mapping[GemmPlan, GemmPlan], options: Options
) -> list[GemmPlan]:
    """`plans`, each after its alternative, unless it is one of several siblings or shares a deferred norm.

    A race takes a second or two. That is not repaid where the GEMMs are a small part of the graph.
    """
    joined = {other for plan in plans for other in plan.instead_of}
    free = {plan: found[plan] for plan in plans if plan in found and plan not in joined and not plan.defers}
    volumes = Counter[Task | None]()
    for each in free.values():
        volumes[each.task] += each.sizes.volume if each.sizes else 0
    total = sum(plan.sizes.volume for plan in plans if plan.sizes and plan not in joined)
    least = 0 if options.max_autotune or options.min_gemm_size == 0 else total * _LEAST_SHARE
    kept = {plan: each for plan, each in free.items() if volumes[each.task] >= least}
    return [each for plan in plans for each in (kept.get(plan), plan) if each]
