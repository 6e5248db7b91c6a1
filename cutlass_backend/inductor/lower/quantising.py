"""Arranges Inductor's kernels that quantise a GEMM's operand by the amax of each row or each column.

In FP8 training, a matrix that is scaled by column is also stored transposed. Inductor puts that store into a
reduction's kernel, whose threads then write single bytes that lie a row apart. A kernel of its own is tiled, so that it
both reads and writes whole sectors.
"""

import functools

import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.amax_scaling import scaled_both_ways, scalings_in
from cutlass_backend.inductor.aten.symbolic import bytes_of, named_arguments, shape_of, strides_of, value_of
from cutlass_backend.inductor.graph import savings, shared
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.graph_info import is_generated
from cutlass_backend.inductor.graph.index_map import is_contiguous
from cutlass_backend.inductor.ops import stored

aten = torch.ops.aten

# Inductor cuts a reduction over rows into pieces only if it has few columns. With more, too few blocks are reading.
_MANY_COLUMNS, _PIECE_ROWS = 8192, 256

_BYTES_SAVED = 8  # for each byte that is stored: an H200 moves this much in the time that is saved


def _reduce_in_pieces(amax: Node) -> None:
    given, call = named_arguments(amax), functools.partial(add_call, amax.graph, amax)
    matrix = given["self"]
    if value_of(matrix).dim() != 2 or len(given["dim"]) != 1:
        return
    order = [given["dim"][0] % 2, 1 - given["dim"][0] % 2]
    rows, columns = (shape_of(value_of(matrix))[dim] for dim in order)
    is_static = isinstance(rows, int) and isinstance(columns, int)
    if not is_static or columns < _MANY_COLUMNS or rows % _PIECE_ROWS or rows < 4 * _PIECE_ROWS:
        return
    if strides_of(value_of(matrix))[order[1]] == 1:
        with amax.graph.inserting_before(amax):
            pieces = call(aten.reshape.default, call(aten.permute.default, matrix, order), [-1, _PIECE_ROWS, columns])
            total = call(aten.amax.default, call(aten.amax.default, pieces, [1]), [0])
            amax.replace_all_uses_with(call(aten.reshape.default, total, list(value_of(amax).shape)))
        amax.graph.erase_node(amax)


def _store(node: Node, alone: bool, rewrite: str) -> None:
    savings.note(shared.store(node, alone), rewrite, Overhead(_BYTES_SAVED * bytes_of(value_of(node))))


def arrange(graph: Graph) -> None:
    scalings = scalings_in(graph.nodes)
    for matrix in scaled_both_ways(scalings):
        if is_generated(matrix) and is_contiguous(value_of(matrix)):
            _store(matrix, False, "A matrix that is quantised by row and by column is computed once")
    for scaled, scales in {each.scaled: each.scales for each in scalings}.items():
        with graph.inserting_before(scaled):  # or a pointwise kernel would work a scale out for every few elements
            scaled.replace_input_with(scales, add_call(graph, scaled, stored.OP, scales, False))
    for copy in (each.operand for each in scalings if each.operand.target is aten.clone.default):
        if is_contiguous(value_of(copy)) and strides_of(value_of(copy.args[0]))[0] == 1:
            _store(copy, True, "A transposed operand is quantised by a tiled kernel")
    for amax in dict.fromkeys(each.amax for each in scalings):
        _reduce_in_pieces(amax)
