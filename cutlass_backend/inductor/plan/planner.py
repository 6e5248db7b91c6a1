"""Turns each GEMM of a graph into a task for the tuner, or into a reason to leave it alone."""

import importlib.util
from dataclasses import replace

from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import INDUCTOR, Task
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor.aten import symbolic
from cutlass_backend.inductor.aten.gemms import is_gemm_like, operands
from cutlass_backend.inductor.aten.symbolic import Values, concrete, is_static, value_of
from cutlass_backend.inductor.compat import inductor_config
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo, wants_eager
from cutlass_backend.inductor.graph.pending_view import Argument
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.match import placement
from cutlass_backend.inductor.match.casts import with_cast
from cutlass_backend.inductor.match.forms import Forms
from cutlass_backend.inductor.match.matcher import Match, Matcher
from cutlass_backend.inductor.plan import siblings
from cutlass_backend.inductor.plan.contenders import Contenders
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.variants import Variants
from cutlass_backend.inductor.settings import TorchSettings
from cutlass_backend.ir.problem import Sizes, joined, part_sizes, sizes_of
from cutlass_backend.ir.product import Form
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import DEFAULT_ARCH
from cutlass_backend.options import Options
from cutlass_backend.runtime.dispatch import describe_device

_WORTH_TUNING = 2**30  # multiply-adds
_LARGE_OPERAND = 2**23  # elements: reading them takes as long, however few rows the other operand has
_FILLS_A_GPU = 2**22  # output elements: about two waves of tiles


def _sizes_to_tune(a: Tensor, b: Tensor, options: Options) -> list[Values]:
    """Values for the symbols in a GEMM's sizes, one set for each distinct size."""
    dims = {"batch": a.shape[0] if a.dim() == 3 else 1, "m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1]}
    distinct: dict[tuple[int, ...], Values] = {}
    for wanted in options.tune_sizes:
        values: Values = {}
        for name, size in dims.items():
            if target := getattr(wanted, name):
                values = symbolic.solve(size, target, values)
        distinct.setdefault(tuple(concrete(size, values) for size in dims.values()), values)
    return list(distinct.values()) or [{}]


def _sizes_at(group: GemmGroup, values: Values) -> Sizes:
    def shape(operand: Argument) -> list[int]:
        return [concrete(size, values) for size in value_of(operand).shape]

    return joined([part_sizes(part.map(shape)) for part in group.parts], group.product.form)[0]


def _check_size(sizes: Sizes, options: Options) -> None:
    least = _WORTH_TUNING if options.min_gemm_size is None else options.min_gemm_size
    streams = options.min_gemm_size is None and sizes.batch * max(sizes.m, sizes.n) * sizes.k >= _LARGE_OPERAND
    if sizes.volume < least and not streams:
        raise UnsupportedError(f"B*M*N*K = {sizes.volume} is below min_gemm_size = {least}")


def _wins_untimed(match: Match, sizes: Sizes) -> bool:
    """Whether fusing surely saves a whole pass over memory, on a GEMM that is large enough to run well."""
    fusion = match.whole.fusion
    saves_a_pass = fusion.epilogue.ops not in ([], ["add"]) or any(read.is_full for read in fusion.inputs)
    neighbour_helps = len(match.baseline.members) < len(match.whole.members)
    return saves_a_pass and not neighbour_helps and sizes.batch * sizes.m * sizes.n >= _FILLS_A_GPU


class _Planner:
    def __init__(self, graph: Graph, gemms: list[Node], options: Options, rules: Rules, any_device: bool) -> None:
        self._options, self._rules, self._any_device = options, rules, any_device
        self.info = GraphInfo(graph)
        self.forms, self._settings = Forms(gemms, self.info), TorchSettings.current()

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
        a, b = map(value_of, operands(gemm))
        plan.sizes = sizes_of(*([concrete(size) for size in operand.shape] for operand in (a, b)))
        if a.device.type != "cuda" and not self._any_device:
            raise UnsupportedError(f"it runs on {a.device.type}, not on a CUDA device")
        group = GemmGroup.of(gemm)
        if options.contenders == (INDUCTOR,):
            raise UnsupportedError("Inductor is the only contender")
        if wants_eager(gemm):
            raise UnsupportedError("it is marked to run as ATen's own kernel")
        if self._settings.batch_invariant and INDUCTOR in options.contenders:
            raise UnsupportedError("batch_invariant is on, and which kernel is faster depends on the number of rows")
        if plan.sizes.volume == 0:
            raise UnsupportedError("the GEMM is empty")
        plan.tuned_at = _sizes_to_tune(a, b, options)

        if not group.product.a.in_kernels:
            if "cublaslt" not in options.contenders or not importlib.util.find_spec("nvmath"):
                raise UnsupportedError(
                    f"its operands are {a.dtype}, which needs the contender cublaslt and nvmath-python"
                )
            return self._take(plan, group, replace(rules, epilogues=False))
        if mixed := with_cast(gemm, self.info):
            return self._take(plan, mixed, rules)
        for joint in self.forms.ending_in(gemm, rules) if rules.epilogues else ():
            try:
                return self._take(plan, joint, rules)
            except UnsupportedError as error:
                log.debug("%s are not %s: %s", joint.gemms, joint.product.form.name.lower(), error)
        return self._take(plan, group, rules)

    def _take(self, plan: GemmPlan, group: GemmGroup, rules: Rules) -> None:
        """Changes nothing if it raises UnsupportedError."""
        info, contenders, sizes = self.info, self.contenders(plan.gemm), _sizes_at(group, {})
        _check_size(max((_sizes_at(group, at) for at in plan.tuned_at), key=lambda each: each.volume), self._options)
        match = Matcher(group, info, rules).match()
        if INDUCTOR in self._options.contenders and not contenders.raced and not _wins_untimed(match, sizes):
            raise UnsupportedError("deterministic algorithms are on, and only a race could show that we are faster")
        variants = Variants(match, plan.tuned_at, info, contenders)
        offered, rival = variants.offered(), variants.baseline_overheads() if contenders.raced else None

        reduced = [each.region for each in offered.values() if each.region.reductions]
        for region in dict.fromkeys([match.whole, *reduced]):
            placement.record(region, info)
        placement.claim(match.whole, info)
        dynamic = not all(is_static(value_of(argument)) for argument in match.whole.arguments)
        plan.task = Task(tuple(offered), rival, dynamic, cuda_graphs=bool(inductor_config.triton.cudagraphs))
        plan.sizes, plan.layouts, plan.baseline_region = sizes, list(offered.values()), match.baseline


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
    if Form.SIBLINGS not in rules.forms:
        return plans
    return siblings.join(plans, planner.info, planner.forms.numbers, planner.contenders)
