"""Kernels for the launches that the pass makes of small functions, to run with no tuner in between."""

import itertools
import random
import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from cutlass_backend.inductor.prepare import pieces
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import KernelSpec, Schedule, TileOrder
from tests.support import cpu, decoding, forms, heads, norms, quantised
from tests.support.cases import r
from tests.support.sweep import Trial


def _dropout(x, w):
    """As Inductor has it by the time of our pass."""
    y = torch.bmm(x, w)
    seed = inductor_prims.lookup_seed(inductor_prims.seeds(2, x.device), 1)
    mask = inductor_prims.random(y.shape, seed, "rand").to(y.dtype) > 0.3
    return F.relu(y) * mask, mask


def _masked_softmax(x, w, bias):
    return inductor_prims.prepare_softmax_online(torch.where(bias > 0, F.linear(x, w), -torch.inf).float(), 1)


def _narrow_with_sums():
    function, arguments, _ = quantised.CASES["gated int4"]
    return lambda *xs: (y := function(*xs), y.float().sum(0), y.float().amax(1)), arguments(40)


def _case(name):
    return lambda: (forms.BY_NAME[name].function, forms.BY_NAME[name].arguments(forms.M))


def _quantised(name, rows):
    function, arguments, _ = quantised.CASES[name]
    return lambda: (function, arguments(rows))


def _functional(make):
    def made():
        function, arguments = make()
        return torch.func.functionalize(function), arguments

    return made


# Gates and siblings have the same kernels for all 8-bit weights, and a chunked gate has those of any other gate.
_QUANTISED = [name for name in quantised.CASES if not re.match("chunked|(gated|sibling) (fp8|int8 op)", name)]

# The first of two launches that share a norm.
STARTS = {f"start of deferred, {kind}": 0 for kind in ("gated", "gated int4", "sibling int8")}

# name: what makes a function and its arguments
FUNCTIONS = {
    **{name: make for name, (make, _) in heads.CASES.items()},
    **{name: make for name, make in decoding.NORMS.items() if name != "torch's norm"},  # its trace adds in place
    **{name: _functional(make) for name, make in decoding.CACHES.items()},
    **{name: make for name, make in decoding.DEFERRED.items() if "few rows" not in name},
    **norms.CASES,
    "dropout": lambda: (_dropout, (r(2, 100, 64), r(2, 64, 176))),
    "loss": _case("loss"),
    "masked softmax": lambda: (_masked_softmax, (r(100, 64), r(130, 64), r(130))),
    "lora": _case("lora"),
    "gated lora": lambda: (forms.lora_swiglu, forms.several_adapted(forms.M, 2, torch.float32)),
    "sibling lora": lambda: (forms.lora_projections, forms.several_adapted(forms.M, 3)),
    **{name: _quantised(name, rows) for name, rows in zip(_QUANTISED, itertools.cycle([208, 16]))},
    **{name: decoding.DEFERRED[name.removeprefix("start of ")] for name in STARTS},
    "blocks with many steps": lambda: (
        quantised.block_linear,
        (*quantised.in_blocks(70, 4608, 1), *quantised.in_blocks(144, 4608, 128)),
    ),
    "int4 with sums of columns": _narrow_with_sums,
}


def trial(name, seed=0, family="lean"):
    preferred, launch = (
        Schedule.CO_RESIDENT if seed % 2 else None,
        -1 if name in decoding.DEFERRED else STARTS.get(name),
    )
    return trial_of(*FUNCTIONS[name](), f"{name} {seed}", family, preferred, launch)


def trial_of(function, arguments, seed, family="lean", preferred=None, launch=None):
    """A kernel for that launch or the largest, and a run of it. Its tiling is random, of that schedule if any is."""
    rng = random.Random(seed)
    fusion_pass, graph = cpu.cpu_pass(contenders=[family]), trace(function, [x.cpu() for x in arguments]).graph
    pieces.cut_all(graph)
    plans = [plan for plan in fusion_pass.plan(graph, fusion_pass.options) if plan.task]
    plans = [plan for plan in plans if not any(plan in other.instead_of for other in plans)]
    plan = max(plans, key=lambda plan: plan.sizes.volume) if launch is None else plans[launch]
    (workload,) = plan.task.variants[0].workloads
    if plan.sizes.m <= 16:
        workload = replace(workload, fusion=replace(workload.fusion, swapped=True))
    problem = FAMILIES[family].accept(classify(workload.fusion, geometry_of(workload)), 90)
    tilings = [*FAMILIES[family].tilings(problem, 90)]
    tiling = rng.choice([each for each in tilings if each.schedule is preferred] or tilings)
    order = TileOrder(rng.choice([1, 2]), rng.random() < 0.5, splits=2 if tiling.splits_k else 1)
    return Trial(KernelSpec(family, problem, tiling, fast_math=True), ((workload, order),))


def expected(fusion, arguments):
    """What the outputs must hold, in float64. A trial's cache has only the positions that are written."""
    results = iter(interpreter.run(fusion, arguments, torch.float64))
    return [
        result[:, interpreter.positions(output, part.arguments(flat).inputs).argsort()] if output.cached else result
        for part, flat in fusion.apart(arguments)
        for output, result in zip(part.outputs, results, strict=False)
    ]
