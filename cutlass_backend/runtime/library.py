"""The path for calls that no fused kernel takes: cuBLAS, then the epilogue in a pass of its own, as under Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.fusion import Fusion, Layout, matrix_strides
from cutlass_backend.ir.problem import Geometry, classify, covers, matrix_view, measure
from cutlass_backend.kernels.spec import Walk
from cutlass_backend.runtime.kernel import Kernel

# Takes a, b, the inputs and the outputs: as they are, and as a Launch takes them.
Runner = Callable[[Sequence[Any], Sequence[Any]], object]


def _is_addmm(fusion: Fusion) -> bool:
    """Whether the epilogue only adds a bias, which cuBLAS does at no cost."""
    ops = [node.op for node in fusion.epilogue.nodes]
    if sorted(ops) != ["acc", "add", "input"] or [out.dtype for out in fusion.outputs] != [fusion.dtype]:
        return False
    return fusion.inputs[0].dtype is fusion.dtype and fusion.inputs[0].axes == ((), (), ((0,),))


def _multiply(fusion: Fusion, a: Tensor, b: Tensor, first_output: Tensor) -> Tensor:
    """`a @ b`, in the first output if that has the right type."""
    product = first_output
    if product.dtype != a.dtype:
        strides = matrix_strides(product.shape, fusion.dtype, fusion.outputs[0].column_major, padded=False)
        product = a.new_empty_strided(product.shape, strides)
    return torch.mm(a, b, out=product) if a.dim() == 2 else torch.bmm(a, b, out=product)


def _interpreted(fusion: Fusion) -> Runner:
    def run(arguments: Sequence[Any], _: Sequence[Any]) -> None:
        a, b, *rest = arguments
        inputs, outputs = rest[: len(fusion.inputs)], rest[len(fusion.inputs) :]
        if outputs[0].numel():
            product = _multiply(fusion, a, b, outputs[0]).float()
            for output, result in zip(outputs, interpreter.finish(fusion, product, inputs), strict=True):
                output.copy_(result)

    return run


def _with_kernel(fusion: Fusion, layouts: Sequence[Layout], kernel: Kernel) -> Runner:
    geometry = measure(fusion, layouts)
    if not covers(kernel.spec.problem, classify(fusion, geometry, check_operands=False)):
        raise UnsupportedError("the inputs' strides are not of the kind that was compiled for")
    first, output = 2 + len(fusion.inputs), fusion.outputs[0]
    layout = layouts[first]
    if output.dtype is not fusion.dtype:
        layout = Layout(layout.shape, matrix_strides(layout.shape, fusion.dtype, output.column_major, padded=False))
    view = matrix_view(layout).transposed if geometry.transposed else matrix_view(layout)
    launch = kernel.bind(fusion, Geometry(geometry.sizes, (view, view, *geometry.views[2:]), False), Walk())

    def run(arguments: Sequence[Any], data: Sequence[Any]) -> None:
        product = _multiply(fusion, arguments[0], arguments[1], arguments[first])
        launch((product.data_ptr(), 0, *data[2:]))

    return run


def runner(fusion: Fusion, layouts: Sequence[Layout], pointwise: Kernel | None) -> Runner:
    if [node.op for node in fusion.epilogue.nodes] == ["acc"] and [out.dtype for out in fusion.outputs] == [
        fusion.dtype
    ]:
        return lambda arguments, _: _multiply(fusion, *arguments)
    if _is_addmm(fusion) and len(layouts[0].shape) == 2 and len(layouts[2].shape) == 1:
        return lambda arguments, _: torch.addmm(arguments[2], arguments[0], arguments[1], out=arguments[3])
    if pointwise:
        try:
            return _with_kernel(fusion, layouts, pointwise)
        except UnsupportedError:
            pass
    return _interpreted(fusion)
