"""One kernel and workload for each kind of product, reduction and division of K. Their sizes are ragged."""

from cutlass_backend import config, kernels
from cutlass_backend.autotune.ahead import device_for
from cutlass_backend.autotune.task import Sample
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Layout, Output, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.ir.reduction import Combine, Reduction
from cutlass_backend.kernels.spec import STREAM_K, TileOrder

BF16, F16, F32, I8, E4M3 = DType.BF16, DType.F16, DType.F32, DType.I8, DType.E4M3
REDUCTIONS = (Reduction(Combine.SUM, over_rows=True), Reduction(Combine.MAX, over_rows=False))


def workload(product, sizes=(300, 208, 336), layout="tn", padded=True, output=BF16, reductions=()):
    """`relu(acc + bias)`, or a gate. Parts differ in size where they may. In `layout`, t is row-major."""
    builder = Builder()
    acc = [builder.cast(builder.accumulator(product.accumulator, i), F32) for i in range(product.accumulators)]
    value = builder.apply("relu", builder.apply("add", acc[0], builder.input(0, F32)))
    value = builder.apply("mul", value, acc[1]) if product.form is Form.GATED else value
    outputs = (Output(output, padded=padded), *(Output(F32, reduction=each) for each in reductions))
    epilogue = builder.finish([builder.for_output(value, each.dtype) for each in outputs])
    copies = product.parts if product.form is Form.SIBLINGS else 1
    fusion = Fusion(product, (Input(F32, ((), (), ((0,),))),) * copies, outputs * copies, epilogue)

    operands = []
    for part in range(product.parts):
        m, n, k = sizes
        n, k = n + 80 * part * (product.form is Form.SIBLINGS), k + 80 * part * (product.form is Form.SUMMED)
        for shape, dtype, major in zip(((m, k), (k, n)), (product.a, product.b), layout, strict=True):
            operands.append(Layout(shape, matrix_strides(shape, dtype, major == "n", padded)))
    return Workload(fusion, (*operands, *(Layout(b.shape[1:], (1,)) for b in operands[1::2][:copies])))


def specs(family, each, arch=90):
    geometry = geometry_of(each)
    problem = classify(each.fusion, geometry)
    return kernels.candidates(family, problem, geometry.sizes, device_for(arch), config.current())


def sample(family, each, splits=1, arch=90):
    spec = next(spec for spec in specs(family, each, arch) if spec.tiling.splits_k == (splits != 1))
    return Sample(spec, each, TileOrder(2, True, splits))


ODD, LONG = (301, 203, 77), (300, 208, 4112)

# name: (family, workload, splits)
KINDS = {
    "unaligned": ("sm80", workload(Product(F16, F16), ODD, "nt", padded=False), 1),
    "unaligned_tf32": ("sm80", workload(Product(F32, F32), ODD, "tt", padded=False, output=F32), 1),
    "int8": ("sm80", workload(Product(I8, I8)), 1),
    "int8_weights": ("sm80", workload(Product(BF16, I8)), 1),
    "fp8": ("lean", workload(Product(E4M3, E4M3), output=E4M3), 1),
    "gated": ("lean", workload(Product(BF16, BF16, Form.GATED, 2)), 1),
    "summed": ("lean", workload(Product(BF16, BF16, Form.SUMMED, 2)), 1),
    "siblings": ("lean", workload(Product(BF16, BF16, Form.SIBLINGS, 3)), 1),
    "gated_int8_weights": ("lean", workload(Product(BF16, I8, Form.GATED, 2)), 1),
    "sibling_int8_weights": ("lean", workload(Product(BF16, I8, Form.SIBLINGS, 3)), 1),
    "reductions": ("lean", workload(Product(BF16, BF16), ODD, reductions=REDUCTIONS), 1),
    "split_k": ("lean", workload(Product(BF16, BF16), LONG), 3),
    "stream_k": ("lean", workload(Product(BF16, BF16), LONG), STREAM_K),
    "collective_reductions": ("collective", workload(Product(BF16, BF16), ODD, reductions=REDUCTIONS), 1),
}
