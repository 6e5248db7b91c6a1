"""Replaces a region with one call of our op."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.pending_view import Argument, take_step
from cutlass_backend.inductor.aten.pointwise import constant_of, is_cast
from cutlass_backend.inductor.aten.rows import is_empty
from cutlass_backend.inductor.aten.symbolic import same, shape_of, strides_of, value_of, when_large
from cutlass_backend.inductor.aten.views import is_view
from cutlass_backend.inductor.graph import ordering
from cutlass_backend.inductor.graph.edits import add_call, add_copy
from cutlass_backend.inductor.graph.graph_info import segments
from cutlass_backend.inductor.graph.index_map import is_contiguous
from cutlass_backend.inductor.graph.region import Deferral, Region
from cutlass_backend.inductor.lower import reductions
from cutlass_backend.inductor.lower.op import op_for
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.runtime.program import Program

aten = torch.ops.aten


class Rewriter:
    """Leaves nodes out of order. `finish` sorts them, and removes those that are no longer used."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._replaced: dict[Node, Node] = {}  # one region's result may be another's argument
        self._retired: list[Node] = []
        self._segment = segments(list(graph.nodes))
        self._made: dict[tuple[Any, ...], Node] = {}  # the steps of pending views, which calls in one segment share
        self._stored: dict[Argument, Node] = {}  # pending views that are outputs of our calls

    def replace(self, choice: LayoutChoice, program: Program) -> None:
        region = choice.region
        with self._graph.inserting_before(region.gemm):
            outputs = iter(self._call(choice, program))
            if region.copy:
                self._remove_copy(region.copy)
            elif region.destinations:
                for result, destination in zip(region.results, region.destinations, strict=True):
                    if destination.update:
                        self._replace_update(destination.update, next(outputs))
                    else:
                        self._replace_result(choice, result, next(outputs))
            else:
                for result in region.results:
                    self._replace_result(choice, result, self._viewed_as(region, result, next(outputs)))
            for reduced in region.reductions:
                partials = [next(outputs) for _ in reduced.outputs]
                finished = reductions.finish(
                    reduced, partials, functools.partial(add_call, self._graph, reduced.results[0])
                )
                for result, new in finished.items():
                    result.replace_all_uses_with(new)
                self._replaced.update(finished)
                self._retired += [reduced.node, *finished]
            if region.deferral:
                self._store(region.deferral, *outputs)
        self._retired += [*region.members, *region.absorbed, *region.shared, *region.group.prologue]

    def _store(self, deferral: Deferral, weighted: Node, squares: Node) -> None:
        self._stored |= {deferral.weighted: weighted, deferral.squares: squares}
        call = functools.partial(add_call, self._graph, deferral.mean)
        *rows, k = shape_of(value_of(deferral.weighted.source))
        total = call(aten.sum.dim_IntList, squares, [1])
        mean = call(aten.div.Tensor, total, k)
        shaped = call(aten.reshape.default, mean, [*rows, 1])
        deferral.mean.replace_all_uses_with(shaped)
        self._retired += [total, mean, shaped]

    def _viewed_as(self, region: Region, result: Node, output: Node) -> Node:
        if region.fusion.has_heads:
            return self._shaped_like(result, output)
        return functools.reduce(self._view, region.members[result].views, output)

    def _replace_result(self, choice: LayoutChoice, result: Node, new: Node) -> None:
        if result in choice.restored:
            new = add_copy(self._graph, new, value_of(result))
        # Views inside the region may have users outside it, so they move to the new value too.
        result.replace_all_uses_with(new, lambda user: user not in choice.region.members or is_view(user))
        self._replaced[result] = new

    def _remove_copy(self, copy: Node) -> None:
        copy.replace_all_uses_with(copy.all_input_nodes[0])
        self._retired.append(copy)

    def _replace_update(self, update: Node, new: Node) -> None:
        (copy,) = (user for user in update.all_input_nodes[0].users if user.target is aten.copy_.default)
        self._remove_copy(copy)
        update.replace_all_uses_with(new)
        self._replaced[update] = new
        self._retired.append(update)

    def _overwritten(self, region: Region) -> tuple[Any, ...]:
        """The op's further arguments, if its outputs are not its own to allocate."""
        if region.copy:
            return region.copy.all_input_nodes[:1], []
        outs = []
        for result, destination in zip(region.results, region.destinations, strict=False):
            if destination.update:
                outs.append(destination.update.all_input_nodes[0])
            else:
                value = value_of(result)
                layout, options = ([*value.shape], [*value.stride()]), {"dtype": value.dtype, "device": value.device}
                outs.append(add_call(self._graph, result, aten.empty_strided.default, *layout, **options))
        frames = [number for each in region.destinations for number in (*each.frame.shape, *each.frame.strides)]
        return (outs, frames) if outs else ()

    def _call(self, choice: LayoutChoice, program: Program) -> list[Node]:
        graph, region, gemm = self._graph, choice.region, choice.region.gemm
        arguments = [self._node(argument, gemm) for argument in region.arguments]
        # Inductor has each input written with the strides of its value in `wanted`.
        wanted = choice.wanted_values()
        for index, relayout in choice.relayouts.items():
            if relayout.by_copy:  # or Inductor might change the layout for the operand's other readers too
                arguments[index] = add_call(graph, gemm, aten.clone.default, arguments[index])
        slots = [i for i, node in enumerate(arguments) if not isinstance(value_of(node), Tensor)]
        tensors = [node for i, node in enumerate(arguments) if i not in slots]
        args = (tensors, [arguments[i] for i in slots], slots, program.encode())
        targets = self._overwritten(region)
        call = add_call(graph, gemm, op_for(program.fusion), *args, *targets)
        wanted = [value for value in wanted if isinstance(value, Tensor)]
        call.meta["eager_input_vals"] = ((wanted, *torch.fx.map_arg((*args[1:], *targets), value_of)), {})
        if region.copy:
            return []
        if isinstance(value_of(call), Tensor):
            return [call]
        return [add_call(graph, gemm, operator.getitem, call, index) for index in range(len(value_of(call)))]

    def _node(self, argument: Argument, like: Node) -> Node:
        if isinstance(argument, Node):
            return self._replaced.get(argument, argument)
        if argument in self._stored:
            return self._stored[argument]
        node = self._node(argument.source, like)
        for target, args in argument.steps:
            key = (node, target, torch.fx.map_arg(args, functools.partial(self._node, like=like)), self._segment[like])
            if key not in self._made:
                self._made[key] = take_step(functools.partial(add_call, self._graph, like), *key[:3])
            node = self._made[key]
        return node

    def _shaped_like(self, result: Node, output: Node) -> Node:
        """A dense output, viewed with the shape and the strides of a result."""
        shape, strides = shape_of(value_of(result)), [*map(when_large, strides_of(value_of(result)))]
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        if not is_contiguous(value_of(output)):  # it is column-major
            *batch, rows, columns = range(value_of(output).dim())
            output = add_call(self._graph, result, aten.permute.default, output, [*batch, columns, rows])
        in_order = add_call(self._graph, result, aten.reshape.default, output, [shape[dim] for dim in order])
        return add_call(self._graph, result, aten.permute.default, in_order, [*map(order.index, range(len(shape)))])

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
                retired.update(
                    x for x in sources if is_view(x) or is_cast(x) or is_empty(x) or constant_of(x) is not None
                )
                self._graph.erase_node(node)
        ordering.sort(self._graph, added=set(self._graph.nodes).difference(self._segment))
