"""Cuts a GEMM whose result is only read in three slices, as that of a fused QKV weight is, into a GEMM for each.

They can then be siblings, with a rotary embedding and caches. If they are not taken as such, the GEMM is put back.
"""

import functools
import itertools
import operator
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.symbolic import is_static, named_arguments, shape_of, value_of
from cutlass_backend.inductor.aten.views import base, is_given, is_indexing_view
from cutlass_backend.inductor.graph.edits import add_call
from cutlass_backend.inductor.graph.graph_info import wants_eager
from cutlass_backend.inductor.graph.strides import makes_new_tensor
from cutlass_backend.ir.heads import UNIT

aten = torch.ops.aten

_KEY = "cutlass_backend_piece"
_PIECES = 3
_OTHER_READERS = (
    aten.index_put.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)

# For each op, the positions of the arguments that have the result's columns, and the dimension along which they do.
_ALONG_COLUMNS: dict[Any, dict[int, int]] = {
    aten.mm.default: {1: 1},
    aten.addmm.default: {0: -1, 2: 1},
    aten._weight_int8pack_mm.default: {1: 0, 2: 0},
    aten._weight_int4pack_mm.default: {1: 0, 3: 1},
}


@dataclass(frozen=True, eq=False)
class Cut:
    """For each piece, from left to right: its columns, its GEMM, and the view of that which the graph reads."""

    columns: list[range]
    gemms: list[Node]
    views: list[Node]

    @property
    def whole_arguments(self) -> tuple[Any, ...]:
        sliced = _ALONG_COLUMNS[self.gemms[0].target]
        return tuple(
            x.args[0] if isinstance(x, Node) and at in sliced else x for at, x in enumerate(self.gemms[0].args)
        )


def cut_of(gemm: Node) -> Cut | None:
    """The cut that made the GEMM, if any did."""
    cut: Cut | None = gemm.meta.get(_KEY)
    return cut


def _slices_of(whole: Node) -> dict[Node, range]:
    """The node's users with their columns, if all are slices along its last dimension."""
    users, (*leading, n) = list(whole.users), shape_of(value_of(whole))
    if [user.target for user in users] in ([aten.split.Tensor], [aten.split_with_sizes.default]):
        edges = [0, *itertools.accumulate(shape_of(piece)[-1] for piece in value_of(users[0]))]
        picks = {x: value_of(x.args[1]) for x in users[0].users if x.target is operator.getitem}
        found = {x: range(edges[index], edges[index + 1]) for x, index in picks.items()}
        return found if edges[-1] == n and len(found) == len(users[0].users) else {}
    if any(user.target is not aten.slice.Tensor or user.all_input_nodes != [whole] for user in users):
        return {}
    given = {user: named_arguments(user) for user in users}
    are_along_last = all(each["dim"] in (-1, len(leading)) and each["step"] == 1 for each in given.values())
    return {user: range(n)[each["start"] : each["end"]] for user, each in given.items()} if are_along_last else {}


def _slices_after(gemm: Node) -> dict[Node, range]:
    """From left to right. There are none unless three cover the result, and a kernel could read the weights of each."""
    whole, n = gemm, shape_of(value_of(gemm))[-1]
    while [user.target for user in whole.users] == [aten.reshape.default]:
        (whole,) = whole.users
    found = dict(sorted(_slices_of(whole).items(), key=lambda item: item[1].start))
    starts, stops = [each.start for each in found.values()], [each.stop for each in found.values()]
    covers = len(found) == _PIECES and [*starts, n] == [0, *stops] and shape_of(value_of(whole))[-1] == n
    are_aligned = all(each and len(each) % UNIT == 0 for each in found.values())
    lengths = [shape_of(value_of(gemm.args[at]))[dim:][:1] for at, dim in _ALONG_COLUMNS[gemm.target].items()]
    return found if covers and are_aligned and not {(), (1,)}.intersection(lengths) else {}


def _is_read_by_index(view: Node) -> bool:
    """Whether no reader could tell that its pitch has changed."""
    return all(
        _is_read_by_index(user) if is_indexing_view(user) else makes_new_tensor(user) or user.target in _OTHER_READERS
        for user in view.users
    )


def _erase(nodes: list[Node], down_to: Container[Node]) -> None:
    """Erases these nodes, and then their unused inputs, as far as those that stay."""
    for node in nodes:  # it grows as it is walked
        sources = [x for x in node.all_input_nodes if x not in down_to]
        node.graph.erase_node(node)
        nodes += [x for x in sources if not x.users]


def _cut(gemm: Node, slices: dict[Node, range]) -> None:
    call, n = functools.partial(add_call, gemm.graph, gemm), shape_of(value_of(gemm))[-1]
    cut = Cut(list(slices.values()), [], [])
    for view, columns in slices.items():
        args: list[Any] = list(gemm.args)
        with gemm.graph.inserting_before(gemm):
            for at, dim in _ALONG_COLUMNS[gemm.target].items():
                length = shape_of(value_of(args[at]))[dim]
                args[at] = call(
                    aten.slice.Tensor, args[at], dim, columns.start * length // n, columns.stop * length // n
                )
            assert callable(gemm.target)
            cut.gemms.append(call(gemm.target, *args, **gemm.kwargs))
        with gemm.graph.inserting_before(view):  # the later it is read, the longer the call may wait for its inputs
            cut.views.append(call(aten.reshape.default, cut.gemms[-1], shape_of(value_of(view))))
        cut.gemms[-1].meta[_KEY] = cut
        view.replace_all_uses_with(cut.views[-1])
    _erase(list(slices), down_to=gemm.all_input_nodes)


def cut_all(graph: Graph) -> None:
    gemms = [x for x in graph.nodes if x.target in _ALONG_COLUMNS and is_static(value_of(x)) and not wants_eager(x)]
    for gemm in gemms:
        slices = _slices_after(gemm) if is_given(base(operands(gemm)[1])) else {}
        if slices and all(map(_is_read_by_index, slices)):
            _cut(gemm, slices)


def put_back(cut: Cut) -> None:
    first, arguments = cut.gemms[0], cut.whole_arguments
    call = functools.partial(add_call, first.graph, first)
    with first.graph.inserting_before(first):
        assert callable(first.target)
        gemm = call(first.target, *arguments, **first.kwargs)
        whole = call(aten.reshape.default, gemm, [*shape_of(value_of(cut.views[0]))[:-1], cut.columns[-1].stop])
        for view, columns in zip(cut.views, cut.columns, strict=True):
            view.replace_all_uses_with(call(aten.slice.Tensor, whole, -1, columns.start, columns.stop))
    _erase(list(cut.views), down_to=gemm.all_input_nodes)
