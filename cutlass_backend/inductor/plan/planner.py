"""Turns each GEMM of a graph into a task for the tuner, or into a reason to leave it alone."""

import contextlib
import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from cutlass_backend.autotune.task import INDUCTOR, Task
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten.gemm_op import traced_shape
from cutlass_backend.inductor.aten.gemms import is_gemm_like, operands, product_of, unscaled_part_of
from cutlass_backend.inductor.aten.symbolic import Values, is_static, value_of
from cutlass_backend.inductor.aten.views import base
from cutlass_backend.inductor.compat import inductor_config, may_reorder_effects
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo, wants_eager
from cutlass_backend.inductor.graph.region import Region, Rules
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.match.casts import with_cast
from cutlass_backend.inductor.match.cats import with_cat
from cutlass_backend.inductor.match.forms import Forms
from cutlass_backend.inductor.match.gathers import with_gather
from cutlass_backend.inductor.match.matcher import Match, Matcher
from cutlass_backend.inductor.match.sums import is_multiplied
from cutlass_backend.inductor.plan import siblings, sizes, whole_rows
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.inductor.plan.neighbours import Neighbours
from cutlass_backend.inductor.plan.variants import Variants
from cutlass_backend.inductor.settings import TorchSettings
from cutlass_backend.ir.problem import geometry_of, part_sizes
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import DEFAULT_ARCH
from cutlass_backend.options import Options
from cutlass_backend.runtime.dispatch import describe_device


def _saves_a_pass(match: Match) -> bool:
    """Whether Inductor would need a kernel of its own for the epilogue. cuBLAS adds a bias for nothing."""
    fusion = match.whole.fusion
    has_work = fusion.epilogue.ops not in ([], ["add"]) or any(read.is_full for read in fusion.inputs)
    return (has_work or fusion.has_heads) and len(match.baseline.members) == len(match.whole.members)


def _has_kernel(match: Match, contenders: Contenders) -> bool:
    with contextlib.suppress(UnsupportedError):
        return bool(contenders.supporting(LayoutChoice("", match.whole, match.whole.fusion).workload({})))
    return False


def _fits(match: Match, values: Values) -> bool:
    """False if an input's length has a symbol of its own, which these values leave behind."""
    with contextlib.suppress(UnsupportedError):
        return bool(geometry_of(LayoutChoice("", match.whole, match.whole.fusion).workload(values)))
    return False


class _Planner:
    def __init__(self, graph: Graph, gemms: list[Node], options: Options, rules: Rules, any_device: bool) -> None:
        self._options, self._rules, self._any_device = options, rules, any_device
        self.info = GraphInfo(graph)
        self.forms, self._settings = Forms(gemms, self.info), TorchSettings.current()
        self._effects = sum(getattr(node.target, "__name__", "") == "with_effects" for node in self.info.nodes)
        if not rules.epilogues or rules.round_every_op or self._settings.deterministic:
            rules = replace(rules, norms=False, in_place=False)
        self.with_norms: dict[GemmPlan, GemmPlan] = {}  # for each plan, any alternative that reduces whole rows
        self.neighbours = Neighbours(gemms, self.info, rules, self.contenders, bool(options.tune_sizes))

    def contenders(self, gemm: Node) -> Contenders:
        options = self._options
        arch = DEFAULT_ARCH if self._any_device else describe_device(value_of(gemm).device.index).arch
        # Our kernels round differently from cuBLAS's, so where results must repeat, no timing may choose between them.
        raced = INDUCTOR in options.contenders and not self._settings.deterministic
        return Contenders(
            tuple(name for name in options.contenders if name in FAMILIES), arch, raced, options.max_autotune
        )

    def fill(self, plan: GemmPlan) -> None:
        gemm, options, rules = plan.gemm, self._options, self._rules
        a = value_of(operands(gemm)[0])
        plan.sizes = part_sizes(unscaled_part_of(gemm).map(traced_shape))
        if a.device.type != "cuda" and not self._any_device:
            raise UnsupportedError(f"it runs on {a.device.type}, not on a CUDA device")
        if options.contenders == (INDUCTOR,):
            raise UnsupportedError("Inductor is the only contender")
        if wants_eager(gemm):
            raise UnsupportedError("it is marked to run as ATen's own kernel")
        if self._settings.batch_invariant and INDUCTOR in options.contenders:
            raise UnsupportedError("batch_invariant is on, and which kernel is faster depends on the number of rows")
        if self._effects > 1 and may_reorder_effects():
            raise UnsupportedError("the graph has ordered effects, which Inductor's reorder_for_peak_memory may swap")
        if any(map(self.info.strides.holds_aliases_together, operands(gemm))):
            raise UnsupportedError("several of the graph's outputs are views of one of its operands")
        if self._reads_what_must_be_stored_in_time(gemm):
            raise UnsupportedError("one of its inputs is computed from a tensor that a custom op later overwrites")
        if plan.sizes.volume == 0:
            raise UnsupportedError("the GEMM is empty")

        if is_multiplied(gemm) and not product_of(gemm).a.in_kernels:
            if "cublaslt" not in options.contenders or not importlib.util.find_spec("nvmath"):
                raise UnsupportedError(
                    f"its operands are {a.dtype}, which needs the contender cublaslt and nvmath-python"
                )
            return self._take(plan, GemmGroup.of(gemm), replace(rules, epilogues=False))
        widening = with_cast(gemm, self.info) if is_multiplied(gemm) else None
        for joint in self.forms.ending_in(gemm, widening, rules) if rules.epilogues else ():
            if any(map(self._reads_what_must_be_stored_in_time, joint.gemms)):
                continue
            try:
                return self._take(plan, joint, rules)
            except UnsupportedError as error:
                log.debug("%s are not %s: %s", joint.gemms, joint.product.form.name.lower(), error)
        return self._take(plan, widening or GemmGroup.of(gemm), rules)

    def _reads_what_must_be_stored_in_time(self, gemm: Node) -> bool:
        return not self.info.outlive_their_sources.isdisjoint(map(base, gemm.all_input_nodes))

    def _calls_to_tune(self, gemm: Node, group: GemmGroup) -> list[Values]:
        """Raises UnsupportedError if none is large enough, even with the GEMM's siblings and a pass saved."""
        options = self._options
        sharing_a = self.forms.sharing_a(gemm) if Form.SIBLINGS in self._rules.forms else []
        launch_at = functools.partial(sizes.launch_sizes, group, sharing_a)
        calls = sizes.named_calls(gemm, options.tune_sizes)
        calls = calls or [{}, *(sizes.large_call(gemm, launch_at) if self.contenders(gemm).raced else [])]
        judged_at = launch_at if options.min_gemm_size is None else functools.partial(sizes.sizes_at, group)
        reasons = [sizes.why_too_small(judged_at(values), options, saves_a_pass=True) for values in calls]
        if all(reasons):
            raise UnsupportedError(self._why_too_small(group, calls, saves_a_pass=False))
        return [values for values, reason in zip(calls, reasons, strict=True) if options.tune_sizes or not reason]

    def _small_call(self, gemm: Node, match: Match, variants: Variants, calls: Sequence[Values]) -> list[Values]:
        """With no fast fallback, our kernels also get the calls with few rows. So they must race there."""
        if variants.have_fast_fallbacks or self._options.tune_sizes:
            return []
        return [values for values in sizes.small_call(gemm, calls) if _fits(match, values)]

    def _why_too_small(self, group: GemmGroup, calls: Sequence[Values], saves_a_pass: bool) -> str | None:
        largest = max((sizes.sizes_at(group, values) for values in calls), key=lambda each: each.volume)
        return sizes.why_too_small(largest, self._options, saves_a_pass)

    def _match(self, group: GemmGroup, rules: Rules, contenders: Contenders) -> Match:
        """A kernel with heads has few tilings, and one that draws has a long epilogue. So each races a simpler one."""
        match = self._match_with_rows(group, rules, contenders)
        if not (match.whole.fusion.has_heads or match.whole.fusion.draws):
            return match
        simpler = self._match_with_rows(group, replace(rules, heads=False, dropout=False), contenders)
        if not _has_kernel(match, contenders) or not simpler.whole.members.keys() <= match.whole.members.keys():
            return simpler
        return replace(match, simpler=simpler.whole)

    def _match_with_rows(self, group: GemmGroup, rules: Rules, contenders: Contenders) -> Match:
        """With the gathers, scatters and `cat` around the group, as far as a contender has a kernel for them."""
        if not group.prologue and (wider := with_gather(group, self.info) or with_cat(group, self.info)):
            with contextlib.suppress(UnsupportedError):
                if _has_kernel(match := Matcher(wider, self.info, rules).match(), contenders):
                    return match
        match = Matcher(group, self.info, rules).match()
        if match.whole.fusion.indexes_rows and not _has_kernel(match, contenders):
            return Matcher(group, self.info, replace(rules, indexes_rows=False)).match()
        return match

    def _take(self, plan: GemmPlan, group: GemmGroup, rules: Rules) -> None:
        """Changes nothing if it raises UnsupportedError."""
        info, contenders, traced = self.info, self.contenders(plan.gemm), sizes.sizes_at(group, {})
        if self._settings.deterministic:  # only a race could show that these pay
            rules = replace(rules, heads=False, dropout=False)
        if not rules.dynamic_rows and not is_static(value_of(plan.gemm)):
            rules = replace(rules, heads=False, reductions=False)
        calls = self._calls_to_tune(plan.gemm, group)
        match = self._match(group, rules, contenders)
        saves_a_pass = _saves_a_pass(match)
        too_small = self._why_too_small(group, calls, saves_a_pass)
        if too_small and (len(group.parts) > 1 or len(self.forms.sharing_a(plan.gemm)) == 1):
            raise UnsupportedError(too_small)
        surely_wins = saves_a_pass and sizes.fills_the_card(traced) and match.whole.fusion.is_direct
        if INDUCTOR in self._options.contenders and not contenders.raced and not surely_wins:
            raise UnsupportedError("deterministic algorithms are on, and only a race could show that we are faster")
        if calls[1:] and not self._options.tune_sizes and not _fits(match, calls[-1]):
            calls.pop()
        variants = Variants(match, calls, info, contenders)
        small = self._small_call(plan.gemm, match, variants, calls) if contenders.raced else []
        variants.also_race_at(small)
        offered, rival = variants.offered(), variants.baseline_overheads() if contenders.raced else None
        dynamic = not all(is_static(value_of(argument)) for argument in match.whole.arguments)
        plan.task = Task(tuple(offered), rival, dynamic, cuda_graphs=bool(inductor_config.triton.cudagraphs))
        plan.tuned_at, plan.has_small_call, plan.reason = calls + small, bool(small), too_small
        plan.sizes, plan.layouts, plan.baseline_region = traced, list(offered.values()), match.baseline
        self._claim(plan, match.whole, whole_rows.alternative_to(plan, info, rules, contenders, self._options))

    def _claim(self, plan: GemmPlan, whole: Region, with_norm: GemmPlan | None) -> None:
        """For all that may become of the plan's GEMMs."""
        largest = with_norm.layouts[0].region if with_norm else whole
        reduced = [each.region for each in plan.layouts if each.region.reductions]
        for region in dict.fromkeys([whole, *reduced, largest]):
            placement.record(region, self.info)
        placement.claim(largest, self.info)
        if with_norm:
            self.info.claimed.update(whole.members)
            self.with_norms[plan] = with_norm


def plan_graph(graph: Graph, options: Options, rules: Rules, any_device: bool = False) -> list[GemmPlan]:
    """The plans, in the graph's order.

    GEMMs are matched from last to first, because an op that reads two products can only be fused into the later one.
    """
    gemms = [node for node in graph.nodes if is_gemm_like(node)]
    if not gemms:
        return []
    planner, plans = _Planner(graph, gemms, options, rules, any_device), []
    for gemm in reversed(gemms):
        if gemm not in planner.info.claimed:
            plans.append(plan := GemmPlan(gemm))
            try:
                planner.fill(plan)
            except UnsupportedError as error:
                log.debug("%s is left to Inductor: %s", gemm, error)
                plan.reason = str(error)
    plans.reverse()
    if Form.SIBLINGS in rules.forms:
        plans = siblings.join(plans, planner.info, planner.forms.identity, planner.contenders, options)
    for plan in (plan for plan in plans if plan.reason):  # one that is too small on its own is not tuned on its own
        plan.task = None
    planner.neighbours.take([plan for plan in plans if plan.task])
    return whole_rows.with_alternatives(plans, planner.with_norms, options)
