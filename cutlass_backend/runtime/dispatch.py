"""Calls a program. This is the code that runs on every step of the user's model."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.compat import sm_carveout
from cutlass_backend.errors import CutlassBackendError, LaunchError, ToolchainError, UnsupportedError, log, warn_once
from cutlass_backend.ir import int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Half, Layout, multiplied_shapes, product_shape
from cutlass_backend.ir.operands import Arguments, Part, Role
from cutlass_backend.ir.problem import classify, measure
from cutlass_backend.ir.product import Product, Ragged
from cutlass_backend.ir.reduction import GROUP_COLUMNS
from cutlass_backend.kernels.spec import Binary, Device
from cutlass_backend.runtime import cublaslt, fallback, kernel
from cutlass_backend.runtime.fallback import Runner
from cutlass_backend.runtime.kernel import Kernel, Launch, data_of
from cutlass_backend.runtime.program import Program, decode

_REMEMBERED_SHAPES = 4096

_shape = operator.attrgetter("shape")


def describe_device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    sm_count = kernel.usable_sms(properties.multi_processor_count, sm_carveout())
    return Device(properties.name, properties.major * 10 + properties.minor, sm_count)


def layout_of(argument: Any) -> Layout:
    if not isinstance(argument, Tensor):
        return Layout()
    return Layout(tuple(argument.shape), argument.stride(), argument.data_ptr() % ALIGNMENT == 0)


def allocate_outputs(fusion: Fusion, operands: Sequence[Tensor]) -> list[Tensor]:
    """Two halves are one tensor here. `as_outputs` divides it."""
    tensors, shapes = [], [operand.shape for operand in operands[: fusion.product.tensor_count]]
    for output, layout in zip(fusion.outputs, fusion.output_layouts(shapes), strict=True):
        if output.half is not Half.RIGHT:
            shape = (*layout.shape[:-1], 2 * layout.shape[-1]) if output.half else layout.shape
            tensors.append(operands[0].new_empty_strided(shape, layout.strides, dtype=output.dtype.native))
    return tensors


def as_outputs(fusion: Fusion, allocated: Sequence[Tensor]) -> list[Tensor]:
    wholes = [output for output in fusion.outputs if output.half is not Half.RIGHT]
    pairs = zip(wholes, allocated, strict=True)
    return [piece for output, tensor in pairs for piece in (tensor.tensor_split(2, -1) if output.half else [tensor])]


def _checked_shape(product: Product, part: Part[Tensor]) -> tuple[int, ...]:
    """The shape of a part's product. Raises LaunchError if its tensors do not fit together."""
    matrices = (Role.DATA, Role.SCALES, Role.ADAPTER, *[Role.NORM] * (not product.normalises))
    for slot, tensor in part.by_slot().items():
        if slot.role not in matrices and tensor.dim() != 1:
            name = f"{slot.side}'s {slot.role.value.replace('_', ' ')}"
            raise LaunchError(f"{name} has shape {tuple(tensor.shape)}; expected a vector")
    ranks = {None: [(2, 2), (3, 3)], Ragged.ROWS: [(2, 3)], Ragged.K: [(2, 2)]}[product.ragged]
    is_int4 = product.b.is_int4
    fits = part.a.data.dim() == 2 and part.b.data.shape[2:] == (
        int4.TILE_SHAPE if product.b is DType.I4 else int4.ROW_SHAPE
    )
    if not (fits if is_int4 else (part.a.data.dim(), part.b.data.dim()) in ranks):
        raise LaunchError(f"cannot multiply shapes {tuple(part.a.data.shape)} and {tuple(part.b.data.shape)}")
    a, b = multiplied_shapes(part.map(_shape))
    if a[-1] != b[-2] or (len(a) == 3 and a[0] != b[0]):
        raise LaunchError(f"cannot multiply shapes {a} and {b}")
    if product.groups and part.a.offsets is not None and {len(part.a.offsets), b[0]} != {product.groups.count}:
        raise LaunchError(
            f"expected {product.groups.count} groups; got {len(part.a.offsets)} offsets, and b has {b[0]}"
        )
    norm = a[-1:] if product.normalises else (a[-2], math.ceil(a[-1] / GROUP_COLUMNS))
    for name, given, expected in (
        ("the norm of a", part.a.norm, norm),
        ("the adapter of a", part.a.adapter, (*a[:-1], product.rank)),
        ("the adapter of b", part.b.adapter, (*b[:-2], product.rank, b[-1])),
    ):
        if given is not None and given.shape != expected:
            raise LaunchError(f"{name} has shape {tuple(given.shape)}; expected {tuple(expected)}")
    for name, operand, scales in (("a", part.a, product.a_scales), ("b", part.b, product.b_scales)):
        if scales and operand.scales is not None:
            blocks = (scales.block_rows, scales.block_k) if name == "a" else (scales.block_k, scales.block_rows)
            *batch, height, width = b if is_int4 else operand.data.shape
            expected = (*batch, math.ceil(height / blocks[0]), math.ceil(width / blocks[1]), *[2] * is_int4)
            if operand.scales.shape != expected:
                raise LaunchError(f"the scales of {name} have shape {tuple(operand.scales.shape)}; expected {expected}")
    return product_shape(a, b)


def check_arguments(fusion: Fusion, arguments: Sequence[Any]) -> None:
    """Raises LaunchError unless the arguments have the number, types, device and shapes that the fusion takes."""
    product = fusion.product
    dtypes = Arguments[Any](
        (product.dtypes,) * product.parts,
        tuple(None if read.by_value else read.dtype for read in fusion.inputs),
        tuple(output.dtype for output in fusion.outputs),
    ).flat()
    if len(arguments) != len(dtypes):
        raise LaunchError(f"expected {len(dtypes)} arguments, got {len(arguments)}")
    named = fusion.arguments(arguments)
    shapes = [_checked_shape(product, part) for part in named.parts]
    if len({shape[:-1] if product.form.separate_outputs else shape for shape in shapes}) > 1:
        raise LaunchError(f"the products differ in shape: {shapes}")
    device = arguments[0].device
    for index, (argument, dtype) in enumerate(zip(arguments, dtypes, strict=True)):
        if dtype and (argument.dtype, argument.device) != (dtype.native, device):
            raise LaunchError(
                f"argument {index} is {argument.dtype} on {argument.device}; expected {dtype.native} on {device}"
            )
    layouts = fusion.output_layouts([tensor.shape for tensor in arguments[: product.tensor_count]])
    for output, tensor, layout in zip(fusion.outputs, named.outputs, layouts, strict=True):
        expected = (layout.shape[0], *tensor.shape[1:2], *layout.shape[2:]) if output.cached else layout.shape
        if tensor.shape != expected:
            raise LaunchError(f"an output has shape {tuple(tensor.shape)}; expected {expected}")


class FusedGemm:
    """Call it with the operands, the inputs and the outputs.

    With `fixed`, the caller promises the same shapes, strides and device every time, so that only addresses are read.
    """

    def __init__(self, program: Program, fixed: bool = False) -> None:
        self.program = program
        self._has_values = any(read.by_value for read in program.fusion.inputs)
        self._fixed = fixed and not self._has_values and not program.options.check_arguments
        self._only_launch: Launch | None = None
        self._routes: dict[tuple[Any, ...], tuple[Launch | None, Runner | None]] = {}

    def __call__(self, *arguments: Any) -> None:
        data = data_of(self.program.fusion, arguments) if self._has_values else [*map(Tensor.data_ptr, arguments)]
        if self._only_launch and not functools.reduce(operator.or_, data) % ALIGNMENT:
            return self._only_launch(data)

        tensors = [x for x in arguments if isinstance(x, Tensor)] if self._has_values else arguments
        addresses = [*map(Tensor.data_ptr, tensors)] if self._has_values else data
        aligned = not functools.reduce(operator.or_, addresses) % ALIGNMENT or tuple(x % ALIGNMENT for x in addresses)
        key = (*map(_shape, tensors), *map(Tensor.stride, tensors), aligned, arguments[0].get_device())
        route = self._routes.get(key)
        if route is None or self.program.options.check_arguments:
            if len(self._routes) >= _REMEMBERED_SHAPES:
                self._routes.clear()
            route = self._routes[key] = self._route(arguments)
            if self._fixed:
                self._only_launch = self._only_launch or route[0]
        launch, runner = route
        if launch:
            launch(data)
        elif runner:
            runner(arguments, data)
        return None

    def _route(self, arguments: Sequence[Any]) -> tuple[Launch | None, Runner | None]:
        program, fusion, device = self.program, self.program.fusion, arguments[0].device
        check_arguments(fusion, arguments)
        layouts = [layout_of(argument) for argument in arguments]
        # All at once: a later size may first be met while a CUDA graph is being captured, when nothing can be loaded.
        binaries = [program.pointwise, *(choice.binary for choice in program.choices)]
        kernels = {binary: self._load(binary, device.index) for binary in binaries if binary}
        try:
            geometry = measure(fusion, layouts)
            choice = program.choices and program.choose(
                classify(fusion, geometry), geometry.sizes, describe_device(device.index)
            )
            if choice and choice.algorithm:
                log.debug("%s runs cuBLASLt", geometry.sizes)
                return cublaslt.Matmul(fusion, layouts, device).bind(choice.algorithm), None
            if choice and choice.binary and (chosen := kernels[choice.binary]):
                log.debug("%s runs %s", geometry.sizes, chosen.spec.name)
                return chosen.bind(fusion, geometry, choice.order), None
            log.debug("%s goes to cuBLAS: no kernel was tuned for a call like it", geometry.sizes)
        except UnsupportedError as error:
            log.debug("a call goes to cuBLAS: %s", error)
        except ToolchainError as error:
            warn_once(f"a GEMM that was tuned for cuBLASLt runs unfused: {error}")
        return None, fallback.runner(fusion, layouts, kernels[program.pointwise] if program.pointwise else None)

    def _load(self, binary: Binary, device: int) -> Kernel | None:
        try:
            return kernel.load(binary, self.program.options, device)
        except CutlassBackendError as error:
            warn_once(f"a tuned kernel is not available, so its GEMM runs unfused: {error}")
            return None


def load(text: str, fixed: bool = False) -> FusedGemm:
    """The entry point for Inductor's generated code."""
    return FusedGemm(decode(text), fixed)
