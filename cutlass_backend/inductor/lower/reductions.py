"""Adds the small reduction that turns a kernel's partial results into the result that the graph asked for."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.graph.reduction import FusedReduction
from cutlass_backend.ir.reduction import GROUP_COLUMNS, GROUP_ROWS, Combine

aten, prims = torch.ops.aten, torch.ops.prims

Call = Callable[..., Node]  # adds a node to the graph

_OPS = {Combine.SUM: aten.sum.dim_IntList, Combine.MAX: aten.amax.default, Combine.MIN: aten.amin.default}


def finish(reduction: FusedReduction, partials: Sequence[Node], call: Call) -> dict[Node, Node]:
    """A replacement for each of the reduction's results."""
    totals = [_total(reduction, partials[0], call)]
    if reduction.is_mean:
        totals = [call(aten.div.Tensor, totals[0], reduction.count)]
    if reduction.has_variance:
        totals.insert(0, _variance(reduction, partials[0], partials[1], totals[0], call))
    if reduction.is_softmax:
        rescaling = call(aten.exp.default, call(aten.sub.Tensor, partials[0], totals[0]))
        totals.append(call(aten.sum.dim_IntList, call(aten.mul.Tensor, partials[1], rescaling), [-1], True))
    replacements = {}
    for result in reduction.results:
        total, wanted = totals[0 if result is reduction.node else value_of(result.args[1])], value_of(result)
        if wanted.dtype is not torch.float32:
            total = call(prims.convert_element_type.default, total, wanted.dtype)
        replacements[result] = call(aten.reshape.default, total, list(shape_of(wanted)))
    return replacements


def _total(reduction: FusedReduction, partial: Node, call: Call) -> Node:
    """It keeps the reduced dimensions, so that it broadcasts against the partial results."""
    last = value_of(partial).dim() - 1
    dims = [*range(last)] * reduction.rows + [last] * reduction.columns
    if reduction.block:  # the partial results take the source's dimensions, with one row for each group
        source = reduction.index_map
        assert source.axes
        shape = [source.shape[dim] // (GROUP_ROWS if dim == source.axes[1][-1] else 1) for dim in source.order]
        partial, dims = call(aten.reshape.default, partial, shape), [*map(source.order.index, reduction.block)]
    if reduction.combine in _OPS:
        return call(_OPS[reduction.combine], partial, dims, True)
    for dim in dims:
        partial = call(aten.prod.dim_int, partial, dim, True)
    return partial


def _variance(reduction: FusedReduction, sums: Node, m2: Node, mean: Node, call: Call) -> Node:
    """Chan's formula: each group adds its own M2, and its size times the square of its mean's distance from `mean`."""
    sizes = _group_sizes(reduction, sums, call)
    distance = call(aten.sub.Tensor, call(aten.div.Tensor, sums, sizes), mean)
    between = call(aten.mul.Tensor, call(aten.mul.Tensor, distance, distance), sizes)
    total = _total(reduction, call(aten.add.Tensor, m2, between), call)
    return call(aten.div.Tensor, total, reduction.degrees_of_freedom)


def _group_sizes(reduction: FusedReduction, partial: Node, call: Call) -> Node | int:
    """How many values each partial result stands for. The last group of a matrix, or of a half, may be short."""
    group, dim = (GROUP_COLUMNS, -1) if reduction.columns else (GROUP_ROWS, -2)
    extent, value = reduction.index_map.extents[dim], value_of(partial)
    if extent % group == 0:
        return group
    options = {"dtype": torch.int64, "device": value.device, "requires_grad": False}
    starts = call(prims.iota.default, shape_of(value)[dim], start=0, step=group, **options)
    starts = call(aten.remainder.Scalar, starts, math.ceil(extent / group) * group)
    sizes = call(aten.clamp_max.default, call(aten.add.Tensor, call(aten.neg.default, starts), extent), group)
    return sizes if reduction.columns else call(aten.unsqueeze.default, sizes, 1)
