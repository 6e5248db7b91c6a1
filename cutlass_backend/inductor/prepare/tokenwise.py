"""Finds the work after a `cat` that treats each token on its own, as a rotary embedding does.

The tokens are whichever dimension the `cat` joins. Only the ops that are listed here are known to keep them apart.
"""

import heapq
import math
import operator

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.inductor.aten.pointwise import is_pointwise
from cutlass_backend.inductor.aten.symbolic import expression, named_arguments, same, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES, is_view
from cutlass_backend.inductor.graph import at_once
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.ir.epilogue import MAX_OPS

aten = torch.ops.aten

# Ops that act along the dimensions in their argument `dim`, and leave those before them alone.
_ALONG_A_DIMENSION = (
    *(aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
    *(aten.cat.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
)

# A `cat` and the nodes after it, in the graph's order, each with the dimension that holds its tokens.
Work = dict[Node, int]


def is_listed(node: Node) -> bool:
    views = (*PLAIN_RESHAPES, aten.permute.default, aten.expand.default, operator.getitem)
    return is_pointwise(node) or node.target in (*views, *_ALONG_A_DIMENSION)


def tokens_in(operand: Node, reader: Node, work: Work) -> int | None:
    """The dimension of the tokens in a pointwise op's other operand. None if it is the same for all tokens."""
    if not isinstance(value := value_of(operand), Tensor):
        return None
    dim = work[reader] + value.dim() - value_of(reader).dim()
    return dim if dim >= 0 and shape_of(value)[dim] != 1 else None


def _after_reshape(node: Node, source: Node, dim: int) -> int | None:
    before, after = shape_of(value_of(source)), shape_of(value_of(node))
    alike = (at for at, size in enumerate(after) if same(size, before[dim]))
    return next((at for at in alike if same(math.prod(after[:at]), math.prod(before[:dim]))), None)


def _after(node: Node, source: Node, dim: int) -> int | None:
    """Where a listed op puts the tokens that one of its inputs has along `dim`. None if it mixes them."""
    if node.target is operator.getitem:
        return dim
    rank: int = value_of(source).dim()
    if node.target in PLAIN_RESHAPES:
        return _after_reshape(node, source, dim)
    if node.target is aten.permute.default:
        return [each % rank for each in named_arguments(node)["dims"]].index(dim)
    if node.target in _ALONG_A_DIMENSION:
        given = named_arguments(node)["dim"]
        dims = [given] if isinstance(given, int) else given
        return dim if dims and all(each % rank > dim for each in dims) else None
    return dim + int(value_of(node).dim()) - rank  # it broadcasts


def _tokens_of(node: Node, work: Work) -> int | None:
    """None if the node cannot join the work. Only a pointwise op may also read other tensors."""
    if not is_listed(node) or at_once.is_required(node):
        return None
    others = [x for x in node.all_input_nodes if x not in work and isinstance(value_of(x), Tensor)]
    dims = {_after(node, source, work[source]) for source in node.all_input_nodes if source in work}
    return dims.pop() if len(dims) == 1 and (is_pointwise(node) or not others) else None


def _grown(cat: Node, info: GraphInfo) -> Work:
    """Visits users in the graph's order, so that each node comes after all of its inputs."""
    work, seen = {cat: named_arguments(cat)["dim"] % value_of(cat).dim()}, set(cat.users)
    frontier = sorted(info.position[user] for user in seen)
    while frontier and len(work) <= MAX_OPS:
        node = info.nodes[heapq.heappop(frontier)]
        if info.segment[node] == info.segment[cat] and (dim := _tokens_of(node, work)) is not None:
            work[node] = dim
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(frontier, info.position[user])
    return work


def size_queries(node: Node) -> list[Node]:
    """The users that only ask for a dynamic size."""
    return [x for x in node.users if x.target is aten.sym_size.int and not isinstance(expression(value_of(x)), int)]


def work_after(cat: Node, info: GraphInfo) -> Work | None:
    """None unless there is some, and the rest of the graph reads only its last node."""
    work = _grown(cat, info)
    for node in reversed(list(work)):
        if is_view(node) and work.keys().isdisjoint(node.users):
            del work[node]
    *inner, _ = work
    readers = (user for node in inner for user in node.users.keys() - size_queries(node))
    return work if inner and all(reader in work for reader in readers) else None
