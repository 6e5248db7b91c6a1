"""Says which element of a GEMM's product each element of a nearby tensor belongs to.

All of the pass's reasoning about indices is here: views, broadcasting, and cutting or joining halves.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import halves, rows
from cutlass_backend.inductor.aten.symbolic import Size, same, same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_view
from cutlass_backend.inductor.graph.pending_view import Argument, PendingView
from cutlass_backend.ir.fusion import Half, Levels

aten = torch.ops.aten

_OTHER_ELEMENTS = "it reads other elements of the product than its own"


@dataclass(frozen=True)
class IndexMap:
    """Maps the indices of a tensor to the product's (batch, row, column).

    Reading the tensor's dimensions in `order` visits the product's elements in row-major order. A tensor that
    `has_halves` is twice as wide as `shape`, and each half is mapped on its own. So a gate's two products, or the two
    pieces of a `cat`, are computed together.
    """

    extents: tuple[Size, ...]  # the product's batch, M and N
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # the dimensions that are longer than 1, outermost first
    views: tuple[Node, ...] = ()  # those that lead from the GEMM to this tensor
    has_halves: bool = False
    keeps_columns: bool = True  # every view on the way was a reshape that left the last dimension alone

    @staticmethod
    def of(product: Tensor, has_halves: bool = False) -> "IndexMap":
        shape = _halved(shape_of(product)) if has_halves else shape_of(product)
        return IndexMap((1, *shape)[-3:], shape, _long_dims(shape), has_halves=has_halves)

    @property
    def pieces(self) -> tuple[Half | None, ...]:
        """The pieces of the tensor that each have one value in an epilogue. None stands for the whole tensor."""
        return tuple(Half) if self.has_halves else (None,)

    # Following the graph forwards

    def after(self, node: Node, others: Sequence["IndexMap"]) -> "IndexMap":
        """The map of a view or an elementwise op, if this and `others` are the maps of the inputs that have one."""
        if is_view(node):
            if viewed := self._through(node):
                return viewed
            raise UnsupportedError("it is a view that does not show each element of the product once")
        if not all(map(self._matches, others)):
            raise UnsupportedError(_OTHER_ELEMENTS)
        if self.has_halves and halves.is_glu(node):
            return replace(self, has_halves=False)
        joins = halves.joined_by(node) and self.keeps_columns and not self.has_halves
        result = replace(self, has_halves=True) if joins else self
        if not isinstance(value_of(node), Tensor) or not same_shape(shape_of(value_of(node)), result._whole_shape):
            raise UnsupportedError(_OTHER_ELEMENTS)
        return result

    def reshaped(self, shape: tuple[Size, ...], views: tuple[Node, ...] = ()) -> "IndexMap | None":
        """None if the reshape would mix up the product's elements."""
        if self.order != tuple(sorted(self.order)) or not same(math.prod(shape), math.prod(self.shape)):
            return None
        keeps_columns = self.keeps_columns and shape[-1:] == self.shape[-1:]
        return IndexMap(self.extents, shape, _long_dims(shape), views, self.has_halves, keeps_columns)

    def _through(self, view: Node) -> "IndexMap | None":
        """None unless the view shows each element exactly once."""
        if self.has_halves and (halves.is_split(view) or halves.half_of(view)):
            return replace(self, has_halves=halves.is_split(view))
        if not isinstance(value_of(view), Tensor):
            return None
        shape, views = shape_of(value_of(view)), (*self.views, view)
        if self.has_halves:
            fits = view.target is aten.reshape.default and shape[-1] == 2 * self.shape[-1]
            return self.reshaped(_halved(shape), views) if fits else None
        if view.target is aten.permute.default:
            sources = [dim % len(shape) for dim in value_of(view.args[1])]
            return IndexMap(self.extents, shape, tuple(map(sources.index, self.order)), views, keeps_columns=False)
        result = self.reshaped(shape, views) if view.target in RESHAPES else None
        return result if not result or view.target is aten.reshape.default else replace(result, keeps_columns=False)

    def _matches(self, other: "IndexMap") -> bool:
        """Whether each index names the same element of the product in both."""
        is_alike = (self.order, self.has_halves) == (other.order, other.has_halves)
        return is_alike and same_shape(self.shape, other.shape)

    @property
    def _whole_shape(self) -> tuple[Size, ...]:
        return (*self.shape[:-1], 2 * self.shape[-1]) if self.has_halves else self.shape

    # Reading and writing tensors

    def copied_from(self, node: Node, piece: Half | None) -> tuple[Node, Half | None] | None:
        """If the node with this map only moves values, the piece of its input that a piece of it is."""
        if is_view(node):
            return node.all_input_nodes[0], piece if self.has_halves else halves.half_of(node)
        if piece and (joined := halves.joined_by(node)):
            return joined[piece], None
        return (scatter.matrix, piece) if (scatter := rows.scatter_of(node)) else None

    @property
    def is_matrix(self) -> bool:
        """Whether the tensor's two dimensions are the product's rows and columns."""
        return len(self.shape) == 2 and self.axes == [[], [0], [1]]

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
        """How to index an input that broadcasts against this shape.

        Only its strides decide. Its lengths would not tell a row from a column where M equals N.
        """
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

    def is_column_major(self, result: Tensor) -> bool:
        """How a result with this map lies in memory. Raises UnsupportedError if a kernel could not write it."""
        if self.has_halves and not halves.width_of_half(result):
            raise UnsupportedError("the halves of a result are not aligned")
        if _is_dense(result, self.order):
            return False
        if self.axes and not self.has_halves and _is_dense(result, self.axes[0] + self.axes[2] + self.axes[1]):
            return True
        raise UnsupportedError("a result is neither row-major nor column-major")


def piece_of(node: Node, piece: Half | None) -> Argument:
    """One half of a tensor. A tensor that is broadcast along the last dimension is the same for both halves."""
    value = value_of(node)
    if piece is None or not isinstance(value, Tensor) or shape_of(value)[-1:] in ((), (1,)):
        return node
    width = shape_of(value)[-1] // 2
    start = width if piece is Half.RIGHT else 0
    return PendingView(node, ((aten.slice.Tensor, (value.dim() - 1, start, start + width)),))


def _is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    shape, strides = shape_of(tensor), strides_of(tensor)
    return all(same(strides[dim], math.prod(shape[d] for d in order[i + 1 :])) for i, dim in enumerate(order))


def _long_dims(shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape) if size != 1)


def _halved(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return (*shape[:-1], shape[-1] // 2)
