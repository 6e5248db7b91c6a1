"""Arranges Inductor's kernels that quantise a GEMM's operand by each row's or column's amax. No value changes.

In FP8 training, a matrix that is scaled by column is also stored transposed. Inductor puts that store into a
reduction's kernel, whose threads then write single bytes that lie a row apart. A kernel of its own is tiled, so that it
both reads and writes whole sectors.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.gemms import is_gemm_like
from cutlass_backend.inductor.aten.pointwise import is_pointwise
from cutlass_backend.inductor.aten.symbolic import bytes_of, named_arguments, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, is_transpose, readers
from cutlass_backend.inductor.compat import V, ir, lowering
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.index_map import is_contiguous

aten = torch.ops.aten

_LEAST_BYTES = 2**21  # below this, the extra launch costs more than the tiles save
_REACH = 16  # nodes

# Inductor cuts a reduction over rows into pieces only if it has few columns. With more, too few blocks are reading.
_MANY_COLUMNS, _PIECE_ROWS = 8192, 256

_BYTES_SAVED = 16  # for each element: an H200 moves this much in the time that the tiles save


@torch.library.custom_op("cutlass_backend::stored", mutates_args=())
def _stored(matrix: Tensor, alone: bool) -> Tensor:
    """A contiguous copy, which Inductor must write to memory. If `alone`, its kernel does nothing else."""
    return matrix.clone(memory_format=torch.contiguous_format)


_stored.register_fake(lambda matrix, _: matrix.new_empty(matrix.shape))
_OP = torch.ops.cutlass_backend.stored.default


@lowering.register_lowering(_OP, type_promotion_kind=None)
def _lower(matrix: Any, alone: bool) -> Any:
    copy = lowering.clone(matrix)
    copy.realize()
    ir.as_storage_and_layout(copy, freeze=True, want_contiguous=True)
    if alone:
        V.graph.no_fuse_buffer_names.add(copy.get_name())
    return copy


# Inductor would store a custom op's arguments, to give them exact strides.
lowering.add_layout_constraint(_OP, lambda _, *arguments: (arguments, {}))


def _steps_to(node: Node) -> Iterator[Node]:
    """The node and those before it, up to the first that is not a view or an elementwise op of a single tensor."""
    for _ in range(_REACH):
        yield node
        is_step = is_pointwise(node) or is_transpose(node) or node.target in PLAIN_RESHAPES
        if not is_step or len(node.all_input_nodes) != 1:
            return
        node = node.all_input_nodes[0]


def _is_large_operand(node: Node) -> bool:
    value = value_of(node)
    is_large = value.dim() == 2 and value.element_size() == 1 and bytes_of(value) >= _LEAST_BYTES
    return is_large and any(map(is_gemm_like, readers(node)))


def _scales_of(scaling: Node) -> Node | None:
    """If the node multiplies or divides a matrix by a vector."""
    if scaling.target not in (aten.mul.Tensor, aten.div.Tensor) or value_of(scaling).dim() != 2:
        return None
    rows, columns = shape_of(value_of(scaling))
    tensors = (x for x in scaling.all_input_nodes if isinstance(value_of(x), Tensor))
    return next((x for x in tensors if shape_of(value_of(x)) in ((rows, 1), (1, columns), (columns,))), None)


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


def _store_in_tiles(copy: Node) -> None:
    with copy.graph.inserting_before(copy):
        tiled = add_call(copy.graph, copy, _OP, copy.all_input_nodes[0], True)
    saved = Overhead(_BYTES_SAVED * bytes_of(value_of(copy)))
    savings.note(tiled, "A transposed operand is quantised by a tiled kernel", saved)
    copy.replace_all_uses_with(tiled)
    copy.graph.erase_node(copy)


def arrange(graph: Graph) -> None:
    ends = (torch.ops.prims.convert_element_type.default, aten.clone.default)
    for operand in [node for node in graph.nodes if node.target in ends and _is_large_operand(node)]:
        *_, scaling = _steps_to(operand)
        if not (scales := _scales_of(scaling)):
            continue
        *_, amax = _steps_to(scales)
        if amax.target is not aten.amax.default:
            continue
        with graph.inserting_before(scaling):  # or a pointwise kernel would work a scale out for every few elements
            scaling.replace_input_with(scales, add_call(graph, scales, _OP, scales, False))
        _reduce_in_pieces(amax)
        is_copy = operand.target is aten.clone.default and is_contiguous(value_of(operand))
        if is_copy and strides_of(value_of(operand.args[0]))[0] == 1:
            _store_in_tiles(operand)
