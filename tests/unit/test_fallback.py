"""The path for calls that no fused kernel takes, against the interpreter, for every form of fusion."""

import itertools
from dataclasses import replace

import pytest
import torch

from cutlass_backend import config, kernels
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import LaunchError
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Half, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.ir.reduction import Combine, Reduction
from cutlass_backend.kernels.spec import Binary, Device, TileOrder
from cutlass_backend.runtime import dispatch, fallback
from cutlass_backend.runtime.program import Choice, Program
from tests.support import tuning
from tests.support.fake_cublaslt import tensor_at

H100 = Device("H100", 90, 132)
BF16, F32 = DType.BF16, DType.F32
TYPES = [(BF16, BF16), (F32, F32), (DType.I8, DType.I8), (DType.E4M3, DType.E4M3), (BF16, DType.I8)]
FORMS = [(Form.SINGLE, 1), (Form.GATED, 2), (Form.SUMMED, 2), (Form.SIBLINGS, 3)]
OUTPUTS = {
    "row-major": [Output(BF16)],
    "column-major": [Output(BF16, column_major=True)],
    "padded fp32": [Output(F32, padded=True)],
    "halves": [Output(BF16, half=Half.LEFT), Output(BF16, half=Half.RIGHT)],
    "row sums first": [Output(F32, reduction=Reduction(Combine.SUM, False)), Output(BF16)],
    "column maxima": [Output(BF16), Output(F32, reduction=Reduction(Combine.MAX, True))],
}


def make(product, outputs, batch=(), swapped=False, m=40, op="add"):
    """`product * gate + bias`, in each output. Siblings differ in N, and the parts of a sum in K."""
    builder = Builder()
    accs = [builder.cast(builder.accumulator(product.accumulator, i), F32) for i in range(product.accumulators)]
    value = builder.apply(op, builder.apply("mul", *accs) if accs[1:] else accs[0], builder.input(0, BF16))
    epilogue, copies = builder.finish([value] * len(outputs)), product.parts if product.form is Form.SIBLINGS else 1
    fusion = Fusion(product, (Input(BF16, ((), (), ((0,),))),) * copies, tuple(outputs) * copies, epilogue, swapped)
    layouts = []
    for part in range(product.parts):
        n, k = 80 + 16 * part * (copies > 1), 32 + 16 * part * (product.form is Form.SUMMED)
        for shape, column_major in (((*batch, m, k), False), ((*batch, k, n), True)):
            layouts.append(Layout(shape, matrix_strides(shape, BF16, column_major, False)))
    return Workload(fusion, (*layouts, *(Layout((80 + 16 * part,), (1,)) for part in range(copies))))


def variants(types, form, outputs, op="add"):
    product = Product(*types, *form)
    yield make(product, OUTPUTS[outputs], op=op)
    yield make(product, OUTPUTS[outputs], swapped=True, m=1 if product.a.bits > 8 else 17, op=op)
    if product.a.bits > 8:
        yield make(product, OUTPUTS[outputs], batch=(2,), op=op)


def arguments_of(workload):
    given = Tensors(torch.device("cpu")).arguments(workload)[: len(workload.layouts)]
    return given, dispatch.as_outputs(workload.fusion, dispatch.allocate_outputs(workload.fusion, given))


def assert_right(workload):
    given, outputs = arguments_of(workload)
    dispatch.FusedGemm(Program(workload.fusion, (), None, config.current()))(*given, *outputs)
    dtype = torch.promote_types(workload.fusion.product.accumulator.native, torch.float64)
    for output, exact in zip(outputs, interpreter.run(workload.fusion, given, dtype), strict=True):
        assert output.shape == exact.shape
        assert (output.to(dtype) - exact).norm() <= exact.to(dtype).norm() * (0.01 if output.itemsize < 8 else 1e-6), (
            workload
        )


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[0].name)
@pytest.mark.parametrize("types", TYPES, ids=lambda types: str(Product(*types)))
def test_every_fusion_runs_unfused(types, form):
    for outputs in OUTPUTS:
        for workload in variants(types, form, outputs):
            assert_right(workload)


@pytest.mark.parametrize("types", [*TYPES, *((dtype, dtype) for dtype in DType if not dtype.in_kernels)], ids=str)
def test_a_bare_product(types):
    product, builder = Product(*types), Builder()
    epilogue = builder.finish([builder.accumulator(product.accumulator)])
    for column_major, m in itertools.product((False, True), (40, 0)):
        fusion = Fusion(product, (), (Output(product.unfused, column_major),), epilogue)
        if m or product.a.bits > 8:
            assert_right(Workload(fusion, (Layout((m, 32), (32, 1)), Layout((32, 48), (1, 32)))))


class Pointwise:
    """Reads the products as the kernel does, with a unit stride along each row."""

    def __init__(self, workload):
        self.spec = kernels.pointwise(fallback.pointwise_problem(workload), H100, config.current())
        self.products, self.strides = [], set()

    def bind(self, fusion, geometry, order):
        sizes, view, product = geometry.sizes, geometry.views[0], self.spec.problem.product
        shape, strides = (sizes.batch, sizes.m, sizes.n), (view.batch.stride, view.row.stride, 1)
        self.strides.add(geometry.views[2 + len(fusion.inputs)].column.stride if sizes.n > 1 else 1)

        def launch(data):
            assert len(data) == len(geometry.views)
            for address in data[: product.accumulators]:
                self.products.append(tensor_at(address, product.unfused.native, shape, strides).double())

        return launch


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[0].name)
@pytest.mark.parametrize("types", TYPES, ids=lambda types: str(Product(*types)))
def test_the_pointwise_kernel_gets_the_products(types, form):
    for outputs in OUTPUTS:
        for workload in variants(types, form, outputs, "sub"):  # cuBLAS would add a bias itself
            if any(output.reduction for output in workload.fusion.outputs):
                assert fallback.pointwise_problem(workload) is None
                continue
            kernel, (given, written) = Pointwise(workload), arguments_of(workload)
            arguments = [*given, *written]
            run = fallback.runner(workload.fusion, [*map(dispatch.layout_of, arguments)], kernel)
            run(arguments, [tensor.data_ptr() for tensor in arguments])
            product, by_columns = workload.fusion.product, outputs == "column-major" and form[0] is not Form.GATED
            exact = interpreter.accumulate(product, product.group(given), torch.float64)
            for got, expected in zip(kernel.products, exact, strict=True):
                assert ((got.mT if by_columns else got) - expected).norm() <= 0.01 * expected.norm(), workload
            assert kernel.strides == {1} or (outputs, form[0]) == ("column-major", Form.GATED)


def test_parts_that_do_not_fit_together_are_an_error():
    for form, place, shape in ((Form.GATED, 3, (32, 96)), (Form.SIBLINGS, 2, (8, 32)), (Form.SUMMED, 2, (8, 48))):
        workload = make(Product(BF16, BF16, form, 2), OUTPUTS["row-major"])
        given, _ = arguments_of(workload)
        given[place] = torch.zeros(shape, dtype=torch.bfloat16)
        outputs = dispatch.allocate_outputs(workload.fusion, given)
        with pytest.raises(LaunchError, match="differ in shape"):
            dispatch.FusedGemm(Program(workload.fusion, (), None, config.current()))(*given, *outputs)


def test_k_stays_split_only_where_that_is_of_use():
    tuned = tuning.workload(128, 256, 16384)
    geometry = geometry_of(tuned)
    problem, options = classify(tuned.fusion, geometry), config.current(allow_kernels="128x128_1x1_cooperative_splitk")
    (spec,) = kernels.candidates("lean", problem, geometry.sizes, H100, options)
    order = kernels.FAMILIES["lean"].tile_orders(spec.problem, geometry.sizes, spec.tiling, H100)[0]
    program = Program(tuned.fusion, (Choice(geometry.sizes, Binary(spec, "", ""), order),), None, options)
    sizes = [replace(geometry.sizes, m=120), replace(geometry.sizes, k=64), replace(geometry.sizes, m=66 * 128)]
    assert order.splits != 1
    assert [program.choose(problem, each, H100).order for each in sizes] == [order, TileOrder(), TileOrder()]
