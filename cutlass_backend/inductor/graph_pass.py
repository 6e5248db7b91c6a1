"""The post-grad pass: plan, tune, rewrite, report."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from cutlass_backend import reporting, serial
from cutlass_backend.autotune import standalone, tuner
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.task import Decision, Sample
from cutlass_backend.errors import CutlassBackendError, log, warn_once
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.compat import (
    CustomGraphPass,
    InferenceAwarePass,
    first_called_with,
    inductor_config,
    is_packaging,
    judge_cached_graphs,
    real_tensors,
)
from cutlass_backend.inductor.entries import describe, describe_rewrites
from cutlass_backend.inductor.graph import at_once, savings, shared
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.lower import cats, quantising, short_sums
from cutlass_backend.inductor.lower.rewrite import Rewriter
from cutlass_backend.inductor.native import admission
from cutlass_backend.inductor.plan import alternatives, tentative
from cutlass_backend.inductor.plan.first_calls import FirstCalls
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.inductor.prepare import decompose, pieces, saved, streams, transposed, unused
from cutlass_backend.inductor.settings import TorchSettings, options_in_effect
from cutlass_backend.ir.operands import Role
from cutlass_backend.jit import artifacts, folders, receipt
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.kernels import FAMILIES, OLDEST_ARCH
from cutlass_backend.options import Options, portable
from cutlass_backend.report_data import Entry
from cutlass_backend.runtime.program import Program, binary_keys
from cutlass_backend.version import fingerprint

GraphPass: Any = InferenceAwarePass or CustomGraphPass


def run_passes(passes: Sequence[Callable[..., None]], graph: Graph, is_inference: bool) -> None:
    """Calls the user's own passes as Inductor would."""
    for each in passes:
        if InferenceAwarePass and isinstance(each, InferenceAwarePass):
            each(graph, is_inference=is_inference)
        else:
            each(graph)


def uuid_of(passes: Sequence[Callable[..., None]]) -> str | None:
    """A cache key for the user's own passes, or None if one of them has none."""
    keys = [isinstance(each, CustomGraphPass) and each.uuid() for each in passes]
    return repr(keys) if all(keys) else None


def rules_for(options: Options) -> Rules:
    families = [family for name, family in FAMILIES.items() if name in options.contenders]
    return Rules(
        epilogues=options.epilogue_fusion,
        aux_inputs=options.aux_inputs,
        round_every_op=inductor_config.emulate_precision_casts,
        host_tensors=not inductor_config.triton.cudagraphs,
        forms=frozenset(form for family in families for form in family.forms),
        reductions=any(family.reduces for family in families) and not TorchSettings.current().batch_invariant,
        norms=any(Role.NORM in family.roles for family in families),
        dynamic_rows=not is_packaging(),  # a package has no formula for the size of partial results, and no fallback
        in_place=not (inductor_config.cpp_wrapper or inductor_config.fx_wrapper or is_packaging()),
    )


def _by_device(plans: Sequence[GemmPlan], options: Options) -> dict[tuple[int, Options], list[GemmPlan]]:
    """The plans that have a task, by their device's index and the options that apply to them."""
    groups = defaultdict(list)
    for plan in plans:
        if plan.task:
            operands = plan.layouts[0].fusion.product.multiplied.native
            groups[value_of(plan.gemm).device.index, options_in_effect(options, operands)].append(plan)
    return groups


def _are_stored(plans: Sequence[GemmPlan], options: Options) -> list[bool]:
    """For each distinct task, whether the cache has its decision."""
    return [
        tuner.stored_decision(task, allowed, Gpu(index).device) is not None
        for (index, allowed), group in _by_device(plans, options).items()
        for task in {plan.task for plan in group if plan.task}
    ]


def decide(plans: Sequence[GemmPlan], options: Options) -> list[Decision]:
    """A decision for each plan. Identical layers are one task."""
    decisions = {}
    for (index, allowed), group in _by_device(plans, options).items():
        gpu = Gpu(index)
        if gpu.device.arch < OLDEST_ARCH:
            reason = f"{gpu.device.name} is sm_{gpu.device.arch}, and our kernels need sm_{OLDEST_ARCH} or later"
            warn_once(f'the model runs on Inductor: {reason}. On this GPU, use backend="inductor"')
            decisions.update({plan: Decision(reason=reason) for plan in group})
            continue
        with real_tensors():
            counts = Counter(plan.task for plan in group if plan.task)
            decided = tuner.decide({plan.task: plan.baseline for plan in group if plan.task}, allowed, gpu, counts)
        decisions.update({plan: decided[plan.task] for plan in group if plan.task})
    return [decisions.get(plan) or Decision(reason=plan.reason) for plan in plans]


def _change_tentatively(graph: Graph, options: Options) -> None:
    if options.epilogue_fusion:
        pieces.cut_all(graph)
        if rules_for(options).in_place:
            streams.move_all(graph)


def _rewrite(graph: Graph, kept: Mapping[GemmPlan, Decision], entries: Sequence[Entry], options: Options) -> None:
    rewriter = Rewriter(graph)
    for (plan, decision), entry in zip(kept.items(), entries, strict=True):
        log.debug("%s, %s: %s", entry.place, entry.sizes, entry.reason or entry.winner)
        if decision.variant is not None:
            choice = plan.layouts[decision.variant]
            rewriter.replace(choice, Program(choice.fusion, decision.choices, decision.pointwise, options))
    rewriter.finish()


def _entries_behind(decisions: Sequence[Decision]) -> list[tuple[Kind, str]]:
    """What another process needs from the cache to reach these decisions with no tuning and no compiler."""
    binaries = [key for decision in decisions for key in binary_keys(decision.choices, decision.pointwise)]
    return [(Kind.DECISION, each.key) for each in decisions if each.key] + [(Kind.BINARY, key) for key in binaries]


def _generate_standalone(plans: Sequence[GemmPlan], decisions: Sequence[Decision], options: Options) -> None:
    samples = {
        Sample(choice.binary.spec, workload, choice.order)
        for plan, decision in zip(plans, decisions, strict=True)
        if plan.task and decision.variant is not None
        for choice, workload in zip(decision.choices, plan.task.variants[decision.variant].workloads, strict=True)
        if choice.binary
    }
    try:
        with Pool(options) as pool:
            for path in standalone.generate(samples, pool):
                log.warning("cutlass_backend: wrote the standalone program %s, and its source beside it", path)
    except CutlassBackendError as error:
        warn_once(f"no standalone program was generated: {error}")


@dataclass(frozen=True)
class FusionPass(GraphPass):
    """It holds its options, because a backward graph is compiled long after the call that they were given to."""

    options: Options
    previous: tuple[Callable[[Graph], None], ...] = ()  # the user's own passes, which run first

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        run_passes(self.previous, graph, is_inference)
        options = options_in_effect(self.options)
        if is_packaging():
            options = admission.contenders_for_a_package(options)
        cache = self._open_cache()

        def are_decided() -> list[bool]:
            return _are_stored(self.plan(graph, options), options)

        unused.remove_pointwise(graph)
        noted = savings.noted(graph)  # a node that carries a note may be fused away
        saved.restore_strides(graph)
        with decompose.taken_apart(graph):
            first_calls = FirstCalls(graph, cache)
            _change_tentatively(graph, options)
            borrows = first_calls.is_dynamic and not receipt.can_tune(options)
            first_call, values = first_calls.best_stored(are_decided) if borrows else (None, {})
            with first_called_with(values):
                kept, decisions = self._settle(graph, options)
                entries = [describe(plan, decision) for plan, decision in kept.items()]
                _rewrite(graph, kept, entries, options)
        transposed.keep_column_major(graph)
        at_once.leave_to_aten(graph)
        shared.store_the_required(graph)
        if options.epilogue_fusion and (planned := [plan.layouts[0].fusion for plan in kept if plan.layouts]):
            if any(fusion.product.groups for fusion in planned):
                short_sums.unroll(graph)
            quantising.arrange(graph)
            if rules_for(options).in_place:
                cats.store_pieces_in_place(graph)
            noted = savings.noted(graph) | noted

        used = _entries_behind(decisions)
        if used and (first_call := first_call or first_calls.store_own()):
            used.append((Kind.FIRST_CALL, first_call))
        if entries:
            rewrites = describe_rewrites(noted, [plan.gemm for plan in kept])
            used.append((Kind.REPORT, reporting.record(entries, cache, rewrites)))
            undecided = next((each.reason for each in decisions if not each.cacheable), None)
            receipt.issue(used, options, bool(undecided or (borrows and not first_call)), undecided)
        if options.generate_standalone and any(entry.taken for entry in entries):
            _generate_standalone(list(kept), list(kept.values()), options)

    def _settle(self, graph: Graph, options: Options) -> tuple[dict[GemmPlan, Decision], list[Decision]]:
        """The final plans with their decisions, and all the decisions that led to those."""
        decisions: list[Decision] = []
        while True:
            plans = self.plan(graph, options)
            if tentative.withdraw(graph, plans, taken={plan: plan.layouts for plan in plans if plan.task}):
                continue
            decided = dict(zip(plans, self.decide(plans, options), strict=True))
            if is_packaging():
                decided = {plan: admission.for_a_package(plan, each, options) for plan, each in decided.items()}
            kept = alternatives.keep_best(decided)
            decisions += decided.values()
            won = {plan: [plan.layouts[each.variant]] for plan, each in kept.items() if each.variant is not None}
            if not tentative.withdraw(graph, plans, taken=won):
                return kept, decisions

    def _open_cache(self) -> Cache:
        """Gets it ready for the graph that is about to be compiled, or loaded from Inductor's cache."""
        cache = Cache(self.options.cache_dir)
        folders.remember(self.options)
        artifacts.receive(cache)
        return cache

    def plan(self, graph: Graph, options: Options) -> list[GemmPlan]:
        return plan_graph(graph, options, rules_for(options))

    def decide(self, plans: Sequence[GemmPlan], options: Options) -> list[Decision]:
        return decide(plans, options)

    def uuid(self) -> Any:
        """Part of the key under which Inductor caches a graph, equal on all machines. None stops it from caching."""
        if (earlier := uuid_of(self.previous)) is None:
            return None
        # Inductor asks for the key just before it looks a graph up. If it finds one, this is all that we are asked.
        self._open_cache()
        judge_cached_graphs(functools.partial(receipt.accept, options=self.options))
        return serial.digest(fingerprint(), portable(self.options), TorchSettings.current(), earlier)
