"""Finds a result that only becomes a piece of a `cat`. A kernel can store it there, as a matrix with a wider pitch."""

import itertools
from typing import NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import Size, bytes_of, named_arguments, same, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES
from cutlass_backend.inductor.graph.graph_info import GraphInfo, wants_eager
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.memory import Change
from cutlass_backend.ir.fusion import ALIGNMENT

aten = torch.ops.aten

_MOST_PIECES = 4  # each of the others may need a launch, where Inductor has one for the whole cat


class Slice(NamedTuple):
    cat: Node
    piece: int
    strides: tuple[Size, ...]  # of the product's batch, rows and columns
    offset: Size
    growth: Change  # the other pieces' memory is needed as soon as this one is written


def _stride(dims: list[int], index_map: IndexMap, strides: tuple[Size, ...]) -> Size | None:
    """The one stride that steps along all of these dimensions, if there is one."""
    pairs = itertools.pairwise(dims)
    if not all(same(strides[outer], strides[inner] * index_map.shape[inner]) for outer, inner in pairs):
        return None
    return strides[dims[-1]] if dims else 0


def is_plain_cat(node: Node) -> bool:
    if node.target is not aten.cat.default or wants_eager(node):
        return False
    kinds = {(x.dtype, x.device, x.dim()) for x in map(value_of, [node, *named_arguments(node)["tensors"]])}
    has_known_sizes = all(bytes_of(value_of(piece)) for piece in node.all_input_nodes)
    return len(kinds) == 1 and has_known_sizes and len(named_arguments(node)["tensors"]) <= _MOST_PIECES


def slice_for(result: Node, index_map: IndexMap, info: GraphInfo) -> Slice | None:
    """None unless the `cat` is stored anyway. If it is not, its reader picks each element from its piece."""
    node = result
    while len(node.users) == 1 and not (index_map.window or index_map.has_halves):
        if is_plain_cat(user := next(iter(node.users))):
            return _slice(result, node, user, index_map, info)
        if user.target not in (*PLAIN_RESHAPES, aten.permute.default) or not (viewed := index_map.through(user)):
            break
        node, index_map = user, viewed
    return None


def _slice(result: Node, piece: Node, cat: Node, index_map: IndexMap, info: GraphInfo) -> Slice | None:
    pieces, dim = (named_arguments(cat)[name] for name in ("tensors", "dim"))
    is_free = cat not in info.claimed and info.segment[cat] == info.segment[result]
    if not (is_free and info.is_stored(cat) and pieces.count(piece) == 1 and index_map.axes):
        return None
    whole, place = strides_of(value_of(cat)), pieces.index(piece)
    strides = tuple(_stride(dims, index_map, whole) for dims in index_map.axes)
    if None in strides or strides[-1] != 1:
        return None
    offset = sum(shape_of(value_of(earlier))[dim] for earlier in pieces[:place]) * whole[dim]
    # TMA stores whole 16 bytes, so it would overwrite the neighbour of a ragged row.
    unit = ALIGNMENT // value_of(cat).element_size()
    if not all(same(elements % unit, 0) for elements in (offset, *strides[:-1], index_map.extents[-1])):
        return None
    others = bytes_of(value_of(cat)) - bytes_of(value_of(piece))
    growth = Change(range(info.position[result], info.position[cat]), others)
    is_too_early = any(True for _ in info.memory.positions_over_limit([growth]))
    return None if is_too_early else Slice(cat, place, strides, offset, growth)
