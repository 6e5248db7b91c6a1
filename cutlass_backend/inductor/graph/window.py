"""A tensor that shows only some columns of each head, such as one half of a rotary embedding's."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import Size, named_arguments, shape_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES
from cutlass_backend.ir.heads import MAX_WIDTH, PAIR

aten = torch.ops.aten

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


@dataclass(frozen=True)
class Window:
    """The last dimensions of a tensor, which stand in place of a head's. An epilogue computes all of a head's columns,
    and the tensor's elements are the values at `columns`.
    """

    width: int  # of the head
    columns: range
    shape: tuple[int, ...]  # the dimensions that the columns make up
    is_uniform: bool = False  # it has one element, and every column has that value

    @staticmethod
    def whole(width: int) -> "Window":
        return Window(width, range(width), (width,))

    @property
    def is_whole(self) -> bool:
        return self.columns == range(self.width)

    @property
    def alternates(self) -> bool:
        """Whether it has one column of each pair."""
        return not self.is_uniform and (self.columns.step == PAIR or (self.width, len(self.columns)) == (PAIR, 1))

    @property
    def every(self) -> int | None:
        """If it has one of every so many columns of the product, that number."""
        if self.is_uniform:
            return self.width
        return PAIR if self.alternates and PAIR * len(self.columns) == self.width else None

    def through(self, view: Node, leading: tuple[Size, ...]) -> "Window | None":
        """The window of a view, if that changes only these dimensions. `leading` are the tensor's others."""
        if view.target in _SPLITS:  # each piece is a view of its own
            return self if self._is_along_last(view, leading) else None
        if not isinstance(value_of(view), torch.Tensor) or shape_of(value_of(view))[: len(leading)] != leading:
            return None
        tail = shape_of(value_of(view))[len(leading) :]
        if view.target is aten.expand.default and self.is_uniform and tail == (self.width,):
            return Window.whole(self.width)
        if view.target in RESHAPES:
            fits = math.prod(tail) == len(self.columns)
            return Window(self.width, self.columns, tail, self.is_uniform) if fits else None
        places = self._places(view, leading)
        if not places:
            return None
        last = self.shape[-1]
        if len(self.columns) == last:
            columns = self.columns[places.start : places.stop : places.step]
        elif len(places) == 1:
            columns = self.columns[places.start :: last]
        else:
            return None
        result = Window(self.width, columns, tail, self.is_uniform)
        is_regular = columns.step == 1 or result.alternates
        return result if is_regular and (self.width <= MAX_WIDTH or result.every) else None

    def _is_along_last(self, node: Node, leading: tuple[Size, ...]) -> bool:
        return bool(self.shape) and named_arguments(node)["dim"] in (-1, len(leading) + len(self.shape) - 1)

    def _places(self, view: Node, leading: tuple[Size, ...]) -> range | None:
        """Those that a view keeps of the last dimension."""
        if view.target is operator.getitem and (split := view.all_input_nodes[0]).target in _SPLITS:
            is_unbound, index = split.target is aten.unbind.int, value_of(view.args[1])
            lengths = [1 if is_unbound else shape_of(piece)[-1] for piece in value_of(split)]
            return range(sum(lengths[:index]), sum(lengths[:index]) + lengths[index])
        if view.target not in (aten.slice.Tensor, aten.select.int) or view.all_input_nodes[1:]:
            return None
        if not self._is_along_last(view, leading):
            return None
        given, places = named_arguments(view), range(self.shape[-1])
        if view.target is aten.select.int:
            return range(places[given["index"]], places[given["index"]] + 1)
        return places[given["start"] : given["end"] : given["step"]]

    def shift_from(self, source: "Window") -> tuple[int, int]:
        """The width and the shift of the roll that brings each of the source's elements to its column here."""
        shift = source.columns.start - self.columns.start
        if source.is_uniform or source.columns == self.columns:
            return PAIR, 0
        if [column - shift for column in source.columns] != list(self.columns):
            raise UnsupportedError("it reads columns at several distances from its own")
        is_in_pair = self.alternates and source.columns.start // PAIR == self.columns.start // PAIR
        return (PAIR, 1) if is_in_pair else (self.width, shift)

    @property
    def bounds(self) -> tuple[int, int, int]:
        """The numbers of a `within` node that tells its columns from those of the other pieces of a `cat`."""
        start = self.columns.start
        return (PAIR, start % PAIR, start % PAIR + 1) if self.alternates else (self.width, start, self.columns[-1] + 1)


def joined(pieces: Sequence[Window]) -> tuple[Window, list[Window]]:
    """The window of a `cat` along the last dimension, and the part of it that each piece becomes."""
    first, count = pieces[0], sum(len(piece.columns) for piece in pieces)
    if count > first.width or not all(piece.shape for piece in pieces):
        raise UnsupportedError("it joins more columns than a head has")
    start = min(first.width - count, *(piece.columns.start for piece in pieces))
    columns, lengths = range(start, start + count), [piece.shape[-1] for piece in pieces]
    if count == sum(lengths):
        places = [columns[sum(lengths[:index]) :][:length] for index, length in enumerate(lengths)]
    elif lengths == [1, 1] and start % PAIR == 0:
        places = [columns[0::PAIR], columns[1::PAIR]]
    else:
        raise UnsupportedError("it interleaves more than pairs of columns")
    parts = [Window(first.width, place, piece.shape) for place, piece in zip(places, pieces, strict=True)]
    return Window(first.width, columns, (*first.shape[:-1], sum(lengths))), parts


def around(piece: Window, length: int, places: range) -> tuple[Window, Window]:
    """The window of a tensor that has the piece at these places of its last dimension, and the part that it becomes."""
    start = min(piece.width - length, piece.columns.start // length * length)
    alternates = places.step == PAIR and PAIR * len(places) == length
    if alternates and piece.alternates and (piece.width, piece.shape) == (PAIR, ()):  # each pair is a head
        return Window.whole(PAIR), Window(PAIR, range(places.start, places.start + 1), ())
    if (
        piece.is_uniform
        or piece.shape != (len(places),)
        or start < 0
        or not (places.step == 1 or (alternates and start % PAIR == 0))
    ):
        raise UnsupportedError("it is not a run of a head's columns, or every other one")
    columns = range(start, start + length)
    part = Window(piece.width, columns[places.start : places.stop : places.step], piece.shape)
    return Window(piece.width, columns, (length,)), part
