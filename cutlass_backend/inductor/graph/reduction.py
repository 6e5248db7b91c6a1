"""One of ATen's reductions, as the partial results that an epilogue writes for it."""

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.heads import correction_of
from cutlass_backend.inductor.aten.symbolic import Size, named_arguments, value_of
from cutlass_backend.inductor.compat import inductor_prims, tree_leaves
from cutlass_backend.inductor.graph.index_map import IndexMap, is_contiguous
from cutlass_backend.ir import rounding
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Output
from cutlass_backend.ir.reduction import GROUP_ROWS, Combine, Reduction

aten = torch.ops.aten

_MEANS = (aten.mean.default, aten.mean.dim)
_MOMENTS = aten.var_mean.correction
_SOFTMAX = inductor_prims.prepare_softmax_online  # gives the maximum, and the sum of exp(x - maximum)
_WITH_INDICES = (aten.max.dim, aten.min.dim)
COMBINES: dict[object, Combine] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, *_MEANS, _MOMENTS), Combine.SUM),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), Combine.PRODUCT),
    **dict.fromkeys((aten.amax.default, aten.max.default, aten.max.dim, _SOFTMAX), Combine.MAX),
    **dict.fromkeys((aten.amin.default, aten.min.default, aten.min.dim), Combine.MIN),
}


def _spans_groups_of_rows(index_map: IndexMap, reduced: list[int]) -> bool:
    """Whether each of a kernel's groups of rows goes whole into one result."""
    if not index_map.axes or index_map.has_halves or not all(isinstance(size, int) for size in index_map.shape):
        return False
    return any(dim in reduced and index_map.shape[dim] % GROUP_ROWS == 0 for dim in index_map.axes[1][-1:])


@dataclass(frozen=True)
class FusedReduction:
    """A reduction of a value in the epilogue. Over rows, it runs over the batch too, unless it has a `block`."""

    node: Node
    index_map: IndexMap  # of its source
    rows: bool
    columns: bool
    block: tuple[int, ...] = ()  # if it has a result for each block of rows: the dimensions that it reduces

    @staticmethod
    def of(node: Node, index_map: IndexMap) -> "FusedReduction":
        source = value_of(node.args[0])
        if not isinstance(index_map.extents[2], int) or not source.is_floating_point():
            raise UnsupportedError("only floats with a static number of columns are reduced")
        if index_map.window:
            raise UnsupportedError("it reads only some of the product's columns")
        if node.target in _WITH_INDICES and any(user.args[1:] != (0,) for user in node.users):
            raise UnsupportedError("its indices are used")
        if not all(map(is_contiguous, tree_leaves(value_of(node)))):
            raise UnsupportedError("its result is not contiguous")
        named = named_arguments(node).get("dim")
        dims = {
            dim % max(source.dim(), 1) for dim in ([named] if isinstance(named, int) else named or range(source.dim()))
        }
        reduced = [dim for dim in index_map.order if dim in dims]
        kept = [dim for dim in index_map.order if dim not in dims]
        if node.target is _SOFTMAX and not (kept and index_map.axes and reduced == index_map.axes[2]):
            raise UnsupportedError("it is a softmax over something other than each row")
        if reduced and not kept:
            return FusedReduction(node, index_map, rows=True, columns=True)
        if reduced and index_map.axes and kept == sorted(kept) and index_map.axes[2] in (kept, reduced):
            return FusedReduction(node, index_map, rows=index_map.axes[2] == kept, columns=index_map.axes[2] == reduced)
        if kept == sorted(kept) and node.target is not _MOMENTS and _spans_groups_of_rows(index_map, reduced):
            return FusedReduction(node, index_map, rows=True, columns=False, block=tuple(reduced))
        raise UnsupportedError(f"it runs over neither all rows, nor all columns, nor blocks of {GROUP_ROWS} rows")

    @property
    def direction(self) -> tuple[object, ...]:
        """One kernel of Inductor's can make all reductions that have the same."""
        return self.rows, self.columns, self.block

    @property
    def source(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def combine(self) -> Combine:
        return COMBINES[self.node.target]

    @property
    def is_mean(self) -> bool:
        return self.node.target in _MEANS or self.has_variance

    @property
    def has_variance(self) -> bool:
        return self.node.target is _MOMENTS

    @property
    def is_softmax(self) -> bool:
        return self.node.target is _SOFTMAX

    @property
    def results(self) -> list[Node]:
        """The tensors that it gives."""
        if isinstance(value_of(self.node), torch.Tensor):
            return [self.node]
        return [user for user in self.node.users if user.target is operator.getitem]

    @property
    def outputs(self) -> list[Output]:
        """Its tensors of partial results, laid out so that a warp's stores are adjacent."""
        combines = [self.combine, *[Combine.M2] * self.has_variance, *[Combine.SUM_EXP] * self.is_softmax]
        column_major = self.columns and not self.index_map.has_halves
        return [Output(DType.F32, column_major, reduction=Reduction(each, not self.columns)) for each in combines]

    @property
    def observer(self) -> rounding.Observer:
        """A variance at a large mean consists of its values' last bits, and so does a softmax of large values."""
        is_exact = self.has_variance or self.is_softmax
        return rounding.EXACT if is_exact else DType.of(value_of(self.results[0]).dtype)

    def term(self, builder: Builder, value: int) -> int:
        """What is reduced, given the value of its source."""
        if self.has_variance and not (isinstance(self.count, int) and self.degrees_of_freedom > 0):
            raise UnsupportedError("it has too few values for a variance, or a dynamic number")
        if dtype := named_arguments(self.node).get("dtype"):
            if not DType.of(dtype).is_float:
                raise UnsupportedError("only floats are reduced")
            return builder.cast(value, DType.of(dtype))
        return value

    @property
    def count(self) -> Size:
        """How many values go into each result."""
        if self.block:
            return math.prod(self.index_map.shape[dim] for dim in self.block)
        batch, m, n = self.index_map.extents
        return (batch * m if self.rows else 1) * (n * len(self.index_map.pieces) if self.columns else 1)

    @property
    def degrees_of_freedom(self) -> float:
        """What a variance is divided by."""
        return int(self.count) - correction_of(self.node)
