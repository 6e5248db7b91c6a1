"""Says which element of a GEMM's product each element of a nearby tensor belongs to.

All of the pass's reasoning about indices is here: views, broadcasting, cutting or joining halves, and windows.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import halves, heads, rows
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, then
from cutlass_backend.inductor.aten.symbolic import Size, same, same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_view
from cutlass_backend.inductor.graph.window import Window, around, joined
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ByHead, Half, Levels, Output
from cutlass_backend.ir.heads import UNIT

aten = torch.ops.aten

_OTHER_ELEMENTS = "it reads other elements of the product than its own"


@dataclass(frozen=True)
class IndexMap:
    """Maps the indices of a tensor to the product's (batch, row, column).

    Reading the tensor's dimensions in `order` visits the product's elements in row-major order. A tensor that
    `has_halves` is twice as wide as `shape`, and each half is mapped on its own. So a gate's two products, or the two
    pieces of a `cat`, are computed together. A tensor with a `window` has the window's dimensions in place of the last
    one of `shape`, which is then a head.
    """

    extents: tuple[Size, ...]  # the product's batch, M and N
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # the dimensions that are longer than 1, outermost first
    views: tuple[Node, ...] = ()  # those that lead from the GEMM to this tensor
    has_halves: bool = False
    keeps_columns: bool = True  # every view on the way was a reshape that left the last dimension alone
    window: Window | None = None
    had_window: bool = False  # this tensor or an earlier one, so `views` do not lead here

    @staticmethod
    def of(product: Tensor, has_halves: bool = False) -> "IndexMap":
        shape = _halved(shape_of(product)) if has_halves else shape_of(product)
        return IndexMap((1, *shape)[-3:], shape, _long_dims(shape), has_halves=has_halves)

    @property
    def pieces(self) -> tuple[Half | None, ...]:
        """The pieces of the tensor that each have one value in an epilogue. None stands for the whole tensor."""
        return tuple(Half) if self.has_halves else (None,)

    @property
    def frame(self) -> "IndexMap":
        """The map of the whole heads that a window shows a part of."""
        return replace(self, window=None)

    @functools.cached_property
    def own(self) -> "IndexMap":
        """The tensor's map in a product that has only the columns of its window."""
        if not self.window:
            return self
        (batch, m, n), leading = self.extents, self.shape[:-1]
        shape, extents = (*leading, *self.window.shape), (batch, m, n // self.window.width * len(self.window.columns))
        order = (*self.order[:-1], *(dim for dim in _long_dims(shape) if dim >= len(leading)))
        return IndexMap(extents, shape, order, keeps_columns=False, had_window=True)

    @property
    def head(self) -> Window | None:
        """Its window, or a whole one if its last dimension could be a head. Only the columns need be static."""
        if self.window or self.has_halves or not self.axes or self.axes[2][-1:] != [len(self.shape) - 1]:
            return self.window
        is_static = all(isinstance(self.shape[dim], int) for dim in self.axes[2])
        return Window.whole(self.shape[-1]) if is_static else None

    @property
    def is_one_head(self) -> bool:
        """Whether its last dimension has all of the product's columns."""
        return same(self.shape[-1], self.extents[2])

    # Following the graph forwards

    def after(self, node: Node, others: Sequence["IndexMap"], windows: bool = True) -> "IndexMap":
        """The map of a view or an elementwise op, if this and `others` are the maps of the inputs that have one."""
        if is_view(node):
            if viewed := self.through(node) or (self._window_through(node) if windows else None):
                return viewed
            raise UnsupportedError("it is a view that does not show each element of the product once")
        if not all(map(self._matches, others)):
            raise UnsupportedError(_OTHER_ELEMENTS)
        if self.has_halves and halves.is_glu(node):
            return replace(self, has_halves=False)
        if not isinstance(value_of(node), Tensor):
            raise UnsupportedError(_OTHER_ELEMENTS)
        shape, maps = shape_of(value_of(node)), (self, *others)
        result = next((each for each in maps if not (each.window and each.window.is_uniform)), self)
        if result.window and result.window.is_uniform and same_shape(shape, result.shape):  # it is broadcast
            result = result.frame
        elif halves.joined_by(node) and self.keeps_columns and not self.has_halves:
            result = replace(self, has_halves=True)
        is_alike = all(each._broadcasts_to(result) for each in maps if each.window or result.window)
        if not is_alike or not same_shape(shape, result._whole_shape):
            raise UnsupportedError(_OTHER_ELEMENTS)
        return result

    def after_reduction(self, node: Node, whole_rows: bool) -> "IndexMap":
        """The map of a reduction over each head. With `whole_rows`, a row may be a single head."""
        if self.window or not self.head or (self.is_one_head and not (self.had_window or whole_rows)):
            raise UnsupportedError("it does not reduce each of several heads")
        shape = shape_of(heads.result_of(node))[len(self.shape) - 1 :]
        return self._with(Window(self.head.width, range(1), shape, is_uniform=True))

    def after_cat(self, pieces: Sequence["IndexMap"]) -> "IndexMap":
        windows = [piece.window for piece in pieces if piece.window and self._matches(piece)]
        if len(windows) < len(pieces):
            raise UnsupportedError(_OTHER_ELEMENTS)
        return self._with(joined(windows)[0])

    def after_insertion(self, node: Node, places: range, into: "IndexMap | None") -> "IndexMap":
        """The map of a `slice_scatter` of this tensor. `into` is that of its other input, unless that is a constant."""
        shape = shape_of(value_of(node))
        result = self._with(around(self.window, shape[-1], places)[0]) if self.window else None
        if result and not result.window:
            result = result.reshaped(shape)
        if not result or (into and not result._matches(into)):
            raise UnsupportedError(_OTHER_ELEMENTS)
        return result

    def reshaped(self, shape: tuple[Size, ...], views: tuple[Node, ...] = ()) -> "IndexMap | None":
        """None if the reshape would mix up the product's elements. The dimensions that it changes must be innermost."""
        kept = len([*itertools.takewhile(lambda pair: same(*pair), zip(shape, self.shape, strict=False))])
        outer = tuple(dim for dim in self.order if dim < kept)
        if self.order != (*outer, *(dim for dim in _long_dims(self.shape) if dim >= kept)) or self.window:
            return None
        if not same(math.prod(shape), math.prod(self.shape)):
            return None
        order = (*outer, *(dim for dim in _long_dims(shape) if dim >= kept))
        keeps_columns = self.keeps_columns and shape[-1:] == self.shape[-1:]
        return replace(self, shape=shape, order=order, views=views, keeps_columns=keeps_columns)

    def through(self, view: Node) -> "IndexMap | None":
        """None unless the view shows each element exactly once."""
        if self.has_halves and (halves.is_split(view) or halves.half_of(view)):
            return replace(self, has_halves=halves.is_split(view))
        if self.window or not isinstance(value_of(view), Tensor):
            return None
        shape, views = shape_of(value_of(view)), (*self.views, view)
        if self.has_halves:
            fits = view.target is aten.reshape.default and shape[-1] == 2 * self.shape[-1]
            return self.reshaped(_halved(shape), views) if fits else None
        if view.target is aten.permute.default:
            sources = [dim % len(shape) for dim in value_of(view.args[1])]
            order = tuple(map(sources.index, self.order))
            return replace(self, shape=shape, order=order, views=views, keeps_columns=False)
        result = self.reshaped(shape, views) if view.target in RESHAPES else None
        return result if not result or view.target is aten.reshape.default else replace(result, keeps_columns=False)

    def _window_through(self, view: Node) -> "IndexMap | None":
        window = self.head and self.head.through(view, self.shape[:-1])
        return self._with(window) if window else None

    def _with(self, window: Window) -> "IndexMap":
        windowed = replace(self, window=window, keeps_columns=False, had_window=True)
        return windowed.own if window.is_whole else windowed

    def _matches(self, other: "IndexMap") -> bool:
        """Whether each index names the same element of the product in both, or with windows the same head."""
        is_alike = (self.order, self.has_halves) == (other.order, other.has_halves)
        return is_alike and same_shape(self.shape, other.shape)

    def _broadcasts_to(self, other: "IndexMap") -> bool:
        """Whether broadcasting keeps each element in its head, and no element of a head is read twice but for a sum."""
        mine, theirs = self.own.shape, other.own.shape
        return len(mine) == len(theirs) if self.window and self.window.is_uniform else mine == theirs

    @property
    def _whole_shape(self) -> tuple[Size, ...]:
        return (*self.shape[:-1], 2 * self.shape[-1]) if self.has_halves else self.own.shape

    # Reading and writing tensors

    def copied_from(self, node: Node, piece: Half | None) -> tuple[Node, Half | None] | None:
        """If the node with this map only moves values, the piece of its input that a piece of it is."""
        if is_view(node):
            return node.all_input_nodes[0], piece if self.has_halves or self.window else halves.half_of(node)
        if piece and (joined := halves.joined_by(node)):
            return joined[piece], None
        return (scatter.matrix, piece) if (scatter := rows.scatter_of(node)) else None

    @property
    def is_matrix(self) -> bool:
        """Whether the tensor's two dimensions are the product's rows and columns."""
        return len(self.shape) == 2 and self.axes == [[], [0], [1]] and not self.window

    @property
    def is_in_order(self) -> bool:
        """Whether a dense tensor of this shape would have the product's elements at the product's offsets."""
        return self.order == tuple(sorted(self.order)) and not (self.has_halves or self.window)

    def numbers_alike(self, tensor: Tensor, order: Sequence[int]) -> bool:
        """Whether counting through a tensor's dimensions in this order numbers each element as the product does."""
        is_whole = same_shape(shape_of(tensor), self.shape) and not (self.has_halves or self.window)
        return is_whole and self.order == tuple(dim for dim in order if dim in self.order)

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

    def output(self, result: Tensor, dtype: DType, by_head: bool) -> Output:
        """How a result with this map lies in memory. Raises UnsupportedError if a kernel could not write it."""
        if self.has_halves and not halves.width_of_half(result):
            raise UnsupportedError("the halves of a result are not aligned")
        if not (every := self.window.every if self.window else 1):
            raise UnsupportedError("a result has only some of the product's columns")
        if _is_dense(result, self.own.order):
            return Output(dtype, every=every)
        is_plain = not (self.has_halves or self.window)
        if self.axes and is_plain and _is_dense(result, self.axes[0] + self.axes[2] + self.axes[1]):
            return Output(dtype, column_major=True)
        if by_head and self.head and (layout := self.own._by_head(result, every)):
            return Output(dtype, every=every, by_head=layout)
        raise UnsupportedError("a result is neither row-major nor column-major")

    def _by_head(self, result: Tensor, every: int) -> ByHead | None:
        if not self.axes or self.axes[0]:
            return None
        _, rows, columns = self.axes
        for i, j in itertools.product(range(len(rows)), range(1, len(columns) + 1)):
            tokens, width = (math.prod(self.shape[dim] for dim in dims) for dims in (rows[i:], columns[j:]))
            can_build = isinstance(tokens, int) and width * every % UNIT == 0  # a kernel has both as constants
            if can_build and _is_dense(result, rows[:i] + columns[:j] + rows[i:] + columns[j:]):
                return ByHead(tokens, width)
        for i in range(1, len(rows)):
            tokens, width = math.prod(self.shape[dim] for dim in rows[i:]), self.extents[2]
            can_build = (
                isinstance(tokens, int) and isinstance(width, int) and tokens % UNIT == 0 == width * every % UNIT
            )
            if can_build and _is_dense(result, rows[i:] + rows[:i] + columns):
                return ByHead(tokens, width, tokens_first=True)
        return None


def piece_of(node: Argument, piece: Half | None, dim: int = -1) -> Argument:
    """One half of a tensor along `dim`. A tensor that is broadcast along it is the same for both halves."""
    value = value_of(node)
    if piece is None or not isinstance(value, Tensor) or not value.dim() or shape_of(value)[dim] == 1:
        return node
    width = shape_of(value)[dim] // 2
    start = width if piece is Half.RIGHT else 0
    step = (aten.slice.Tensor, (dim % value.dim(), start, start + width))
    return PendingView(node, (step,)) if isinstance(node, Node) else then(node, step)


def is_contiguous(tensor: Tensor) -> bool:
    """As torch's, but it adds no guard."""
    return _is_dense(tensor, _long_dims(shape_of(tensor)))


def _is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether these dimensions, outermost first, follow one another in memory with no gaps."""
    shape, strides = shape_of(tensor), strides_of(tensor)
    return all(same(strides[dim], math.prod(shape[d] for d in order[i + 1 :])) for i, dim in enumerate(order))


def _long_dims(shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape) if size != 1)


def _halved(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return (*shape[:-1], shape[-1] // 2)
