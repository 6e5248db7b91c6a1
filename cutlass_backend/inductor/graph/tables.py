"""Lays out the small inputs of an epilogue that has heads, such as cosines, so that a kernel can read them fast."""

import math
from dataclasses import replace

import sympy
import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import Argument, Step, is_copy, then
from cutlass_backend.inductor.aten.symbolic import Size, same, shape_of, strides_of, value_of
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.ir.fusion import MATRIX, Input, Levels
from cutlass_backend.ir.heads import PAIR, UNIT

aten = torch.ops.aten


def _reshape(*shape: Size) -> Step:
    return aten.reshape.default, (shape,)


def in_window(argument: Argument, index_map: IndexMap) -> tuple[Argument, tuple[Levels, ...]]:
    """An input of an op that has a window, with each element at the column that reads it. And its axes."""
    window, value = index_map.window, value_of(argument)
    assert window
    axes = index_map.own.locate(value)
    if not axes[2]:
        return argument, axes
    shape = (1,) * (len(index_map.own.shape) - value.dim()) + shape_of(value)
    leading, tail = shape[: len(index_map.shape) - 1], shape[len(index_map.shape) - 1 :]
    if math.prod(tail) == 1 and window.width > PAIR:
        table = then(argument, _reshape(*leading, 1))
        return table, index_map.locate(value_of(table))

    count, width = len(window.columns), window.width
    table = then(argument, (aten.expand.default, ((*leading, *window.shape),)), _reshape(*leading, count))
    start = window.columns.start
    if window.alternates:
        start, count = start - start % PAIR, count * PAIR
        twice = (aten.unsqueeze.default, (-1,)), (aten.expand.default, ((*leading, count // PAIR, PAIR),))
        table = then(table, *twice, (aten.clone.default, ()), _reshape(*leading, count))
    if width % count or start % count:
        table, count = then(table, (aten.constant_pad_nd.default, ((start, width - start - count),))), width
    if is_copy(table) and same(math.prod(shape), math.prod(index_map.own.shape)):
        raise UnsupportedError("a full-size input would have to be copied into the columns that read it")
    table = then(table, _reshape(*leading, 1, count))
    in_tables = index_map.frame.reshaped((*index_map.shape[:-1], width // count, count))
    assert in_tables
    return table, in_tables.locate(value_of(table))


def period_of(argument: Argument, read: Input) -> int | None:
    """After how many columns an input repeats, if it does."""
    if not read.axes[2]:
        return 1
    outer, inner = read.axes[2][0], read.axes[2][-1]
    return None if outer else int(math.prod(shape_of(value_of(argument))[dim] for dim in inner))


def repeated(argument: Argument, read: Input, m: Size) -> tuple[Argument, Input]:
    """An input that is the same for all heads, as one that says so. TMA can then load it.

    TMA cannot also repeat rows, or take a stride along them. For such an input, Inductor writes a plain matrix.
    """
    period, (batch, rows, columns) = period_of(argument, read), read.axes
    if not period or period % UNIT:
        return argument, read
    read, value = replace(read, axes=(batch, rows, columns[1:]), period=period), value_of(argument)
    is_plain = len(rows) < 2 and strides_of(value)[columns[1][-1]] == 1
    if is_plain or batch or not rows or rows[:-1] not in ((), ((),)):
        return argument, read
    used = (*rows[-1], *columns[1])
    unused = [dim for dim in range(value.dim()) if dim not in used]
    length = math.prod(shape_of(value)[dim] for dim in rows[-1])
    steps = [(aten.permute.default, ((*unused, *used),)), *[(aten.select.int, (0, 0))] * len(unused)]
    table = then(
        argument,
        *steps,
        _reshape(length, period),
        (aten.repeat.default, ((sympy.cancel(sympy.sympify(m) / length), 1),)),
    )
    return table, replace(read, axes=MATRIX)


def in_runs(argument: Argument, read: Input) -> Input:
    """A matrix whose rows lie in another order than the product's, as one that says so. TMA can then load it."""
    _, rows, columns = read.axes
    if not read.is_full or len(rows) < 2 or len(columns) > 1 or read.period:
        return read
    length = math.prod(shape_of(value_of(argument))[dim] for dim in rows[1])
    return replace(read, run_rows=length) if isinstance(length, int) and length % UNIT == 0 else read
