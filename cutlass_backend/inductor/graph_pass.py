"""The post-grad pass: plan, tune, rewrite, report."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from cutlass_backend import reporting, serial
from cutlass_backend.autotune import standalone, tuner
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.task import Decision, Sample
from cutlass_backend.errors import CacheError, CutlassBackendError, ToolchainError, log, warn_once
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.compat import CustomGraphPass, InferenceAwarePass, inductor_config, real_tensors
from cutlass_backend.inductor.entries import describe
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.lower.rewrite import Rewriter
from cutlass_backend.inductor.plan import alternatives
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.inductor.prepare import decompose, saved
from cutlass_backend.inductor.settings import TorchSettings, options_in_effect
from cutlass_backend.jit import toolchain
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.kernels import FAMILIES, OLDEST_ARCH
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Program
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
    )


def decide(plans: Sequence[GemmPlan], options: Options) -> list[Decision]:
    """A decision for each plan. Identical layers are one task."""
    by_device = defaultdict(list)
    for plan in plans:
        if plan.task:
            operands = plan.layouts[0].fusion.product.multiplied.native
            by_device[value_of(plan.gemm).device.index, options_in_effect(options, operands)].append(plan)
    decisions = {}
    for (index, allowed), group in by_device.items():
        gpu = Gpu(index)
        if gpu.device.arch < OLDEST_ARCH:
            reason = f"{gpu.device.name} is sm_{gpu.device.arch}, and our kernels need sm_{OLDEST_ARCH} or later"
            warn_once(f'the model runs on Inductor: {reason}. On this GPU, use backend="inductor"')
            decisions.update({plan: Decision(reason=reason) for plan in group})
            continue
        with real_tensors():
            decided = tuner.decide({plan.task: plan.baseline for plan in group if plan.task}, allowed, gpu)
        decisions.update({plan: decided[plan.task] for plan in group if plan.task})
    return [decisions.get(plan) or Decision(reason=plan.reason) for plan in plans]


def _can_tune(options: Options) -> bool:
    try:
        toolchain.check_present(options)
    except ToolchainError:
        return False
    return not options.frozen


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
        saved.restore_strides(graph)
        with decompose.taken_apart(graph):
            plans = self.plan(graph, options)
            decided = dict(zip(plans, self.decide(plans, options), strict=True))
            kept = alternatives.keep_best(decided)
            plans, decisions = list(kept), list(kept.values())
            entries = [describe(plan, decision) for plan, decision in zip(plans, decisions, strict=True)]
            rewriter = Rewriter(graph)
            for plan, decision, entry in zip(plans, decisions, entries, strict=True):
                log.debug("%s, %s: %s", entry.place, entry.sizes, entry.reason or entry.winner)
                if decision.variant is not None:
                    choice = plan.layouts[decision.variant]
                    program = Program(choice.fusion, decision.choices, decision.pointwise, options)
                    rewriter.replace(choice, program)
            rewriter.finish()

        cache = Cache(options.cache_dir)
        if entries:
            reporting.record(entries, cache)
        if not all(decision.cacheable for decision in decided.values()) and _can_tune(options):
            with contextlib.suppress(CacheError):
                cache.end_epoch()  # changes our uuid, so that Inductor's cache does not keep this unfused graph
        if options.generate_standalone and any(entry.taken for entry in entries):
            _generate_standalone(plans, decisions, options)

    def plan(self, graph: Graph, options: Options) -> list[GemmPlan]:
        return plan_graph(graph, options, rules_for(options))

    def decide(self, plans: Sequence[GemmPlan], options: Options) -> list[Decision]:
        return decide(plans, options)

    def uuid(self) -> Any:
        """Part of the key under which Inductor caches a graph. None stops it from caching."""
        if (earlier := uuid_of(self.previous)) is None:
            return None
        cache = Cache(self.options.cache_dir)
        epoch = cache.epoch()
        # If nothing can be tuned, the graph depends on which decisions are stored.
        stored = None if _can_tune(self.options) and os.access(cache.root, os.W_OK) else cache.keys(Kind.DECISION)
        return serial.digest(fingerprint(), self.options, TorchSettings.current(), epoch, stored, earlier)
