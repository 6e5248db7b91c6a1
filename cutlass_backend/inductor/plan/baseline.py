"""Compiles Inductor's own code for a region. It is the baseline that our kernels must beat."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cutlass_backend.autotune.measure.routing import Indices, Offsets
from cutlass_backend.autotune.measure.tensors import Content, Request, Tensors
from cutlass_backend.errors import UnsupportedError, cause_of
from cutlass_backend.inductor.aten import pointwise, rows
from cutlass_backend.inductor.aten.gemms import describe_op, operands, unscaled_part_of
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, Values, concrete, layout_at, value_of
from cutlass_backend.inductor.compat import (
    inductor,
    inductor_config,
    inductor_meta_from_config,
    inductor_prims,
    triton_in_background,
)
from cutlass_backend.inductor.graph import ordering
from cutlass_backend.inductor.graph.region import BaselineRegion, results_of
from cutlass_backend.inductor.hook import HOOK, JOINT_HOOK
from cutlass_backend.inductor.prepare import pieces, transposed
from cutlass_backend.ir.dtypes import DType

# The outer compilation's settings apply, but for these.
_SETTINGS = {
    HOOK: None,
    JOINT_HOOK: None,
    "triton.cudagraphs": False,
    "cpp_wrapper": False,
    "freezing": False,
}


def _routing(region: BaselineRegion, values: Values) -> dict[Node, Content]:
    """The offsets, indices and masks of rows that the region reads. Random values would not do for them."""

    def shape(node: Argument) -> tuple[int, ...]:
        return layout_at(value_of(node), values).shape

    contents: dict[Node, Content] = {}
    nodes = (*region.group.prologue, *region.absorbed, *region.members)
    moves = [move for node in nodes if (move := rows.gather_of(node) or rows.scatter_of(node))]
    for move in sorted(moves, key=lambda move: -shape(move.matrix)[0]):  # an index must fit its shortest matrix
        contents[move.index] = Indices(shape(move.matrix)[0])
    contents |= {masked.mask: Indices(1) for masked in map(rows.mask_of, region.group.prologue) if masked}
    part = unscaled_part_of(region.group.gemms[0])
    if isinstance(part.a.offsets, Node):
        (m, k), is_ragged_k = shape(part.a.data), len(shape(part.b.data)) == 2
        contents[part.a.offsets] = Offsets(k if is_ragged_k else m)
    return contents


class _Extraction:
    """The region as a graph of its own, with fixed sizes. `requests` describes its inputs."""

    def __init__(self, region: BaselineRegion, values: Values) -> None:
        self._region, self._values = region, values
        self._graph = Graph()
        self._copies: dict[Node, Any] = {}
        self._placeholders: list[Node] = []
        self.requests: list[Request] = []
        self.device: torch.device = value_of(region.group.gemms[0]).device

        self._copies |= {node: self._placeholder(node, content) for node, content in _routing(region, values).items()}
        self._operands: dict[Node, list[Node]] = {}
        if cut := pieces.cut_of(region.group.gemms[0]):
            self._copy_whole(cut)
        for gemm in (
            gemm for gemm in region.group.gemms if gemm not in self._copies and gemm not in region.group.adapters
        ):
            a, b = operands(gemm)
            shared = list(self._operands.values())[:1] if region.group.product.form.shares_a else []
            terms = layout_at(value_of(a), values).shape[-1]
            self._operands[gemm] = [shared[0][0] if shared else self._operand(a), self._operand(b, terms)]
        for node in ordering.inputs_first(
            region.members, follow=region.absorbed.__contains__
        ):  # `_copy` then never recurses far
            self._copy(node)
        self._graph.output(tuple(map(self._copy, results_of(region.members))))
        self.module = GraphModule(torch.nn.Module(), self._graph)

    def _copy_whole(self, cut: pieces.Cut) -> None:
        """Inductor would run the one GEMM that the graph had."""
        first, arguments = cut.gemms[0], cut.whole_arguments
        a, b = (arguments[position] for position in describe_op(first).operands)
        self._copies[b] = self._placeholder(b, layout_at(value_of(a)).shape[-1])
        assert callable(first.target)
        whole = self._graph.call_function(first.target, torch.fx.map_arg(arguments, self._copy), first.kwargs)
        for gemm, columns in zip(cut.gemms, cut.columns, strict=True):
            self._copies[gemm] = self._graph.call_function(
                torch.ops.aten.slice.Tensor, (whole, 1, columns.start, columns.stop)
            )

    def _operand(self, node: Node, terms: int = 1) -> Node:
        prologue = self._region.group.prologue
        if node in prologue:
            chain = [*ordering.inputs_first([node], follow=prologue.__contains__)]
            source = chain[0].all_input_nodes[0]
            self._copies[source] = self._placeholder(source, terms)
            copies: list[Node] = [*map(self._copy, chain)]
            if strides := transposed.strides_to_keep(self._region.group.gemms[0], node):
                return self._graph.call_function(inductor_prims.force_stride_order, (copies[-1], strides))
            return copies[-1]
        # Inductor's pattern for int8 weights includes the other operand's reshape, so that is copied too.
        if prologue and node.target is torch.ops.aten.reshape.default:
            return self._call(node, {0: self._placeholder(node.all_input_nodes[0], terms)})
        return self._placeholder(node, terms)

    def _placeholder(self, node: Node, content: Content = 1) -> Node:
        value = value_of(node)
        self.requests.append((DType.of(value.dtype, any_library=True), layout_at(value, self._values), content))
        with self._graph.inserting_after(self._placeholders[-1] if self._placeholders else None):
            self._placeholders.append(self._graph.placeholder(f"input{len(self._placeholders)}"))
        return self._placeholders[-1]

    def _call(self, node: Node, given: Mapping[int, Node] | None = None) -> Node:
        """A copy of the node, with `given` as its arguments at those positions."""
        args = [(given or {}).get(i) or torch.fx.map_arg(x, self._copy) for i, x in enumerate(node.args)]
        kwargs = torch.fx.map_arg(node.kwargs, self._copy)
        assert callable(node.target)
        return self._graph.call_function(node.target, tuple(args), dict(kwargs))

    def _is_computed(self, node: Node) -> bool:
        region = self._region
        is_blank = rows.is_empty(node) or pointwise.constant_of(node) is not None
        return is_blank or any(node in nodes for nodes in (region.members, region.absorbed, region.group.prologue))

    def _copy(self, node: Node) -> Any:
        if node not in self._copies:
            value = value_of(node)
            if isinstance(value, SYMBOLIC):
                copy = concrete(value, self._values)
            elif node in self._operands:
                copy = self._call(node, dict(zip(describe_op(node).operands, self._operands[node], strict=True)))
            elif self._is_computed(node):
                copy = self._call(node)
            elif value.device != self.device:  # a scalar on the host
                copy = self._graph.call_function(torch.ops.aten.scalar_tensor.default, (1,), {"dtype": value.dtype})
            else:
                copy = self._placeholder(node)
            self._copies[node] = copy
        return self._copies[node]


@contextlib.contextmanager
def _as_a_reason(apart_from: type[Exception] = UnsupportedError) -> Iterator[None]:
    try:
        yield
    except apart_from:
        raise
    except Exception as error:
        reason = f"Inductor's code for the region could not be built for the race: {cause_of(error)}"
        raise UnsupportedError(reason) from error


def compile_baseline(region: BaselineRegion, values: Values) -> Callable[[Tensors], Callable[[], object]]:
    """Must be called outside the fake mode and the tracing context of the graph that is being compiled."""
    inductor_meta_from_config()  # the first call takes half a second, and now it overlaps with our builds
    extraction = _Extraction(region, values)
    run: Callable[..., object] = extraction.module
    # For a GEMM alone, Inductor's code is one call of the same ATen op, unless it is tuning templates of its own.
    is_alone = len(region.members) == 1 and not region.absorbed and not region.group.prologue
    if not is_alone or inductor_config.max_autotune or inductor_config.max_autotune_gemm:
        with _as_a_reason(), torch.no_grad(), triton_in_background():
            examples: list[Any] = [
                torch.empty_strided(layout.shape, layout.strides, dtype=dtype.native, device=extraction.device)
                for dtype, layout, _ in extraction.requests
            ]
            run = inductor.compile(extraction.module, examples, options=_SETTINGS)
    has_run = False

    def bind(tensors: Tensors) -> Callable[[], object]:
        nonlocal has_run
        bound = functools.partial(run, *tensors.take(extraction.requests))
        if not has_run:  # only now does a kernel that Triton could not build show
            with _as_a_reason(apart_from=torch.OutOfMemoryError):
                bound()
            has_run = True
        return bound

    return bind
