"""What the sm80 family takes, and how it fits each card."""

import random

import pytest

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import classify, covers, geometry_of
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.kernels import sm80
from tests.support.samples import BF16, E4M3, F16, F32, I8, REDUCTIONS, specs, workload

KILOBYTES = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize("arch", KILOBYTES)
def test_every_kernel_covers_its_problem_and_fits_the_card(arch):
    rng = random.Random(arch)
    for _ in range(60):
        a, b = rng.choice([(F16, F16), (BF16, BF16), (F32, F32), (I8, I8), (F16, I8)]) if arch > 75 else (F16, F16)
        sizes = [rng.randint(1, 40) * (16 if a is not b else rng.choice([1, 2, 16])) for _ in range(3)]
        layout = "tn" if b is I8 else rng.choice(["tn", "tt", "nn", "nt"])
        each = workload(Product(a, b), sizes, layout, padded=b is I8 or rng.random() < 0.5)
        for spec in specs("sm80", each, arch):
            problem, tiling = spec.problem, spec.tiling
            config = sm80.FAMILY.configure(problem, tiling, arch)
            line = problem.product.a.bytes_for(tiling.tile_m) + problem.product.b.bytes_for(tiling.tile_n)
            assert covers(problem, classify(each.fusion, geometry_of(each)))
            assert config.stages * config.tile_k * line <= KILOBYTES[arch] * 1024
            assert (config.stages == 2) == (arch == 75 or min(problem.a.whole, problem.b.whole) < 4)


def test_few_kernels_serve_all_alignments():
    each = [workload(Product(F16, F16), (8, n, k), padded=False) for n in range(2, 18) for k in range(2, 18)]
    problems = {specs("sm80", one)[0].problem for one in each}
    assert sorted(problem.a.whole for problem in problems) == [2, 4, 16]


def test_few_rows_get_a_thin_tile():
    assert specs("sm80", workload(Product(F16, F16), (8, 16384, 4096)))[0].tiling.tile_m == 32
    large = specs("sm80", workload(Product(F16, F16), (8192, 8192, 4096)))[0].tiling
    assert large.tile_m * large.tile_n >= 128 * 128


@pytest.mark.parametrize(
    ("each", "arch", "reason"),
    [
        (workload(Product(F16, F16)), 70, "no kernel for sm_70"),
        (workload(Product(BF16, BF16)), 75, "float16 operands only"),
        (workload(Product(F16, F16), output=E4M3), 86, "FP8 needs sm_89"),
        (workload(Product(E4M3, E4M3)), 89, "no kernel for torch.float8_e4m3fn"),
        (workload(Product(DType.F64, DType.F64)), 80, "no kernel for torch.float64"),
        (workload(Product(I8, I8), layout="tt"), 80, "contiguous along K"),
        (workload(Product(F16, I8), (64, 64, 72), padded=False), 80, "aligned to 16 bytes"),
        (workload(Product(F16, F16), reductions=REDUCTIONS), 80, "no reductions"),
        (workload(Product(F16, F16, Form.GATED, 2)), 80, "gated form"),
    ],
)
def test_a_refusal_names_its_cause(each, arch, reason):
    with pytest.raises(UnsupportedError, match=reason):
        specs("sm80", each, arch)
