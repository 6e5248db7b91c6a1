"""Translates the nodes of a region into a Fusion."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import gemms, halves, pointwise
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, concrete, shape_of, value_of
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import is_view
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.pending_view import Argument
from cutlass_backend.inductor.graph.reduction import FusedReduction
from cutlass_backend.inductor.graph.region import Members, Region, Rules, results_of
from cutlass_backend.ir import rounding
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS, MAX_OUTPUTS, Builder
from cutlass_backend.ir.fusion import Fusion, Half, Input, Output
from cutlass_backend.ir.product import Form
from cutlass_backend.ir.simplify import simplify

Side = int | None  # which half of a tensor, or all of it


class Translator:
    """Builds an epilogue one member at a time. A member in a doubled index_map has a value for each side."""

    def __init__(self, group: GemmGroup, rules: Rules, absorbed: frozenset[Node] = frozenset()) -> None:
        self.builder = Builder()
        self.inputs: dict[tuple[Argument, Input], int] = {}
        self.values: dict[tuple[Node, Side], int] = {}
        self._group, self._rules, self._absorbed = group, rules, absorbed
        self._device = value_of(group.gemms[0]).device
        self._producers: dict[tuple[object, ...], int] = {}

    def dtype_of(self, node: Argument) -> DType:
        return DType.of(value_of(node).dtype, any_library=not self._group.product.a.in_kernels)

    def add(self, node: Node, index_map: IndexMap, stored: bool = False) -> None:
        """A stored value is rounded before it is used again, so that what is saved agrees with what followed it."""
        for side in index_map.sides:
            if is_view(node):
                source = (node.all_input_nodes[0], side if index_map.doubled else halves.side_of(node))
                self.values[node, side] = self.values[source]
            else:
                self.values[node, side] = self._compute(node, index_map, side, stored)

    def _compute(self, node: Node, index_map: IndexMap, side: Side, stored: bool = False) -> int:
        if value_of(node).device != self._device:
            raise UnsupportedError("an op changes device")
        builder, read = self.builder, functools.partial(self._read, index_map=index_map, side=side)
        if node in self._group.gemms:
            result = gemms.emit(node, builder, read, self._product(node, side))
        elif halves.is_glu(node):
            linear, gate = (self.values[node.all_input_nodes[0], each] for each in halves.SIDES)
            result = builder.apply("mul", linear, builder.apply("sigmoid", gate))
        elif side is not None and (pieces := halves.joined_by(node)):
            result = self.values[pieces[side], None]
        else:
            result = pointwise.emit(node, builder, read)
        if stored or self._rules.round_every_op or self.dtype_of(node).is_fp8:
            return builder.cast(result, self.dtype_of(node))
        return builder.rounding(result, self.dtype_of(node))

    def _product(self, node: Node, side: Side) -> int:
        """Summed products reach their sum by addition alone, so the first stands for all, and the others add -0."""
        product, index = self._group.product, side or self._group.gemms.index(node)
        if product.form is Form.SUMMED and index:
            return self.builder.constant(-0.0)
        return self.builder.accumulator(product.accumulator, index)

    def _read(self, node: Node, index_map: IndexMap, side: Side) -> int:
        if (node, side) in self.values:
            return self.values[node, side]
        if (number := pointwise.constant_of(node)) is not None and self._group.product.a.in_kernels:
            dtype = value_of(node).dtype
            return self.builder.constant(number, DType.F32 if dtype is torch.float64 else DType.of(dtype))
        if node not in self._absorbed:
            return self._input(node, index_map, side)
        key = (node, index_map.shape, index_map.order, side)
        if key not in self._producers:
            self._producers[key] = (self._read_view if is_view(node) else self._compute)(node, index_map, side)
        return self._producers[key]

    def _read_view(self, view: Node, index_map: IndexMap, side: Side) -> int:
        source = view.all_input_nodes[0]
        if side is None and halves.side_of(view) is not None:
            return self._read(source, index_map, halves.side_of(view))
        inner = index_map.reshaped(shape_of(value_of(source))) if side is None else None
        return self._input(view, index_map, side) if inner is None else self._read(source, inner, None)

    def _input(self, node: Node, index_map: IndexMap, side: Side) -> int:
        argument = halves.half(node, side)
        value = value_of(argument)
        if isinstance(value, SYMBOLIC):
            concrete(value)  # refuses one that depends on the data
            read = Input(DType.F32 if isinstance(value, torch.SymFloat) else DType.I64, by_value=True)
        elif not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_neg() or value.is_conj():
            raise UnsupportedError("an operand is not a plain tensor")
        elif value.device == self._device:
            read = Input(self.dtype_of(argument), index_map.locate(value))
        elif value.device.type == "cpu" and value.dim() == 0 and self._rules.host_tensors:
            if pointwise.is_cast(node) and value.dtype is torch.float32:  # a Python float that became an input
                return self.builder.cast(self._input(node.all_input_nodes[0], index_map, side), DType.F32)
            read = Input(DType.F32 if value.dtype is torch.float64 else DType.of(value.dtype).wide, by_value=True)
        else:
            raise UnsupportedError("an operand is on another device")
        is_the_gemms_own = any(node in gemms.side_inputs(each) for each in self._group.gemms)
        if read.axes[1] and not self._rules.aux_inputs and not is_the_gemms_own:
            raise UnsupportedError("aux_inputs=False")
        return self.builder.input(self.inputs.setdefault((argument, read), len(self.inputs)), read.dtype)


def translate(
    group: GemmGroup,
    members: Members,
    absorbed: frozenset[Node],
    rules: Rules,
    reductions: Sequence[FusedReduction] = (),
    shared: frozenset[Node] = frozenset(),
) -> Region:
    """Raises UnsupportedError if no kernel could compute these nodes. `members` includes those in `shared`."""
    own = {node: index_map for node, index_map in members.items() if node not in shared}
    results = [node for node in results_of(own | {r.node: r.index_map for r in reductions}) if node in own]
    translator = Translator(group, rules, absorbed)
    builder = translator.builder
    for node, index_map in members.items():
        translator.add(node, index_map, stored=node in results)
    # The last floating-point result comes first, as the first output decides which way round the kernel works.
    results.sort(key=lambda node: (not value_of(node).is_floating_point(), -list(members).index(node)))

    stores: list[tuple[Output, rounding.Observer, Sequence[int]]] = []  # with a value for each side
    for node in results:
        output = Output(translator.dtype_of(node), members[node].is_column_major(value_of(node)))
        if members[node].doubled and not halves.width_of_half(value_of(node)):
            raise UnsupportedError("the halves of a result are not aligned")
        stores.append((output, output.dtype, [translator.values[node, side] for side in members[node].sides]))
    for reduced in reductions:
        terms = [reduced.term(builder, translator.values[reduced.source, side]) for side in reduced.index_map.sides]
        stores += [(output, reduced.observer, terms) for output in reduced.outputs]
    outputs = tuple(replace(out, half=half) for out, _, sides in stores for half in (Half if sides[1:] else [None]))
    observers = [observer for _, observer, sides in stores for _ in sides]
    values = [builder.cast(value, output.dtype) for output, _, sides in stores for value in sides]

    epilogue = simplify(rounding.keep_visible(builder.finish(values), observers, [out.dtype for out in outputs]))
    if not 1 <= len(outputs) <= MAX_OUTPUTS or len(translator.inputs) > MAX_INPUTS or len(epilogue.ops) > MAX_OPS:
        raise UnsupportedError(f"the limits are {MAX_OPS} ops, {MAX_INPUTS} inputs and {MAX_OUTPUTS} outputs")
    if results and outputs[0].column_major and (reductions or group.product.form is Form.GATED):
        raise UnsupportedError("its first result is not row-major")
    fusion = Fusion(group.product, tuple(read for _, read in translator.inputs), outputs, epilogue)
    inputs = tuple(argument for argument, _ in translator.inputs)
    return Region(group, own, absorbed, inputs, tuple(results), fusion, tuple(reductions), shared)
