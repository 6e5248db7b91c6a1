"""Replaces a region with one call of our op."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.pointwise import constant_of, is_cast
from cutlass_backend.inductor.aten.symbolic import layout_at, same, shape_of, value_of
from cutlass_backend.inductor.graph import ordering, strides
from cutlass_backend.inductor.graph.graph_info import is_view
from cutlass_backend.inductor.graph.pending_view import Argument
from cutlass_backend.inductor.lower.op import op_for
from cutlass_backend.inductor.plan.layouts import LayoutChoice, Relayout
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import matrix_strides
from cutlass_backend.runtime.program import Program

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "from_node", "custom")


def add_call(graph: Graph, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node, with its fake value and with the place in the model that `like` has."""
    node = graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _PROVENANCE if key in like.meta})
    with value_of(like).fake_mode:
        node.meta["val"] = target(*torch.fx.map_arg(args, value_of), **kwargs)
    return node


def copy_as(graph: Graph, source: Node, wanted: Tensor) -> Node:
    """A copy of `source` in new memory, with the strides of `wanted`, which is dense.

    Inductor chooses the strides of a clone itself, and may pad them. So the copy is flat, and is then viewed.
    """
    call, traced = functools.partial(add_call, graph, source), layout_at(wanted).strides
    order = sorted(range(wanted.dim()), key=lambda dim: -traced[dim])
    sizes = [
        size if isinstance(size, int) else call(aten.sym_size.int, source, dim) for dim, size in enumerate(wanted.shape)
    ]
    flat = call(aten.reshape.default, call(aten.permute.default, source, order), [-1])
    written = call(inductor_prims.force_stride_order, call(aten.clone.default, flat), [1])
    shaped = call(aten.reshape.default, written, [sizes[dim] for dim in order])
    return call(aten.permute.default, shaped, [order.index(dim) for dim in range(wanted.dim())])


def restore_saved(graph: Graph) -> None:
    """Gives eager's strides back to the tensors that a forward graph saved with padding, where they could matter."""
    for placeholder in strides.padded_inputs(list(graph.nodes)):
        users = set(placeholder.users)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            placeholder.replace_all_uses_with(
                copy_as(graph, placeholder, strides.as_traced(placeholder)), users.__contains__
            )


def _as_wanted(tensor: Tensor, relayout: Relayout | None) -> Tensor:
    if relayout is None:
        return tensor
    strides = matrix_strides(tensor.shape, DType.of(tensor.dtype), relayout.column_major, relayout.padded)
    return tensor.new_empty_strided(tensor.shape, strides)


class Rewriter:
    """Leaves nodes out of order. `finish` sorts them, and removes those that are no longer used."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._replaced: dict[Node, Node] = {}  # one region's result may be another's argument
        self._retired: list[Node] = []
        self._original = set(graph.nodes)

    def replace(self, choice: LayoutChoice, program: Program) -> None:
        region = choice.region
        with self._graph.inserting_before(region.gemm):
            outputs = iter(self._call(choice, program))
            for result in region.results:
                new = functools.reduce(self._view, region.members[result].views, next(outputs))
                if result in choice.restored:
                    new = copy_as(self._graph, new, value_of(result))
                # Views inside the region may have users outside it, so they move to the new value too.
                result.replace_all_uses_with(new, lambda user: user not in region.members or is_view(user))
                self._replaced[result] = new
            for reduced in region.reductions:
                partials = [next(outputs) for _ in reduced.outputs]
                finished = reduced.finish(partials, functools.partial(add_call, self._graph, reduced.results[0]))
                for result, new in finished.items():
                    result.replace_all_uses_with(new)
                self._replaced.update(finished)
                self._retired += [reduced.node, *finished]
        self._retired += [*region.members, *region.absorbed, *region.shared]

    def _call(self, choice: LayoutChoice, program: Program) -> list[Node]:
        graph, region, gemm = self._graph, choice.region, choice.region.gemm
        arguments = [self._node(argument, gemm) for argument in region.arguments]
        for index, relayout in enumerate(choice.operands):
            if relayout and relayout.by_copy:  # or Inductor might change the layout for the operand's other readers too
                arguments[index] = add_call(graph, gemm, aten.clone.default, arguments[index])
        slots = [i for i, node in enumerate(arguments) if not isinstance(value_of(node), Tensor)]
        tensors = [node for i, node in enumerate(arguments) if i not in slots]
        args = (tensors, [arguments[i] for i in slots], slots, program.encode())
        call = add_call(graph, gemm, op_for(program.fusion), *args)
        # Inductor gives the op's inputs the strides of these values, by having their producers write them so.
        wanted = [value for value in map(value_of, region.arguments) if isinstance(value, Tensor)]
        with value_of(gemm).fake_mode:
            wanted[:2] = map(_as_wanted, wanted, choice.operands)
        call.meta["eager_input_vals"] = ((wanted, *torch.fx.map_arg(args[1:], value_of)), {})
        if isinstance(value_of(call), Tensor):
            return [call]
        return [add_call(graph, gemm, operator.getitem, call, index) for index in range(len(value_of(call)))]

    def _node(self, argument: Argument, like: Node) -> Node:
        if isinstance(argument, Node):
            return self._replaced.get(argument, argument)
        node = self._node(argument.source, like)
        for target, args in argument.steps:
            node = add_call(self._graph, like, target, node, *args)
        return node

    def _view(self, node: Node, view: Node) -> Node:
        """The same view of another tensor. Across a cut or a join of halves, that tensor has its own last dimension."""
        args: Any = view.args[1:]
        shape = shape_of(value_of(node))
        if not same(math.prod(shape), math.prod(shape_of(value_of(view)))):
            args = ([*args[0][:-1], shape[-1]],)
        assert callable(view.target)
        target = aten.reshape.default if view.target in (aten.view.default, aten._unsafe_view.default) else view.target
        return add_call(self._graph, view, target, node, *args)

    def finish(self) -> None:
        if not self._retired:
            return
        retired = set(self._retired)
        for node in reversed(list(ordering.inputs_first(self._graph.nodes))):
            if node in retired and not node.users:
                sources = node.all_input_nodes
                retired.update(x for x in sources if is_view(x) or is_cast(x) or constant_of(x) is not None)
                self._graph.erase_node(node)
        ordering.sort(self._graph, added=set(self._graph.nodes) - self._original)
