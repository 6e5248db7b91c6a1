"""Kernels for the launches that the pass makes of small functions, to run with no tuner in between."""

import random

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import KernelSpec, TileOrder
from tests.support import cpu, forms, heads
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


def _case(name):
    return lambda: (forms.BY_NAME[name].function, forms.BY_NAME[name].arguments(forms.M))


# name: what makes a function and its arguments
FUNCTIONS = {
    **{name: make for name, (make, _) in heads.CASES.items()},
    "dropout": lambda: (_dropout, (r(2, 100, 64), r(2, 64, 176))),
    "loss": _case("loss"),
    "masked softmax": lambda: (_masked_softmax, (r(100, 64), r(130, 64), r(130))),
    "lora": _case("lora"),
}


def trial(name, seed=0, family="lean"):
    """A kernel with a random tiling for the function's largest launch, and a run of it."""
    rng, (function, arguments) = random.Random(f"{name} {seed}"), FUNCTIONS[name]()
    _, fusion_pass = cpu.rewritten(function, [argument.cpu() for argument in arguments], contenders=[family])
    plan = max((plan for plan in fusion_pass.plans if plan.task), key=lambda plan: plan.sizes.volume)
    (workload,) = plan.task.variants[0].workloads
    problem = FAMILIES[family].accept(classify(workload.fusion, geometry_of(workload)), 90)
    tiling = rng.choice([*FAMILIES[family].tilings(problem, 90)])
    order = TileOrder(rng.choice([1, 2]), rng.random() < 0.5, splits=2 if tiling.splits_k else 1)
    return Trial(KernelSpec(family, problem, tiling, fast_math=True), ((workload, order),))
