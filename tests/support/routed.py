"""Seeded random workloads with groups, gathered operands, gathered inputs and scattered outputs."""

import random

import torch

from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.ir import indexing
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import MATRIX, ROWS, Fusion, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, covers, geometry_of
from cutlass_backend.ir.product import Form, Groups, Index, Product, Ragged, Scales
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import KernelSpec, TileOrder
from tests.support.sweep import Trial

BF16, F16, F32, E4M3, I32, I64 = DType.BF16, DType.F16, DType.F32, DType.E4M3, DType.I32, DType.I64

# (ragged axis, form, operands' type, the product's field that has an index, rows in a block of B's scales)
KINDS = [
    (Ragged.ROWS, Form.SINGLE, BF16, None),
    (Ragged.K, Form.SINGLE, BF16, None),
    (Ragged.ROWS, Form.GATED, BF16, "a_row_index"),
    (Ragged.K, Form.SINGLE, BF16, "b_k_index"),
    (Ragged.ROWS, Form.SUMMED, F16, None),
    (None, Form.SINGLE, BF16, "a_row_index"),
    (Ragged.ROWS, Form.SINGLE, E4M3, None),
    (Ragged.ROWS, Form.GATED, F16, None),
    (Ragged.ROWS, Form.SINGLE, BF16, "a_row_index"),
    (Ragged.K, Form.SINGLE, F16, "a_k_index"),
    (None, Form.SINGLE, F16, "b_row_index"),
    (None, Form.SINGLE, BF16, "b_k_index"),
    (None, Form.SINGLE, BF16, None),
    (None, Form.GATED, E4M3, "a_row_index"),
    (Ragged.K, Form.SINGLE, E4M3, None),
    (Ragged.ROWS, Form.SINGLE, E4M3, None, 128),
    (Ragged.ROWS, Form.GATED, E4M3, None, 128),
    (Ragged.K, Form.SINGLE, E4M3, None, 1),
]


def _matrix(shape, dtype, column_major=False):
    return Layout(shape, matrix_strides(shape, dtype, column_major, padded=True))


def _fusion(rng, product, extras):
    builder, inputs = Builder(), []
    value = builder.accumulator()
    if product.form is Form.GATED:
        value = builder.apply("mul", builder.apply("tanh", value), builder.accumulator(index=1))
    for extra in extras:
        if extra == "gathered":
            inputs.append(Input(I64, ROWS))
        axes = {"full": MATRIX, "gathered": MATRIX, "column": ROWS, "per_group": (((0,),), (), ((1,),))}.get(extra)
        if axes:
            inputs.append(
                Input(rng.choice([BF16, F32]), axes, row_index=len(inputs) - 1 if extra == "gathered" else None)
            )
            value = builder.apply("add", value, builder.input(len(inputs) - 1, inputs[-1].dtype))
    outputs = [Output(rng.choice([BF16, F32]), padded=True)]
    if "scattered" in extras:
        inputs.append(Input(rng.choice([I32, I64]), ROWS))
        outputs.insert(0, Output(rng.choice([BF16, F32, E4M3]), padded=True, row_index=len(inputs) - 1))
    if "direct" in extras:
        outputs.append(Output(F16, column_major=True))
    swapped = rng.random() < 0.5  # it has an effect only where kernels may exchange the operands
    return Fusion(product, tuple(inputs), tuple(outputs), builder.finish([value] * len(outputs)), swapped)


def trial(seed, launches, largest=1500):
    """One kernel, and `launches` workloads of different sizes for it."""
    rng = random.Random(f"routed {seed}")
    ragged, form, dtype, indexed, *blocks = KINDS[seed % len(KINDS)]
    count = rng.choice([1, 3, 8, 33, 70][: 3 if ragged is Ragged.K else 5])
    fields = {indexed: Index(rng.choice([I32, I64]))} if indexed else {}
    fields |= {"a_scales": Scales(F32, 1, 128), "b_scales": Scales(F32, *blocks, 128)} if blocks else {}
    product = Product(
        dtype, dtype, form, 1 + (form is not Form.SINGLE), groups=ragged and Groups(ragged, count), **fields
    )
    choices = (
        ["full", "column", "direct"]
        + ["per_group"] * bool(ragged)
        + ["gathered", "scattered"] * (ragged is not Ragged.K)
    )
    extras = rng.sample(choices, rng.randint(0, 3)) if ragged or indexed else ["gathered", "scattered"]
    fusion = _fusion(rng, product, extras)
    free = [dtype.is_half and rng.random() < 0.5 for _ in "ab"]
    a_column_major = ragged is Ragged.K or {"a_row_index": False, "a_k_index": True}.get(
        indexed, free[0] and not ragged
    )
    b_column_major = ragged is not Ragged.K and {"b_row_index": True, "b_k_index": False}.get(indexed, not free[1])
    if dtype is E4M3:
        a_column_major, b_column_major = False, True

    def workload(most):
        m, k = (rng.randint(2, most if axis is (ragged or Ragged.ROWS) else most // 4) for axis in Ragged)
        n, source = 16 * rng.randint(1, most // 64 + 1), rng.randint(2, most)
        m, k = (
            -(-size // 16) * 16 if whole else size
            for size, whole in ((m, indexed == "a_k_index"), (k, "row" in (indexed or "")))
        )
        a = {"a_row_index": (source, k), "a_k_index": (m, source)}.get(indexed, (m, k))
        b = (count,) * (ragged is Ragged.ROWS) + {"b_row_index": (k, source), "b_k_index": (source, n)}.get(
            indexed, (k, n)
        )
        selected = {"a_row_index": m, "b_row_index": n}.get(indexed, k)
        part = [_matrix(a, dtype, a_column_major), _matrix(b, dtype, b_column_major)]
        if blocks:
            steps = -(-k // 128)
            part += [_matrix((m, steps), F32, True), _matrix((*b[:-2], steps, -(-n // blocks[0])), F32)]
        part += [Layout((selected,), (rng.choice([1, 2]),))] * bool(indexed) + [Layout((count,), (1,))] * bool(ragged)
        inputs = [
            Layout((m,), (1,))
            if read.axes == ROWS
            else _matrix((count if read.axes[0] else m if read.row_index is None else 5, n), read.dtype)
            for read in fusion.inputs
        ]
        return Workload(fusion, (*part * product.parts, *inputs))

    def problem_of(each):
        return classify(fusion, geometry_of(each))

    workloads = [workload(largest)]
    problem = FAMILIES["lean"].accept(problem_of(workloads[0]), 90)
    while len(workloads) < launches:
        if covers(problem, problem_of(other := workload(rng.choice([40, largest // 3, largest])))):
            workloads.append(other)
    tiling = rng.choice([each for each in FAMILIES["lean"].tilings(problem, 90) if not each.splits_k])
    orders = [TileOrder(rng.choice([1, 2, 4]), rng.random() < 0.5) for _ in workloads]
    return Trial(KernelSpec("lean", problem, tiling, fast_math=True), tuple(zip(workloads, orders, strict=True)))


def _at_random(rng, count, length):
    return sorted(rng.randint(0, length) for _ in range(count))


# name: the offsets for a number of groups and the length of the ragged axis
ROUTINGS = {
    "random": lambda rng, count, length: [*_at_random(rng, count - 1, length), length],
    "unrouted_tail": lambda rng, count, length: _at_random(rng, count, length * 2 // 3),
    "one_takes_all": lambda rng, count, length: [0] * (count // 2) + [length] * (count - count // 2),
    "single_rows": lambda rng, count, length: [min(group + 1, length) for group in range(count)],
    "nothing_routed": lambda rng, count, length: [0] * count,
    "nonsense": lambda rng, count, length: [
        rng.choice([-(2**31), -1, 2**31 - 1, *range(length)]) for _ in range(count)
    ],
}


def arguments(workload, routing, device):
    """With NaN in all that lies past the last offset. Under "nonsense", some indices are out of range or negative."""
    fusion, rng = workload.fusion, random.Random(f"{routing} {workload.layouts}")
    flat = Tensors(torch.device(device)).arguments(workload)
    named = fusion.arguments(flat)
    (part, *_), ragged = named.parts, fusion.product.ragged
    if routing == "nonsense":
        gathered = [named.inputs[read.row_index] for read in fusion.inputs if read.row_index is not None]
        for index in [*gathered, *(part.by_slot()[slot] for slot in fusion.product.index_slots)]:
            limits = torch.iinfo(index.dtype)
            for value in (-1, -2, limits.min, limits.max, limits.max // 2 + 2):
                index[rng.randrange(len(index))] = value
    if ragged:
        whole = geometry_of(workload).whole
        length = whole.m if ragged is Ragged.ROWS else whole.k
        part.a.offsets.copy_(torch.tensor(ROUTINGS[routing](rng, whole.batch, length)))
        end = indexing.spans(part.a.offsets, length)[-1].stop
        for each in named.parts:
            if ragged is Ragged.ROWS and each.a.row_index is None:
                each.a.data[end:] = torch.nan
            if ragged is Ragged.K and each.a.k_index is None:
                each.a.data[:, end:] = torch.nan
            if ragged is Ragged.K and each.b.k_index is None:
                each.b.data[end:] = torch.nan
    return flat
