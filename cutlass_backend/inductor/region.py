"""A region: a GEMM with the nodes that are fused into it, and its translation into a Fusion."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import pointwise
from cutlass_backend.inductor.frame import Frame
from cutlass_backend.inductor.survey import is_view
from cutlass_backend.inductor.symbolic import SYMBOLIC, concrete, shape_of, value_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS, MAX_OUTPUTS, Builder
from cutlass_backend.ir.fusion import Fusion, Input, Output
from cutlass_backend.ir.product import Product
from cutlass_backend.ir.simplify import simplify

# The GEMM, then pointwise ops and views that depend on it, in the graph's order.
Members = Mapping[Node, Frame]


@dataclass(frozen=True)
class Rules:
    """What may be fused, and how it is rounded."""

    epilogues: bool = True
    aux_inputs: bool = True
    round_every_op: bool = False  # Inductor's emulate_precision_casts
    host_tensors: bool = True  # not under CUDA graphs, which would freeze their values


@dataclass(frozen=True, eq=False)
class Region:
    members: Members
    absorbed: frozenset[Node]  # producers of its inputs, computed in the epilogue too
    arguments: tuple[Node, ...]  # a, b and the fusion's inputs
    results: tuple[Node, ...]  # the members that are the fusion's outputs
    fusion: Fusion

    @property
    def gemm(self) -> Node:
        return next(iter(self.members))


def outside_users(node: Node, members: Members) -> list[Node]:
    """The nodes outside the region that use a member, directly or through views inside it."""
    users = []
    for user in node.users:
        if user not in members:
            users.append(user)
        elif is_view(user):
            users += outside_users(user, members)
    return users


def results_of(members: Members) -> list[Node]:
    return [node for node in members if not is_view(node) and outside_users(node, members)]


class Translator:
    """Builds an epilogue one member at a time."""

    def __init__(self, gemm: Node, rules: Rules, absorbed: frozenset[Node] = frozenset()) -> None:
        self.builder = Builder()
        self.inputs: dict[tuple[Node, Input], int] = {}
        self.values: dict[Node, int] = {}
        self._gemm, self._rules, self._absorbed = gemm, rules, absorbed
        self._producers: dict[tuple[Node, tuple[object, ...]], int] = {}

    def add(self, node: Node, frame: Frame, stored: bool = False) -> None:
        """A stored value is rounded before it is used again, so that what is saved agrees with what followed it."""
        if is_view(node):
            self.values[node] = self.values[node.all_input_nodes[0]]
        else:
            self.values[node] = self._compute(node, frame, stored)

    def _compute(self, node: Node, frame: Frame, stored: bool = False) -> int:
        value = value_of(node)
        if value.device != value_of(self._gemm).device:
            raise UnsupportedError("an op changes device")
        emit = pointwise.emit_gemm if node is self._gemm else pointwise.emit
        result = emit(node, self.builder, lambda argument: self._read(argument, frame))
        if stored or self._rules.round_every_op:
            return self.builder.cast(result, DType.of(value.dtype))
        return result

    def _read(self, node: Node, frame: Frame) -> int:
        if node in self.values:
            return self.values[node]
        if (number := pointwise.constant_of(node)) is not None:
            dtype = value_of(node).dtype
            return self.builder.constant(number, DType.F32 if dtype is torch.float64 else DType.of(dtype))
        if node not in self._absorbed:
            return self._input(node, frame)
        key = (node, (frame.shape, frame.order))
        if key not in self._producers:
            self._producers[key] = self._read_view(node, frame) if is_view(node) else self._compute(node, frame)
        return self._producers[key]

    def _read_view(self, view: Node, frame: Frame) -> int:
        source = view.all_input_nodes[0]
        inner = frame.reshaped(shape_of(value_of(source)))
        return self._input(view, frame) if inner is None else self._read(source, inner)

    def _input(self, node: Node, frame: Frame) -> int:
        value = value_of(node)
        if isinstance(value, SYMBOLIC):
            concrete(value)  # refuses one that depends on the data
            read = Input(DType.F32 if isinstance(value, torch.SymFloat) else DType.I64, by_value=True)
        elif not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_neg():
            raise UnsupportedError("an operand is not a plain tensor")
        elif value.device == value_of(self._gemm).device:
            read = Input(DType.of(value.dtype), frame.locate(value))
        elif value.device.type == "cpu" and value.dim() == 0 and self._rules.host_tensors:
            if pointwise.is_cast(node) and value.dtype is torch.float32:  # a Python float that became an input
                return self.builder.cast(self._input(node.all_input_nodes[0], frame), DType.F32)
            read = Input(DType.F32 if value.dtype is torch.float64 else DType.of(value.dtype).wide, by_value=True)
        else:
            raise UnsupportedError("an operand is on another device")
        if read.axes[1] and not self._rules.aux_inputs and node is not self._gemm.args[0]:
            raise UnsupportedError("aux_inputs=False")
        return self.builder.input(self.inputs.setdefault((node, read), len(self.inputs)), read.dtype)


def translate(members: Members, absorbed: frozenset[Node], rules: Rules) -> Region:
    """Raises UnsupportedError if no kernel could compute these nodes."""
    gemm, results = next(iter(members)), results_of(members)
    translator = Translator(gemm, rules, absorbed)
    for node, frame in members.items():
        translator.add(node, frame, stored=node in results)
    # The last floating-point result comes first, as the first output decides which way round the kernel works.
    results.sort(key=lambda node: (not value_of(node).is_floating_point(), -list(members).index(node)))
    outputs = tuple(
        Output(DType.of(value_of(node).dtype), members[node].is_column_major(value_of(node))) for node in results
    )
    values = [
        translator.builder.for_output(translator.values[n], o.dtype) for n, o in zip(results, outputs, strict=True)
    ]
    epilogue = simplify(translator.builder.finish(values))
    if not 1 <= len(outputs) <= MAX_OUTPUTS or len(translator.inputs) > MAX_INPUTS or len(epilogue.ops) > MAX_OPS:
        raise UnsupportedError(f"the limits are {MAX_OPS} ops, {MAX_INPUTS} inputs and {MAX_OUTPUTS} outputs")
    dtype = DType.of(value_of(gemm).dtype)
    fusion = Fusion(Product(dtype, dtype), tuple(read for _, read in translator.inputs), outputs, epilogue)
    arguments = (*operands(gemm), *(node for node, _ in translator.inputs))
    return Region(dict(members), absorbed, arguments, tuple(results), fusion)


def operands(gemm: Node) -> tuple[Node, Node]:
    a, b = gemm.args[-2:]
    assert isinstance(a, Node)
    assert isinstance(b, Node)
    return a, b
