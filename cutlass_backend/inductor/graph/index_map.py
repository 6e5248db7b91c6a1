"""Relates the tensors around a GEMM to its batch, rows and columns, through the views that lie between them."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import halves
from cutlass_backend.inductor.aten.symbolic import Size, same, same_shape, shape_of, strides_of, value_of
from cutlass_backend.ir.fusion import Levels

aten = torch.ops.aten

# Views that keep the order of elements. An expand is one only if it keeps their number too.
RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.expand.default,
    aten.alias.default,
)


@dataclass(frozen=True)
class IndexMap:
    """A shape in which the GEMM's output appears."""

    extents: tuple[Size, ...]  # batch, M, N
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # the dimensions longer than 1, as the row-major output has them: outermost first
    views: tuple[Node, ...] = ()  # that lead here from the GEMM
    doubled: bool = False  # the tensor is two of this shape, side by side along the columns
    keeps_columns: bool = True  # every view on the way was a reshape that left the last dimension alone

    @staticmethod
    def of(product: Tensor, doubled: bool = False) -> "IndexMap":
        shape = _halved(shape_of(product)) if doubled else shape_of(product)
        return IndexMap((1, *shape)[-3:], shape, _long_dims(shape), doubled=doubled)

    @property
    def sides(self) -> tuple[int | None, ...]:
        return halves.SIDES if self.doubled else (None,)

    def fits(self, tensor: Tensor) -> bool:
        return same_shape(shape_of(tensor), (*self.shape[:-1], 2 * self.shape[-1]) if self.doubled else self.shape)

    def matches(self, other: "IndexMap") -> bool:
        """Whether each index names the same element of the GEMM's output in both."""
        return (self.order, self.doubled) == (other.order, other.doubled) and same_shape(self.shape, other.shape)

    def reshaped(self, shape: tuple[Size, ...], views: tuple[Node, ...] = ()) -> "IndexMap | None":
        if self.order != tuple(sorted(self.order)) or not same(math.prod(shape), math.prod(self.shape)):
            return None
        keeps_columns = self.keeps_columns and shape[-1:] == self.shape[-1:]
        return IndexMap(self.extents, shape, _long_dims(shape), views, self.doubled, keeps_columns)

    def through(self, view: Node) -> "IndexMap | None":
        """The index_map on the other side of a view, if it still shows each element once."""
        if self.doubled and (halves.is_split(view) or halves.side_of(view) is not None):
            return replace(self, doubled=halves.is_split(view))
        if not isinstance(value_of(view), Tensor):
            return None
        shape, views = shape_of(value_of(view)), (*self.views, view)
        if self.doubled:
            fits = view.target is aten.reshape.default and shape[-1] == 2 * self.shape[-1]
            return self.reshaped(_halved(shape), views) if fits else None
        if view.target is aten.permute.default:
            sources = [dim % len(shape) for dim in value_of(view.args[1])]
            return IndexMap(self.extents, shape, tuple(map(sources.index, self.order)), views, keeps_columns=False)
        index_map = self.reshaped(shape, views) if view.target in RESHAPES else None
        return (
            index_map
            if not index_map or view.target is aten.reshape.default
            else replace(index_map, keeps_columns=False)
        )

    @functools.cached_property
    def axes(self) -> list[list[int]] | None:
        """The dimensions that make up the batch, the rows and the columns. None if one dimension spans two axes."""
        remaining, axes = list(self.order), []
        for extent in self.extents:
            dims: list[int] = []
            while not same(math.prod(self.shape[dim] for dim in dims), extent):
                if not remaining:
                    return None
                dims.append(remaining.pop(0))
            axes.append(dims)
        return axes

    def locate(self, tensor: Tensor) -> tuple[Levels, ...]:
        """How a tensor that broadcasts against this index_map is indexed. Its strides decide, and never its lengths."""
        shape, strides = shape_of(tensor), strides_of(tensor)
        missing = len(self.shape) - len(shape)
        varying = {dim + missing for dim in _long_dims(shape) if strides[dim] != 0}
        if not varying:
            return ((), (), ())
        if self.axes is None:
            raise UnsupportedError("a view mixes the GEMM's rows with its columns or its batch")

        def continues(level: tuple[int, ...], dims: tuple[int, ...]) -> bool:
            if level and dims:
                return same(strides[level[-1]], strides[dims[0]] * shape[dims[0]])
            return level == dims

        result = []
        for axis in self.axes:
            levels: list[tuple[int, ...]] = []
            for dim in axis:
                own = (dim - missing,) if dim in varying else ()
                if levels and continues(levels[-1], own):
                    levels[-1] += own
                else:
                    levels.append(own)
            if len(levels) > 2:
                raise UnsupportedError("an input needs more than two strides along one axis")
            result.append(tuple(levels) if any(levels) else ())
        return tuple(result)

    def is_column_major(self, tensor: Tensor) -> bool:
        """For a tensor of this index_map's shape, which must be dense in one of the two layouts."""
        if self._is_dense(tensor, list(self.order)):
            return False
        if self.axes and not self.doubled and self._is_dense(tensor, self.axes[0] + self.axes[2] + self.axes[1]):
            return True
        raise UnsupportedError("a result is neither row-major nor column-major")

    def _is_dense(self, tensor: Tensor, order: list[int]) -> bool:
        shape, strides = shape_of(tensor), strides_of(tensor)
        return all(same(strides[dim], math.prod(shape[d] for d in order[i + 1 :])) for i, dim in enumerate(order))


def _long_dims(shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape) if size != 1)


def _halved(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return (*shape[:-1], shape[-1] // 2)
