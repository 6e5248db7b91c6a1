"""Finds results that the graph only writes into a key-value cache, at positions that are read on the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, base_of, views_to
from cutlass_backend.inductor.aten.symbolic import is_static, layout_at, named_arguments, value_of
from cutlass_backend.inductor.aten.views import base, is_given, readers
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.graph.region import Destination, Region
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS
from cutlass_backend.ir.fusion import ByHead, Cached, Input, Layout, Output

aten, prims = torch.ops.aten, torch.ops.prims


class _Write(NamedTuple):
    destination: Destination
    cached: Cached
    positions: Node


def update_of(result: Node, info: GraphInfo) -> Node | None:
    """The `index_put` that alone reads the result, if it only makes the new value of one of the graph's inputs."""
    update, *others = [*readers(result)] or [result]
    if others or update.target is not aten.index_put.default or named_arguments(update)["accumulate"]:
        return None
    cache, values = (named_arguments(update)[name] for name in ("self", "values"))
    copy, *others = [user for user in cache.users if user is not update] or [update]
    if others or cache.op != "placeholder" or copy.target is not aten.copy_.default or copy.args != (cache, update):
        return None
    # From now on the new value is the input's own memory, which the caller must not get as a tensor of its own.
    is_kept_inside = all(reader.op != "output" for reader in readers(update))
    is_final = all(user.op == "output" for user in copy.users) and info.is_undisturbed(result, copy)
    is_alike = is_static(value_of(cache)) and layout_at(value_of(cache)) == layout_at(value_of(update))
    return update if is_kept_inside and is_final and is_alike and views_to(values)[0] is result else None


def _first_position(index: Node, tokens: int) -> Node | None:
    """If the index is `arange(tokens)` plus a scalar on the same device: that scalar."""
    if index.target is not aten.add.Tensor or named_arguments(index)["alpha"] != 1 or len(index.all_input_nodes) != 2:
        return None
    start, steps = sorted(index.all_input_nodes, key=lambda node: node.target is prims.iota.default)
    scalar, vector = value_of(start), value_of(index)
    if steps.target is not prims.iota.default or not isinstance(scalar, torch.Tensor) or scalar.dim():
        return None
    counts = (steps.args[0], steps.kwargs["start"], steps.kwargs["step"]) == (tokens, 0, 1)
    return start if counts and (scalar.dtype, scalar.device) == (vector.dtype, vector.device) else None


def _write(result: Node, region: Region, info: GraphInfo) -> _Write | None:
    if not (update := update_of(result, info)):
        return None
    given, index_map = named_arguments(update), region.members[result]
    (dim, index), *others = [(dim, index) for dim, index in enumerate(given["indices"]) if index is not None]
    cache, values = (layout_at(value_of(given[name])) for name in ("self", "values"))
    is_vector = value_of(index).dim() == 1 and value_of(index).dtype in (torch.int32, torch.int64)
    if others or not is_vector or value_of(index).device != value_of(update).device:
        return None
    (tokens,) = layout_at(value_of(index)).shape
    for view in views_to(given["values"])[1:]:
        index_map = index_map.after(view, [], windows=False)
    if values.shape != (*cache.shape[:dim], tokens, *cache.shape[dim + 1 :]) or not index_map.axes or index_map.window:
        return None

    batch, rows, columns = index_map.axes
    sequences = rows[:-1] if tokens > 1 else rows
    if batch or (tokens > 1 and rows[-1:] != [dim]) or len(sequences) > 1 or len(columns) not in (1, 2):
        return None
    dims = [sequences, [dim], columns[:-1], columns[-1:]]  # each has one dimension of the cache, or none
    frame = Layout(
        tuple(math.prod(cache.shape[d] for d in each) for each in dims),
        tuple(sum(cache.strides[d] for d in each) for each in dims),
    )
    index = _first_position(index, tokens) or index
    is_ready = is_given(base(index)) or max(info.latest[index], info.latest[base(index)]) < info.position[region.gemm]
    if (
        not is_ready
        or base(index) in info.outlive_their_sources
        or value_of(update).dtype is not value_of(result).dtype
    ):
        return None
    return _Write(Destination(frame, update), Cached(tokens, frame.shape[-1]), index)


def _own_memory(output: Output, cached: Cached, m: int, n: int) -> Destination:
    """For a sibling that goes to no cache, as Q: new memory, which has exactly the positions that are written."""
    tokens, width = cached.tokens, cached.width
    if output.by_head not in (None, ByHead(tokens, width)):
        raise UnsupportedError("a sibling has other heads than the cache")
    strides = (width, tokens * width) if output.by_head else (n, width)
    return Destination(Layout((m // tokens, tokens, n // width, width), (tokens * n, *strides, 1)))


def _from_zero(call: Callable[..., Any], like: Any, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """A step that makes the index of such a sibling."""
    options = {"dtype": dtype, "device": value_of(like).device}
    if not shape:
        return call(aten.full.default, [], 0, **options)
    return call(prims.iota.default, shape[0], start=0, step=1, requires_grad=False, **options)


def with_caches(region: Region, info: GraphInfo) -> Region:
    """Raises UnsupportedError unless each of its parts has one result, and at least one of those goes to a cache."""
    fusion, count = region.fusion, len(region.inputs) // region.fusion.copies
    is_plain = (
        all(replace(out, by_head=None) == Output(out.dtype) for out in fusion.outputs) and not fusion.indexes_rows
    )
    if not is_plain or len(fusion.outputs) != fusion.copies or count == MAX_INPUTS or fusion.product.accumulators > 1:
        raise UnsupportedError("only a part's single, ordinary result goes to a cache")
    writes = [_write(result, region, info) for result in region.results]
    kinds = {
        (write.cached, value_of(write.positions).dtype, tuple(value_of(write.positions).shape))
        for write in writes
        if write
    }
    if len(kinds) != 1:
        raise UnsupportedError("its results go to no cache, or to unlike ones")
    ((cached, dtype, shape),) = kinds

    source = base_of(region.arguments[-1])  # a rotary embedding's table, if any, so that all layers share this index
    from_zero, inputs, destinations = PendingView(source, ((_from_zero, (dtype, shape)),)), list[Argument](), []
    for part, (result, output, write) in enumerate(zip(region.results, fusion.outputs, writes, strict=True)):
        inputs += [*region.inputs[part * count : (part + 1) * count], write.positions if write else from_zero]
        _, m, n = region.members[result].extents
        destinations.append(write.destination if write else _own_memory(output, cached, m, n))
    index = Input(DType.of(dtype), ((), ((), (0,)) if shape else (), ()))
    reads = [
        read for part in range(fusion.copies) for read in (*fusion.inputs[part * count : (part + 1) * count], index)
    ]
    outputs = tuple(Output(output.dtype, row_index=count, cached=cached) for output in fusion.outputs)
    fusion = replace(fusion, inputs=tuple(reads), outputs=outputs)
    return replace(region, inputs=tuple(inputs), fusion=fusion, destinations=tuple(destinations))
