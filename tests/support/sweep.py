"""Seeded random workloads that reach every kind of operand, input and output."""

import random
from dataclasses import dataclass

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, covers, geometry_of
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.ir.reduction import Combine, Reduction
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import STREAM_K, KernelSpec, Schedule, TileOrder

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
    runs: tuple[tuple[Workload, TileOrder], ...]


BF16, F16, F32, E4M3, E5M2, I8 = DType.BF16, DType.F16, DType.F32, DType.E4M3, DType.E5M2, DType.I8

_HALVES = [Product(BF16, BF16), Product(F16, F16)]
PRODUCTS = {
    "collective": _HALVES,
    "sm80": [*_HALVES, *_HALVES, Product(F32, F32), Product(I8, I8)],
    "lean": [
        *_HALVES * 3,
        Product(F32, F32),
        Product(I8, I8),
        Product(E4M3, E4M3),
        Product(E5M2, E4M3, fast_accumulation=True),
        Product(E4M3, E5M2),
        *(Product(BF16, I8), Product(I8, F16), Product(BF16, E4M3), Product(F16, E5M2)),
        *(Product(half, half, Form.GATED, 2) for half in (BF16, F16)),
        Product(E4M3, E4M3, Form.GATED, 2, fast_accumulation=True),
        *(Product(BF16, BF16, form, parts) for form in (Form.SUMMED, Form.SIBLINGS) for parts in (2, 3)),
        Product(I8, I8, Form.SUMMED, 2),
    ],
}


# The seeds from JOINING_ROWS on have these, whose parts a kernel joins along M.
JOINING_ROWS = 1000
_NARROW = [Product(BF16, I8, Form.GATED, 2), Product(F16, E4M3, Form.SIBLINGS, 3), Product(F16, I8, Form.SIBLINGS, 2)]

# Those from CO_RESIDENT on have that schedule, and so narrow weights.
CO_RESIDENT = 2000
SLICED = CO_RESIDENT + 100  # and from here on, sliced-K
_MIXED = [*_NARROW, Product(BF16, I8), Product(BF16, E4M3)]


def _fusion(rng, product, kinds, family):
    half = product.multiplied if product.multiplied.is_half else BF16
    builder, inputs = Builder(), []
    value = acc = builder.accumulator(product.accumulator)
    if I8 in (product.a, product.b):
        value = builder.apply("mul", value, builder.constant(2**-8 if product.a is product.b else 2**-3))
    if product.form is Form.GATED:
        value = builder.apply("mul", builder.apply("tanh", value), builder.accumulator(index=1))
    for index, kind in enumerate(kinds):
        others = [F32, DType.I64] if kind == "by_value" else [half] * 4 + [F32, DType.BOOL, DType.I64, E4M3]
        inputs.append(Input(rng.choice(others), INPUTS[kind][0], by_value=kind == "by_value"))
        value = builder.apply(rng.choice(["add", "sub", "mul"]), value, builder.input(index, inputs[-1].dtype))
    activated = builder.apply(rng.choice(["relu", "tanh", "sigmoid", "gelu_tanh", "normal_cdf", "neg"]), value)
    results, extras = [(activated, rng.choice([half, half, F32]))], [(value, half), (value, rng.choice([E4M3, E5M2]))]
    if not product.multiplied.is_fp8:  # whose sums are not exact
        positive = builder.apply("gt", acc, builder.constant(0.0))
        extras += [(positive, DType.BOOL), (positive, DType.I32)]
    results += rng.sample(extras, rng.choice([0, 0, 1, 1] if product.form is Form.SIBLINGS else [0, 0, 1, 2]))
    column_major = rng.random() < 0.3
    outputs = [
        Output(
            dtype, column_major ^ (i > 0 and rng.random() < 0.2), (family, i) == ("collective", 0) or rng.random() < 0.7
        )
        for i, (_, dtype) in enumerate(results)
    ]
    if family != "sm80" and not product.is_mixed and not column_major and rng.random() < 0.45:
        small = builder.apply("mul", builder.apply("sigmoid", value), builder.constant(0.1))
        near_one = builder.apply("add", small, builder.constant(0.95))
        for over_rows in rng.sample([True, False], rng.randint(1, 2)):
            combine = rng.choice([each for each in Combine if each is not Combine.SUM_EXP])
            results.append((near_one if combine is Combine.PRODUCT else value, F32))
            outputs.append(Output(F32, not over_rows, reduction=Reduction(combine, over_rows)))
    epilogue = builder.finish([builder.for_output(*result) for result in results])
    copies = product.parts if product.form is Form.SIBLINGS else 1
    swapped = family != "collective" and rng.random() < 0.15
    return Fusion(product, tuple(inputs) * copies, tuple(outputs) * copies, epilogue, swapped)


def trial(family, seed, launches):
    """One kernel, and `launches` workloads of different sizes for it."""
    rng = random.Random(f"{family} {seed}")
    products = PRODUCTS[family] if seed < JOINING_ROWS else _NARROW if seed < CO_RESIDENT else _MIXED
    names, product = list(INPUTS), products[seed % len(products)]
    extra = rng.choice([0, 1, 1, 2] + [4] * (product.form is not Form.SIBLINGS))
    kinds = [names[seed % len(names)], *rng.choices(names + ["full", "row"] * 4, k=extra)]
    fusion = _fusion(rng, product, kinds, family)
    any_layout = [dtype.is_half or (dtype, family) == (F32, "sm80") for dtype in (product.a, product.b)]
    majors = (any_layout[0] and rng.random() < 0.5, not any_layout[1] or rng.random() < 0.5)
    padded = family != "sm80" or product.a is I8 or rng.random() < 0.4
    batched = rng.random() < 0.5
    unit = (16 if product.form is Form.SIBLINGS else rng.choice([1, 16])) * (
        PERIOD if _SPLIT.intersection(kinds) else 1
    )

    def workload(largest):
        def side():
            return unit * rng.randint(2, max(largest // unit, 2))

        def depth():
            return rng.choice([rng.randint(2, 64), rng.randint(65, 300), rng.randint(300, 1100)])

        batch, m, n, k = rng.randint(2, 4) if batched else 1, side(), side(), depth()
        operands, inputs = [], []
        for part in range(product.parts):
            n = side() if product.form is Form.SIBLINGS else n
            k = depth() if product.form is Form.SUMMED else k
            shapes = [(batch, m, k)[not batched :], (batch, k, n)[not batched :]]
            for shape, dtype, major in zip(shapes, (product.a, product.b), majors, strict=True):
                operands.append(Layout(shape, matrix_strides(shape, dtype, major, padded)))
            inputs += [INPUTS[kind][1](batch, m, n) for kind in kinds if part < fusion.copies]
        return Workload(fusion, (*operands, *inputs))

    def problem_of(each):
        return classify(fusion, geometry_of(each))

    first = workload(3000 // product.parts)  # several tiles for each block
    problem, workloads = FAMILIES[family].accept(problem_of(first), 90), [first]
    while len(workloads) < launches:
        if covers(problem, problem_of(other := workload(rng.choice([40, 300, 700, 2000])))):
            workloads.append(other)
    tilings = FAMILIES[family].tilings(problem, 90)
    if seed >= CO_RESIDENT:
        tilings = [
            each for each in tilings if (each.slices > 1 if seed >= SLICED else each.schedule is Schedule.CO_RESIDENT)
        ]
    tiling = rng.choice([*tilings])
    splits = [STREAM_K, 2, 3, 7, STREAM_K, 1] if tiling.splits_k else [1]
    orders = [TileOrder(rng.choice([1, 2, 4, 8]), rng.random() < 0.5, splits[i % len(splits)]) for i in range(launches)]
    return Trial(KernelSpec(family, problem, tiling, fast_math=True), tuple(zip(workloads, orders, strict=True)))


LEAN = [
    ("lean", seed, 5)
    for seed in (*range(184), *(first + i for first in (JOINING_ROWS, CO_RESIDENT, SLICED) for i in range(12)))
]
COLLECTIVE = [("collective", seed, 6) for seed in range(14)]
SM80 = [("sm80", seed, 5) for seed in range(42)]
POINTWISE = [seed for _, seed, _ in SM80 if PRODUCTS["sm80"][seed % len(PRODUCTS["sm80"])].a.is_half]
STANDALONE = [*(("lean", seed) for seed in (6, 7, 10, 20, 34, 48, 62)), ("collective", 6)]
