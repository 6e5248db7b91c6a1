"""Finds a head's logits: the tensors as wide as its vocabulary, and the ops at which they end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pointwise import constant_of, is_pointwise
from cutlass_backend.inductor.aten.symbolic import named_arguments, same, same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, is_transpose

aten = torch.ops.aten

HEADS = (aten.mm.default, aten.addmm.default)
_SCATTERS = (aten.scatter.value, aten.scatter.src, aten.scatter_add.default)


def _is_along_last(node: Node) -> bool:
    dims, rank = named_arguments(node)["dim"], value_of(node.args[0]).dim()
    return ([dims] if isinstance(dims, int) else list(dims or ())) in ([-1], [rank - 1])


def _picks_one_of_each_row(node: Node) -> bool:
    rows = shape_of(value_of(node.args[0]))[:-1]
    return _is_along_last(node) and same_shape(shape_of(value_of(node.args[2])), (*rows, 1))


def is_one_hot(node: Node) -> bool:
    """Whether it is zeros, but for one element of each row."""
    if node.target not in _SCATTERS or not isinstance(node.args[0], Node) or constant_of(node.args[0]) != 0:
        return False
    is_column = not isinstance(node.args[3], Node) or same_shape(*(shape_of(value_of(x)) for x in node.args[2:4]))
    return is_column and _picks_one_of_each_row(node)


def is_gather(node: Node) -> bool:
    return node.target is aten.gather.default and _picks_one_of_each_row(node)


def is_row_reduction(node: Node) -> bool:
    is_plain = node.target in (aten.amax.default, aten.sum.dim_IntList) and not node.kwargs.get("dtype")
    return is_plain and _is_along_last(node) and value_of(node).dtype is torch.float32


def is_column_sum(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or node.kwargs.get("dtype"):
        return False
    return list(named_arguments(node)["dim"] or ()) == [*range(value_of(node.args[0]).dim() - 1)]


@dataclass(frozen=True)
class Logits:
    head: Node
    wide: frozenset[Node]  # elementwise functions of the head's result and of one-hots, and their transposes
    ends: tuple[Node, ...]  # the other nodes that read those, in the graph's order

    @staticmethod
    def of(head: Node) -> "Logits | None":
        """None if it is no loss. Raises UnsupportedError if it is one that cannot be computed in chunks."""
        rows, vocabulary = shape_of(value_of(head))

        def is_wide(node: Node) -> bool:
            shape = shape_of(value) if isinstance(value := value_of(node), Tensor) else ()
            is_elementwise = node.target in RESHAPES or is_pointwise(node) or is_one_hot(node)
            return is_elementwise and shape[-1:] == (vocabulary,) and same(math.prod(shape[:-1]), rows)

        wide, ends, stack = {head}, set[Node](), [head]
        while stack:
            node = stack.pop()
            found = [user for user in node.users if (is_wide(user) and not is_transpose(node)) or is_transpose(user)]
            ends.update(user for user in node.users if user not in found)
            below = [] if node is head or is_transpose(node) else [x for x in node.all_input_nodes if is_wide(x)]
            fresh = {*found, *(x for x in below if _reaches_one_hot(x))}.difference(wide)
            wide |= fresh
            stack += fresh
        if not any(map(is_gather, ends)) or not any(map(is_row_reduction, ends)):
            return None
        if not isinstance(vocabulary, int):
            raise UnsupportedError("the size of its vocabulary is dynamic")
        for node in ends.union(wide):
            _check(node, wide, is_end=node in ends)
        return Logits(head, frozenset(wide), tuple(node for node in head.graph.nodes if node in ends))


def _reaches_one_hot(node: Node, depth: int = 8) -> bool:
    is_elementwise = depth > 0 and (node.target in RESHAPES or is_pointwise(node))
    return is_one_hot(node) or (is_elementwise and any(_reaches_one_hot(x, depth - 1) for x in node.all_input_nodes))


def _check(node: Node, wide: set[Node], is_end: bool) -> None:
    read = [x for x in node.args if isinstance(x, Node) and x in wide]
    if node.op == "output":
        raise UnsupportedError("its logits are returned")
    if not is_end:
        fits = not (is_transpose(node) and is_transpose(read[0]))
    elif node.target is aten.mm.default:  # the logits are A, or B as they are
        fits = len(read) == 1 and not (node.args[1] in wide and is_transpose(read[0]))
        fits = fits and isinstance(shape_of(value_of(node))[0 if node.args[1] in wide else 1], int)
    else:
        is_known = is_gather(node) or is_row_reduction(node) or is_column_sum(node)
        fits = is_known and read == [node.args[0]] and not is_transpose(read[0])
        fits = fits and sum(not isinstance(size, int) for size in shape_of(value_of(node))) <= 1
    if not fits:
        raise UnsupportedError(f"its logits are read by {node.target}")
