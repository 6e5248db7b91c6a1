"""The path for calls that no fused kernel takes: cuBLAS, then the epilogue in a pass of its own, as under Inductor."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.compat import int_mm, scaled_mm
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir import indexing, interpreter
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import (
    ALIGNMENT,
    Fusion,
    Input,
    Layout,
    Workload,
    is_aligned,
    matrix_strides,
    product_shape,
)
from cutlass_backend.ir.operands import Part, Role, flatten
from cutlass_backend.ir.problem import Geometry, Problem, classify, covers, matrix_view, measure, named_views
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.runtime.kernel import Kernel

# Takes the operands, the inputs and the outputs: as they are, and as a Launch takes them.
Runner = Callable[[Sequence[Any], Sequence[Any]], object]


def _is_bare(fusion: Fusion, *ops: str) -> bool:
    """Whether the fusion is one product in a library's own type, and these ops."""
    outputs = [(output.dtype, output.reduction) for output in fusion.outputs]
    ordinary = fusion.product.parts == 1 and outputs == [(fusion.product.unfused, None)]
    return ordinary and sorted(node.op for node in fusion.epilogue.nodes) == sorted(["acc", *ops])


def _is_addmm(fusion: Fusion) -> bool:
    """Whether the epilogue only adds a bias, which cuBLAS does at no cost."""
    product = fusion.product
    bias = Input(product.unfused, ((), (), ((0,),)))
    return _is_bare(fusion, "add", "input") and product.a is product.b is bias.dtype and fusion.inputs == (bias,)


def _multiply(product: Product, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    if product.is_mixed:
        a, b = a.to(out.dtype), b.to(out.dtype)
    elif product.a.bits == 8 and not out.is_contiguous():
        return out.copy_(_multiply(product, a, b, out.new_empty(out.shape)))
    elif product.a is DType.I8:
        return int_mm(a, b, out=out)
    elif product.a.is_fp8:
        one = out.new_ones(())
        return scaled_mm(a, b, one, one, None, None, out.dtype, product.fast_accumulation, out=out)
    return torch.mm(a, b, out=out) if a.dim() == 2 else torch.bmm(a, b, out=out)


def _after_product(fusion: Fusion) -> Fusion:
    """The fusion without its reasons to exchange the operands, so that a separate pass runs along its first output."""
    product = fusion.product
    return replace(fusion, product=replace(product, a=product.multiplied, b=product.multiplied), swapped=False)


def pointwise_problem(workload: Workload) -> Problem | None:
    """What to build the pointwise kernel for, if it can do this epilogue. Siblings run it one after the other."""
    fusion, layouts = workload.fusion.apart((*workload.layouts, *workload.output_layouts))[0]
    if not (fusion.product.a.in_kernels and fusion.has_fast_fallback):
        return None
    fusion = _after_product(fusion)
    return classify(fusion, measure(fusion, layouts), check_operands=False)


def _product_layout(fusion: Fusion, layouts: Sequence[Layout]) -> tuple[Layout, bool]:
    """The layout of each unfused product, and whether the first output can hold the first one."""
    output, dtype, column_major = fusion.outputs[0], fusion.product.unfused, _after_product(fusion).transposed
    named = fusion.arguments(layouts)
    if (output.dtype, output.column_major, output.reduction) == (dtype, column_major, None) and not output.in_place:
        return named.outputs[0], True
    shape = product_shape(named.parts[0].a.data.shape, named.parts[0].b.data.shape)
    return Layout(shape, matrix_strides(shape, dtype, column_major, padded=False)), False


def _accumulators(fusion: Fusion, layouts: Sequence[Layout]) -> Callable[[Sequence[Any]], list[Tensor]]:
    product, (layout, in_output) = fusion.product, _product_layout(fusion, layouts)
    positions, dtype, sums = fusion.positions, product.unfused.native, product.form.sums_products

    def compute(arguments: Sequence[Any]) -> list[Tensor]:
        products: list[Tensor] = []
        for part in positions.parts:
            a, b = arguments[part.a.data], arguments[part.b.data]
            if products and sums and product.a is product.b is product.unfused:
                (Tensor.addmm_ if a.dim() == 2 else Tensor.baddbmm_)(products[0], a, b)
            elif in_output and not products:
                products.append(_multiply(product, a, b, arguments[positions.outputs[0]]))
            else:
                products.append(
                    _multiply(product, a, b, a.new_empty_strided(layout.shape, layout.strides, dtype=dtype))
                )
        return [functools.reduce(Tensor.add_, products)] if sums else products

    return compute


def _multiply_groups(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """With torch's kernel, which trusts its offsets and leaves the rows past the last one unwritten."""
    ends = indexing.group_ends(offsets, len(a) if b.dim() == 3 else len(b))
    product = torch.nn.functional.grouped_mm(_aligned(a), _aligned(b), offs=ends)
    if b.dim() == 2:
        return product
    return product.masked_fill_(torch.arange(len(a), device=a.device)[:, None] >= ends[-1], 0)


def _aligned(matrix: Tensor) -> Tensor:
    """The matrix, or a copy in the same order whose lines all start on a multiple of 16 bytes."""
    dtype = DType.of(matrix.dtype)
    pitches = [stride for stride in matrix.stride() if stride != 1]
    if (
        matrix.data_ptr() % ALIGNMENT == 0
        and len(pitches) < matrix.dim()
        and all(is_aligned(x, dtype) for x in pitches)
    ):
        return matrix
    strides = matrix_strides(matrix.shape, dtype, column_major=matrix.stride(-1) != 1, padded=True)
    return matrix.new_empty_strided(matrix.shape, strides).copy_(matrix)


def _indirect_accumulators(fusion: Fusion) -> Callable[[Sequence[Any]], list[Tensor]]:
    """For operands with scales, indices or groups, which cuBLAS cannot read as they are."""
    product = fusion.product
    if product.accumulator is DType.I32:
        dtype = torch.float64  # it holds integer sums exactly
    elif Role.SCALES in product.roles or (product.norm and product.norm.is_deferred):
        dtype = product.accumulator.native
    else:
        dtype = torch.bfloat16 if product.multiplied.is_fp8 else product.multiplied.native
    return lambda arguments: interpreter.accumulate(product, product.group(arguments), dtype, _multiply_groups)


def _with_eager_epilogue(fusion: Fusion, layouts: Sequence[Layout]) -> Runner:
    accumulators = _accumulators(fusion, layouts) if fusion.is_direct else _indirect_accumulators(fusion)
    dtype = fusion.product.accumulator.native

    def run(arguments: Sequence[Any], _: Sequence[Any]) -> None:
        named = fusion.arguments(arguments)
        if named.outputs[0].numel():
            results = interpreter.finish(fusion, [acc.to(dtype, copy=True) for acc in accumulators(arguments)], named)
            for output, tensor, result in zip(fusion.outputs, named.outputs, results, strict=True):
                interpreter.store(output, tensor, result, named.inputs)

    return run


def _with_kernel(fusion: Fusion, layouts: Sequence[Layout], kernel: Kernel) -> Runner:
    after = _after_product(fusion)
    geometry = measure(after, layouts)
    if not covers(kernel.spec.problem, classify(after, geometry, check_operands=False)):
        raise UnsupportedError("the inputs' strides are not of the kind that was compiled for")
    view = matrix_view(_product_layout(fusion, layouts)[0])
    view = view.transposed if geometry.transposed else view
    # The kernel takes the products in the slots of one part: the first as `a`, and a gate's second as `b`.
    views = replace(named_views(after, geometry), parts=(Part.of(view, view),)).flat()
    alone = Geometry(replace(geometry.sizes, n=view.columns), tuple(views), False, (view.columns,))
    launch = kernel.bind(replace(fusion, product=fusion.product.single), alone, TileOrder())
    accumulators, first_input = _accumulators(fusion, layouts), fusion.product.tensor_count
    in_slots = operator.itemgetter(*flatten([Part.of(0, -1)]))

    def run(arguments: Sequence[Any], data: Sequence[Any]) -> None:
        products = accumulators(arguments)
        launch((*map(Tensor.data_ptr, in_slots(products)), *data[first_input:]))

    return run


def _in_turn(fusion: Fusion, layouts: Sequence[Layout], pointwise: Kernel | None) -> Runner:
    parts = [
        (runner(part, [layouts[i] for i in own], pointwise), own) for part, own in fusion.apart(range(len(layouts)))
    ]

    def run(arguments: Sequence[Any], data: Sequence[Any]) -> None:
        for part, own in parts:
            part([arguments[i] for i in own], [data[i] for i in own])

    return run


def runner(fusion: Fusion, layouts: Sequence[Layout], pointwise: Kernel | None) -> Runner:
    if fusion.copies > 1:
        return _in_turn(fusion, layouts, pointwise)
    if not fusion.is_direct:
        return _with_eager_epilogue(fusion, layouts)
    positions = fusion.positions
    a, b, out = positions.parts[0].a.data, positions.parts[0].b.data, positions.outputs[0]
    if _is_bare(fusion):
        return lambda arguments, _: _multiply(fusion.product, arguments[a], arguments[b], arguments[out])
    if _is_addmm(fusion):
        (bias,) = positions.inputs
        if len(layouts[a].shape) == 2 and len(layouts[bias].shape) == 1:
            return lambda arguments, _: torch.addmm(arguments[bias], arguments[a], arguments[b], out=arguments[out])
    if pointwise:
        with contextlib.suppress(UnsupportedError):
            return _with_kernel(fusion, layouts, pointwise)
    return _with_eager_epilogue(fusion, layouts)
