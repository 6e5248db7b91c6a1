"""Turns each GEMM of a graph into a task for the tuner, or into a reason to leave it alone."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import INDUCTOR, Baseline, Task
from cutlass_backend.errors import UnsupportedError, log
from cutlass_backend.inductor import symbolic
from cutlass_backend.inductor.baseline import compile_region
from cutlass_backend.inductor.matcher import Matcher
from cutlass_backend.inductor.region import Region, Rules, operands
from cutlass_backend.inductor.survey import GEMMS, Survey
from cutlass_backend.inductor.symbolic import Values, concrete, value_of
from cutlass_backend.inductor.variants import Arrangement, riding_surcharge, variants
from cutlass_backend.ir.problem import Sizes, sizes_of
from cutlass_backend.options import Options

aten = torch.ops.aten

_REPORTED = (aten._int_mm, aten._scaled_mm, aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_WORTH_TUNING = 2**30  # multiply-adds
_LARGE_OPERAND = 2**23  # elements: reading them takes as long, however few rows the other operand has
_FILLS_A_GPU = 2**22  # output elements: about two waves of tiles


@dataclass
class Plan:
    """For one GEMM: a task with an arrangement for each of its variants, or a reason."""

    gemm: Node
    sizes: Sizes | None = None
    reason: str | None = None
    task: Task | None = None
    arrangements: list[Arrangement] = field(default_factory=list)
    baseline: Baseline | None = None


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


def _sizes_at(a: Tensor, b: Tensor, values: Values) -> Sizes:
    return sizes_of(*([concrete(size, values) for size in tensor.shape] for tensor in (a, b)))


def _check_size(sizes: Sizes, options: Options) -> None:
    least = _WORTH_TUNING if options.min_gemm_size is None else options.min_gemm_size
    streams = options.min_gemm_size is None and sizes.batch * max(sizes.m, sizes.n) * sizes.k >= _LARGE_OPERAND
    if sizes.volume < least and not streams:
        raise UnsupportedError(f"B*M*N*K = {sizes.volume} is below min_gemm_size = {least}")


def _is_dynamic(region: Region) -> bool:
    tensors = [value for value in map(value_of, region.arguments) if isinstance(value, Tensor)]
    return not all(isinstance(n, int) for x in tensors for n in (*symbolic.shape_of(x), *symbolic.strides_of(x)))


def _wins_untimed(regions: list[Region], sizes: Sizes) -> bool:
    """Whether fusing surely saves a whole pass over memory, on a GEMM that is large enough to run well."""
    fusion = regions[0].fusion
    saves_a_pass = fusion.epilogue.ops not in ([], ["add"]) or any(read.is_full for read in fusion.inputs)
    return len(regions) == 1 and saves_a_pass and sizes.batch * sizes.m * sizes.n >= _FILLS_A_GPU


def _fill(plan: Plan, survey: Survey, options: Options, rules: Rules, any_device: bool) -> None:
    if plan.gemm.target not in GEMMS:
        raise UnsupportedError(f"{plan.gemm.target} is not supported")
    a, b = map(value_of, operands(plan.gemm))
    plan.sizes = _sizes_at(a, b, {})
    if a.device.type != "cuda" and not any_device:
        raise UnsupportedError(f"it runs on {a.device.type}, not on a CUDA device")
    if a.dtype not in (torch.float16, torch.bfloat16) or a.layout is not torch.strided or b.layout is not torch.strided:
        raise UnsupportedError(f"its operands are {a.dtype}; only dense float16 and bfloat16 are supported")
    if options.contenders == (INDUCTOR,):
        raise UnsupportedError("Inductor is the only contender")
    if plan.sizes.volume == 0:
        raise UnsupportedError("the GEMM is empty")
    sizes = _sizes_to_tune(a, b, options)
    _check_size(max((_sizes_at(a, b, values) for values in sizes), key=lambda each: each.volume), options)

    regions = Matcher(plan.gemm, survey, rules).regions()
    contested = INDUCTOR in options.contenders
    if contested and torch.are_deterministic_algorithms_enabled():
        # Our kernels all give the same bits, but not cuBLAS's, so a race between the two must not decide.
        if not _wins_untimed(regions, plan.sizes):
            raise UnsupportedError("deterministic algorithms are on, and only a race could show that we are faster")
        contested = False
    found = variants(regions, sizes, survey, thorough=options.max_autotune and contested)
    if not contested:
        found = dict(list(found.items())[:1])

    # What Inductor would run on its own is the shortest region, with the rest riding in its neighbours.
    rival = tuple(riding_surcharge(regions[-1], regions[0], survey, values) for values in sizes) if contested else None
    plan.task = Task(tuple(found), rival, _is_dynamic(regions[0]))
    plan.arrangements = list(found.values())
    plan.baseline = lambda index: compile_region(regions[-1], sizes[index])


def plan_graph(graph: Graph, options: Options, rules: Rules, any_device: bool = False) -> list[Plan]:
    """In the graph's order. Later GEMMs choose first: work that needs two products can only go to the later one."""
    plans = [Plan(node) for node in graph.nodes if getattr(node.target, "overloadpacket", None) in _REPORTED]
    if plans:
        survey = Survey(graph)
        for plan in reversed(plans):
            try:
                _fill(plan, survey, options, rules, any_device)
            except UnsupportedError as error:
                log.debug("%s is left to Inductor: %s", plan.gemm, error)
                plan.reason = str(error)
    return plans
