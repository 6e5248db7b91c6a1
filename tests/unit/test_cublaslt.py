"""What we tell cuBLASLt, checked on an imitation of it."""

import gc
import random
import sys
from dataclasses import replace

import pytest
import torch

from cutlass_backend import config
from cutlass_backend.autotune import cublaslt as contender
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import Device
from cutlass_backend.runtime import cublaslt, dispatch
from cutlass_backend.runtime.program import Choice, Program
from tests.support import fake_cublaslt

BF16, F32 = DType.BF16, DType.F32
TUNED = cublaslt.Algorithm(2, 130100)


@pytest.fixture
def library(monkeypatch):
    return fake_cublaslt.install(monkeypatch, Device("H100", 90, 132))


def make(tree, dtype=BF16, result=None, sizes=(24, 40, 16), batch=(), majors=(False, True, False), padded=False):
    """A workload from a tree of ops over "acc", numbers, and the inputs "bias", "rows", "full" and "scale"."""
    (m, n, k), product, builder, reads = sizes, Product(dtype, dtype), Builder(), []
    result = result or product.unfused

    def matrix(shape, column_major):
        return Layout(shape, matrix_strides(shape, dtype, column_major, padded))

    kinds = {
        "bias": (Input(result, ((), (), ((0,),))), Layout((n,), (1,))),
        "rows": (Input(result, ((), ((0,),), ())), Layout((m,), (1,))),
        "full": (Input(result, ((), ((0,),), ((1,),))), matrix((m, n), majors[2])),
        "scale": (Input(F32), Layout()),
    }

    def build(part):
        if isinstance(part, float):
            return builder.constant(part, product.accumulator)
        if isinstance(part, tuple):
            return builder.apply(part[0], *map(build, part[1:]), dtype=product.accumulator)
        if part == "acc":
            return builder.accumulator(product.accumulator)
        reads.append(kinds[part])
        return builder.input(len(reads) - 1, kinds[part][0].dtype)

    epilogue = builder.finish([build(tree)])
    fusion = Fusion(product, tuple(read for read, _ in reads), (Output(result, majors[2], padded),), epilogue)
    operands = matrix((*batch, m, k), majors[0]), matrix((*batch, k, n), majors[1])
    return Workload(fusion, (*operands, *(layout for _, layout in reads)))


def run(workload, tuned=None):
    """Runs a program in which cuBLASLt won, and checks its result."""
    choice = Choice(geometry_of(tuned or workload).sizes, algorithm=TUNED)
    gemm = dispatch.load(Program(workload.fusion, (choice,), None, config.current()).encode())
    arguments = Tensors(torch.device("cpu")).arguments(workload)
    gemm(*arguments)
    dtype = torch.promote_types(arguments[-1].dtype, torch.float64)
    (exact,) = interpreter.run(workload.fusion, arguments, dtype)
    assert (arguments[-1].to(dtype) - exact).norm() <= 0.01 * exact.to(dtype).norm(), workload


BIASED = ("add", "acc", "bias")


@pytest.mark.parametrize(
    ("tree", "options", "epilogue"),
    [
        (("gelu_tanh", BIASED), {}, "GELU_BIAS"),
        (("relu", "acc"), {"dtype": DType.F16}, "RELU"),
        (("add", BIASED, "full"), {"dtype": F32}, "BIAS"),
        (("sub", ("mul", "acc", 0.5), ("mul", "bias", 3.0)), {"dtype": DType.F64}, "DEFAULT"),
        (("add", "acc", "rows"), {"majors": (False, True, True)}, "BIAS"),
        (("add", ("mul", ("mul", "acc", "scale"), "scale"), "bias"), {"dtype": DType.E4M3, "result": BF16}, "BIAS"),
        (("mul", "acc", ("mul", "scale", "scale")), {"dtype": DType.E4M3}, "DEFAULT"),
        *(("acc", {"dtype": dtype}, "DEFAULT") for dtype in (DType.I8, DType.C64, DType.C128)),
    ],
)
def test_its_epilogues(library, tree, options, epilogue):
    run(make(tree, **options))
    assert library.calls == [(epilogue, 2)]
    gc.collect()
    assert library.objects == {}


def test_any_layout(library):
    rng = random.Random(0)
    for count in range(1, 201):
        sizes, majors = [rng.choice([1, 2, 7, 16]) for _ in "mnk"], [rng.random() < 0.5 for _ in "abd"]
        tree = rng.choice(["acc", ("add", "acc", "full"), ("relu", ("add", "acc", "rows" if majors[2] else "bias"))])
        workload = make(tree, BF16, None, sizes, rng.choice([(), (1,), (3,)]), majors, rng.random() < 0.5)
        run(replace(workload, fusion=replace(workload.fusion, swapped=rng.random() < 0.5)))
        assert len(library.calls) == count, workload


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        (("mul", "acc", ("normal_cdf", "acc")), {}),
        (("add", ("relu", "acc"), "full"), {}),
        (("mul", "acc", "scale"), {}),
        (("add", ("mul", "acc", 0.0), "full"), {}),
        (("mul", BIASED, "scale"), {"dtype": DType.E4M3}),
        (("gelu_tanh", "acc"), {"dtype": F32}),
        ("acc", {"result": DType.F16}),
    ],
)
def test_it_declines_other_functions(tree, options):
    with pytest.raises(UnsupportedError):
        contender.admit(make(tree, **options).fusion, config.current())


def test_the_tuned_algorithm_holds_for_its_own_sizes_and_version(library):
    run(make(BIASED, sizes=(100, 40, 16)), tuned=make(BIASED))
    library.version += 1
    run(make(BIASED))
    assert library.calls == [("BIAS", 0)] * 2


def test_it_is_told_of_misaligned_tensors(library):
    a, b, bias = (workload := make(BIASED)).layouts
    run(replace(workload, layouts=(replace(a, aligned=False), b, bias)))
    assert [getattr(library.preference, f"MIN_ALIGNMENT_{letter}_BYTES") for letter in "ABCD"] == [16, 2, 16, 16]
    run(replace(workload, layouts=(a, b, replace(bias, aligned=False))))
    assert (library.preference.MIN_ALIGNMENT_C_BYTES, library.calls[-1][0]) == (2, "DEFAULT")


def test_without_nvmath_a_program_runs_unfused_with_one_warning(monkeypatch, caplog):
    cublaslt.bindings.cache_clear()
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    monkeypatch.setattr(dispatch, "describe_device", lambda _: None)
    run(make(("relu", BIASED)))
    run(make(("relu", BIASED), sizes=(8, 8, 8)))
    assert ["pip install" in record.message for record in caplog.records] == [True]
