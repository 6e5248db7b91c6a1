"""Seeded random workloads that reach every kind of operand, input and output."""

import random
from dataclasses import dataclass

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, covers, geometry_of
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import KernelSpec, Walk

PERIOD = 3  # sizes along a split axis are multiples of it


def pad(size):
    return -(-size // 16) * 16 + 16


# name: (axes, layout for a batch, M and N)
INPUTS = {
    "scalar": (((), (), ()), lambda b, m, n: Layout()),
    "row": (((), (), ((0,),)), lambda b, m, n: Layout((n,), (1,))),
    "odd_row": (((), (), ((0,),)), lambda b, m, n: Layout((n,), (1,), aligned=False)),
    "column": (((), ((0,),), ()), lambda b, m, n: Layout((m,), (1,))),
    "per_batch": ((((0,),), (), ()), lambda b, m, n: Layout((b,), (2,))),
    "batch_row": ((((0,),), (), ((1,),)), lambda b, m, n: Layout((b, n), (pad(n), 1))),
    "full": ((((0,),), ((1,),), ((2,),)), lambda b, m, n: Layout((b, m, n), (m * pad(n), pad(n), 1))),
    "shared": (((), ((0,),), ((1,),)), lambda b, m, n: Layout((m, n), (pad(n), 1))),
    "transposed": ((((0,),), ((1,),), ((2,),)), lambda b, m, n: Layout((b, m, n), (n * pad(m), 1, pad(m)))),
    "sliced": (((), ((0,),), ((1,),)), lambda b, m, n: Layout((m, n), (2 * n + 1, 2))),
    "periodic": (((), ((), (0,)), ((1,),)), lambda b, m, n: Layout((m // PERIOD, n), (pad(n), 1))),
    "per_sample": (((), ((0,), ()), ((1,),)), lambda b, m, n: Layout((PERIOD, n), (pad(n), 1))),
    "per_head": (((), (), ((0,), ())), lambda b, m, n: Layout((PERIOD,), (1,))),
    "by_value": (((), (), ()), lambda b, m, n: Layout()),
}
_SPLIT = {"periodic", "per_sample", "per_head"}


@dataclass(frozen=True)
class Trial:
    spec: KernelSpec
    runs: tuple[tuple[Workload, Walk], ...]


def _fusion(rng, kinds, family):
    half = rng.choice([DType.BF16, DType.F16])
    builder, inputs = Builder(), []
    value = builder.accumulator()
    for index, kind in enumerate(kinds):
        others = [DType.F32, DType.I64] if kind == "by_value" else [half] * 4 + [DType.F32, DType.BOOL, DType.I64]
        inputs.append(Input(rng.choice(others), INPUTS[kind][0], by_value=kind == "by_value"))
        value = builder.apply(rng.choice(["add", "sub", "mul"]), value, builder.input(index, inputs[-1].dtype))
    activated = builder.apply(rng.choice(["relu", "tanh", "sigmoid", "gelu_tanh", "normal_cdf", "neg"]), value)
    positive = builder.apply("gt", builder.accumulator(), builder.constant(0.0))
    column_major = rng.random() < 0.3
    results = [(activated, rng.choice([half, half, DType.F32]))]
    results += rng.sample([(value, half), (positive, DType.BOOL), (positive, DType.I32)], rng.choice([0, 0, 1, 2]))
    outputs = [
        Output(
            dtype, column_major ^ (i > 0 and rng.random() < 0.2), (family, i) == ("collective", 0) or rng.random() < 0.7
        )
        for i, (_, dtype) in enumerate(results)
    ]
    epilogue = builder.finish([builder.for_output(*result) for result in results])
    return Fusion(Product(half, half), tuple(inputs), tuple(outputs), epilogue)


def trial(family, seed, launches):
    """One kernel, and `launches` workloads of different sizes for it. Consecutive seeds go through the tilings."""
    rng = random.Random(f"{family} {seed}")
    names = list(INPUTS)
    kinds = [names[seed % len(names)], *rng.choices(names + ["full", "row"] * 4, k=rng.choice([0, 1, 1, 2, 4]))]
    fusion = _fusion(rng, kinds, family)
    majors = (rng.random() < 0.5, rng.random() < 0.5)
    batched, unit = rng.random() < 0.5, rng.choice([1, 16]) * (PERIOD if _SPLIT.intersection(kinds) else 1)

    def workload(largest):
        batch = rng.randint(2, 4) if batched else 1
        m, n = (unit * rng.randint(2, max(largest // unit, 2)) for _ in range(2))
        k = rng.choice([rng.randint(2, 64), rng.randint(65, 300), rng.randint(300, 1100)])
        shapes = [(batch, m, k)[not batched :], (batch, k, n)[not batched :]]
        operands = [
            Layout(s, matrix_strides(s, fusion.product.a, major, True)) for s, major in zip(shapes, majors, strict=True)
        ]
        return Workload(fusion, (*operands, *(INPUTS[kind][1](batch, m, n) for kind in kinds)))

    def problem_of(each):
        return classify(fusion, geometry_of(each))

    first = workload(3000)  # several tiles for each block
    problem, workloads = FAMILIES[family].adapt(problem_of(first), 90), [first]
    while len(workloads) < launches:
        if covers(problem, problem_of(other := workload(rng.choice([40, 300, 700, 2000])))):
            workloads.append(other)
    tilings = list(FAMILIES[family].tilings(problem, 90))
    spec = KernelSpec(family, problem, tilings[seed * 37 % len(tilings)], fast_math=True)
    return Trial(spec, tuple((each, Walk(rng.choice([1, 2, 4, 8]), rng.random() < 0.5)) for each in workloads))


LEAN = [("lean", seed, 5) for seed in range(126)]
COLLECTIVE = [("collective", seed, 6) for seed in range(14)]
STANDALONE = [*(("lean", seed) for seed in (6, 7, 10, 20, 34, 48, 62)), ("collective", 6)]
