"""Reads ATen's reductions as partial results for an epilogue, and writes the small reduction that finishes them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import is_static, named_arguments, shape_of, value_of
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.ir import rounding
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Output
from cutlass_backend.ir.reduction import GROUP_COLUMNS, GROUP_ROWS, Combine, Reduction

aten, prims = torch.ops.aten, torch.ops.prims

_MEANS = (aten.mean.default, aten.mean.dim)
_MOMENTS = aten.var_mean.correction
_WITH_INDICES = (aten.max.dim, aten.min.dim)
COMBINES: dict[object, Combine] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, *_MEANS, _MOMENTS), Combine.SUM),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), Combine.PRODUCT),
    **dict.fromkeys((aten.amax.default, aten.max.default, aten.max.dim), Combine.MAX),
    **dict.fromkeys((aten.amin.default, aten.min.default, aten.min.dim), Combine.MIN),
}
_FINISHERS = {Combine.SUM: aten.sum.dim_IntList, Combine.MAX: aten.amax.default, Combine.MIN: aten.amin.default}


@dataclass(frozen=True)
class FusedReduction:
    """A reduction of a value in the epilogue. Over rows, it runs over the batch too."""

    node: Node
    index_map: IndexMap  # of its source
    rows: bool
    columns: bool

    @staticmethod
    def of(node: Node, index_map: IndexMap) -> "FusedReduction":
        source = value_of(node.args[0])
        if not is_static(source) or not source.is_floating_point():
            raise UnsupportedError("only floats with static shapes are reduced")
        if node.target in _WITH_INDICES and any(user.args[1:] != (0,) for user in node.users):
            raise UnsupportedError("its indices are used")
        if not all(value.is_contiguous() for value in tree_leaves(value_of(node))):
            raise UnsupportedError("its result is not contiguous")
        named = named_arguments(node).get("dim")
        dims = {
            dim % max(source.dim(), 1) for dim in ([named] if isinstance(named, int) else named or range(source.dim()))
        }
        reduced, kept = (
            [dim for dim in index_map.order if dim in dims],
            [dim for dim in index_map.order if dim not in dims],
        )
        if reduced and not kept:
            return FusedReduction(node, index_map, rows=True, columns=True)
        if reduced and index_map.axes and kept == sorted(kept) and index_map.axes[2] in (kept, reduced):
            return FusedReduction(node, index_map, rows=index_map.axes[2] == kept, columns=index_map.axes[2] == reduced)
        raise UnsupportedError("it runs over neither all rows nor all columns")

    @property
    def source(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def has_variance(self) -> bool:
        return self.node.target is _MOMENTS

    @property
    def results(self) -> list[Node]:
        """The tensors that it gives."""
        if isinstance(value_of(self.node), torch.Tensor):
            return [self.node]
        return [user for user in self.node.users if user.target is operator.getitem]

    @property
    def outputs(self) -> list[Output]:
        """Its tensors of partial results. A warp's stores are adjacent in this layout."""
        combines = [COMBINES[self.node.target], *[Combine.M2] * self.has_variance]
        column_major = self.columns and not self.index_map.doubled
        return [Output(DType.F32, column_major, reduction=Reduction(each, not self.columns)) for each in combines]

    @property
    def observer(self) -> rounding.Observer:
        """A variance at a large mean consists of its values' last bits."""
        return rounding.EXACT if self.has_variance else DType.of(value_of(self.results[0]).dtype)

    def term(self, builder: Builder, value: int) -> int:
        """What is reduced, given the value of its source."""
        if self.has_variance and self._count <= self._correction:
            raise UnsupportedError("it has too few values for a variance")
        if dtype := named_arguments(self.node).get("dtype"):
            if not DType.of(dtype).is_float:
                raise UnsupportedError("only floats are reduced")
            return builder.cast(value, DType.of(dtype))
        return value

    @property
    def _count(self) -> int:
        kept = math.prod(shape_of(value_of(self.results[0])))
        return int(math.prod(shape_of(value_of(self.source))) // kept)

    @property
    def _correction(self) -> float:
        correction = named_arguments(self.node)["correction"]
        return 1 if correction is None else float(correction)

    def finish(self, partials: Sequence[Node], call: Callable[..., Node]) -> dict[Node, Node]:
        """A replacement for each of its results. `call` adds a node to the graph."""
        totals = [self._total(partials[0], call)]
        if self.node.target in _MEANS or self.has_variance:
            totals = [call(aten.div.Tensor, totals[0], self._count)]
        if self.has_variance:
            totals.insert(0, self._variance(partials[0], partials[1], totals[0], call))
        replacements = {}
        for result in self.results:
            total, wanted = totals[0 if result is self.node else value_of(result.args[1])], value_of(result)
            if wanted.dtype is not torch.float32:
                total = call(prims.convert_element_type.default, total, wanted.dtype)
            replacements[result] = call(aten.reshape.default, total, list(shape_of(wanted)))
        return replacements

    def _variance(self, sums: Node, m2: Node, mean: Node, call: Callable[..., Node]) -> Node:
        """Chan's formula: each group adds its own M2, and its size times its mean's squared distance from the mean."""
        sizes = self._group_sizes(sums, call)
        distance = call(aten.sub.Tensor, call(aten.div.Tensor, sums, sizes), mean)
        between = call(aten.mul.Tensor, call(aten.mul.Tensor, distance, distance), sizes)
        return call(
            aten.div.Tensor, self._total(call(aten.add.Tensor, m2, between), call), self._count - self._correction
        )

    def _group_sizes(self, partial: Node, call: Callable[..., Node]) -> Node | int:
        """How many values each partial result stands for. The last group of a matrix, or of a half, may be short."""
        group, extent = (
            (GROUP_COLUMNS, self.index_map.extents[2]) if self.columns else (GROUP_ROWS, self.index_map.extents[1])
        )
        if extent % group == 0:
            return group
        count, device = shape_of(value_of(partial))[-1 if self.columns else -2], value_of(partial).device
        starts = call(
            prims.iota.default, count, start=0, step=group, dtype=torch.int64, device=device, requires_grad=False
        )
        starts = call(aten.remainder.Scalar, starts, math.ceil(extent / group) * group)
        sizes = call(aten.clamp_max.default, call(aten.add.Tensor, call(aten.neg.default, starts), extent), group)
        return sizes if self.columns else call(aten.unsqueeze.default, sizes, 1)

    def _total(self, partial: Node, call: Callable[..., Node]) -> Node:
        """It keeps the reduced dimensions, so that it broadcasts against the partial results."""
        last, combine = value_of(partial).dim() - 1, COMBINES[self.node.target]
        dims = [*range(last)] * self.rows + [last] * self.columns
        if combine in _FINISHERS:
            return call(_FINISHERS[combine], partial, dims, True)
        for dim in dims:
            partial = call(aten.prod.dim_int, partial, dim, True)
        return partial
