"""Translates what moves values between the columns of a head."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.graph import tables, window
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.window import Window
from cutlass_backend.ir import heads
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Input
from cutlass_backend.ir.reduction import Combine

_MAX_DEPTH = 8  # of the ops that a roll is moved past


class Across:
    """`inputs` are those of the builder's epilogue, in their order. They may grow."""

    def __init__(self, builder: Builder, inputs: Collection[tuple[Argument, Input]], whole_rows: bool) -> None:
        self._builder, self._inputs, self._whole_rows = builder, inputs, whole_rows

    def moved(self, value: int, source: Window | None, target: Window | None) -> int:
        """The elements of a tensor with one window, at the columns of another."""
        return self._rolled(value, *target.shift_from(source)) if source and target else value

    def as_stored(self, value: int, source: Window | None) -> int:
        """An output keeps the first column of each pair."""
        return self._rolled(value, heads.PAIR, source.columns.start) if source and source.alternates else value

    def joined(self, pieces: Sequence[tuple[int, IndexMap]], dtype: DType) -> int:
        sources = [index_map.window for _, index_map in pieces if index_map.window]
        _, parts = window.joined(sources)
        *values, result = map(self.moved, (value for value, _ in pieces), sources, parts)
        for value, part in zip(values, parts, strict=False):
            result = self._builder.apply("where", heads.within(self._builder, *part.bounds), value, result, dtype=dtype)
        return result

    def inserted(self, piece: tuple[int, IndexMap], into: int, places: range, length: int, dtype: DType) -> int:
        value, source = piece[0], piece[1].window
        assert source
        _, part = window.around(source, length, places)
        is_inside = heads.within(self._builder, *part.bounds)
        return self._builder.apply("where", is_inside, self.moved(value, source, part), into, dtype=dtype)

    def reduced(self, value: int, source: IndexMap, combine: Combine, is_mean: bool) -> int:
        builder, width = self._builder, source.shape[-1]
        total = heads.reduce(builder, combine, value, width, is_row=self._whole_rows and source.is_one_head)
        return builder.apply("mul", total, builder.constant(1 / width)) if is_mean else total

    def variance(self, value: int, mean: int, source: IndexMap, correction: float) -> int:
        """It sums the squared distances from the mean, so that a large mean costs no digits."""
        builder, degrees_of_freedom = self._builder, source.shape[-1] - correction
        if degrees_of_freedom <= 0:
            raise UnsupportedError("it has too few values for a variance")
        distance = builder.apply("sub", value, mean)
        squares = self.reduced(builder.apply("mul", distance, distance), source, Combine.SUM, is_mean=False)
        return builder.apply("mul", squares, builder.constant(1 / degrees_of_freedom))

    def _rolled(self, value: int, width: int, shift: int, depth: int = 0) -> int:
        """TMA cannot load what a term reads from afar. So the roll moves past any op that takes a table which the roll
        would leave as it is: roll(x * cos) becomes roll(x) * cos.
        """
        builder = self._builder
        node = builder.nodes[value]
        if not shift or self._is_unchanged(value, width, shift):
            return value
        if width != heads.PAIR and self._reads_unchanged_table(value, width, shift, depth):
            return builder.add(replace(node, args=tuple(self._rolled(x, width, shift, depth + 1) for x in node.args)))
        return heads.roll(builder, value, width, shift)

    def _reads_unchanged_table(self, value: int, width: int, shift: int, depth: int) -> bool:
        nodes = self._builder.nodes
        node = nodes[value]
        if node.op == "input":
            return self._is_unchanged(value, width, shift) and all(list(self._inputs)[int(node.number)][1].axes[1:])
        if depth == _MAX_DEPTH or node.op in heads.OPS or not all(nodes[arg].dtype.is_float for arg in node.args):
            return False
        return any(self._reads_unchanged_table(arg, width, shift, depth + 1) for arg in node.args)

    def _is_unchanged(self, value: int, width: int, shift: int) -> bool:
        node = self._builder.nodes[value]
        if node.op == "input":
            period = tables.period_of(*list(self._inputs)[int(node.number)])
            return bool(period and width % period == shift % period == 0)
        return node.op == "constant"
