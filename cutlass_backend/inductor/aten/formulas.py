"""Gives an element of an index tensor or of a mask as a formula of its own indices.

So `arange(n)[:, None] >= arange(n)` has the element `i - j >= 0` at (i, j), for every n. Only bool and int64 tensors
have formulas. An element that no rule below explains is an unknown function of its indices.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.pointwise import constant_of
from cutlass_backend.inductor.aten.symbolic import expression, named_arguments, same, same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import PLAIN_RESHAPES

aten, prims = torch.ops.aten, torch.ops.prims

Formula = Any  # a sympy integer or truth value
Index = Sequence[Formula]

_MOST_VISITS, _MOST_DEPTH = 200, 40  # in nodes, for one formula
_LARGEST = 2**31  # of a constant, so that no sum of a few of them wraps

_OF_INTEGERS: dict[object, Callable[[Formula, Formula], Formula]] = {
    aten.add: lambda a, b: a + b,
    aten.sub: lambda a, b: a - b,
    aten.eq: lambda a, b: sympy.Eq(a - b, 0),
    aten.ne: lambda a, b: sympy.Ne(a - b, 0),
    aten.ge: lambda a, b: a - b >= 0,
    aten.gt: lambda a, b: a - b > 0,
    aten.le: lambda a, b: b - a >= 0,
    aten.lt: lambda a, b: b - a > 0,
}
_OF_BOOLS: dict[object, Callable[..., Formula]] = {
    **dict.fromkeys((aten.bitwise_and, aten.logical_and), sympy.And),
    **dict.fromkeys((aten.bitwise_or, aten.logical_or), sympy.Or),
    **dict.fromkeys((aten.bitwise_not, aten.logical_not), sympy.Not),
}


def index_symbol() -> Formula:
    return sympy.Dummy(integer=True, nonnegative=True)


def broadcast(node: Node, index: Index) -> Index:
    """The index at which the node is read, if it is broadcast to a tensor with this index."""
    shape = shape_of(value_of(node))
    return [sympy.S.Zero if size == 1 else i for size, i in zip(shape, index[len(index) - len(shape) :], strict=True)]


def _replaced(index: Index, dim: int, new: Formula) -> Index:
    return [new if at == dim % len(index) else old for at, old in enumerate(index)]


def index_in_source(node: Node, index: Index) -> Index | None:
    """If the node only moves the elements of its first input, where in that input this element is."""
    if node.target in (aten.expand.default, aten.clone.default):
        return broadcast(node.all_input_nodes[0], index)
    if node.target is aten.permute.default:
        dims = [dim % len(index) for dim in named_arguments(node)["dims"]]
        return [index[dims.index(dim)] for dim in range(len(index))]
    if node.target is aten.slice.Tensor:
        given = named_arguments(node)
        dim, start, step = given["dim"], given["start"] or 0, given["step"]
        is_plain = isinstance(start, int) and isinstance(step, int) and start >= 0
        return _replaced(index, dim, start + step * index[dim]) if is_plain else None
    if node.target in PLAIN_RESHAPES:
        before, after = (shape_of(value_of(each)) for each in (node.all_input_nodes[0], node))
        if same_shape(*([size for size in shape if size != 1] for shape in (before, after))):
            kept = (i for size, i in zip(after, index, strict=True) if size != 1)
            return [sympy.S.Zero if size == 1 else next(kept) for size in before]
    return None


def choose(condition: Formula, first: Formula, second: Formula) -> Formula | None:
    """`where` for truth values, if one of its branches is constant."""
    for taken, branch, other in ((condition, first, second), (~condition, second, first)):
        if other is sympy.false:
            return taken & branch
        if other is sympy.true:
            return ~taken | branch
    return None


def _dtype(argument: Any) -> torch.dtype | None:
    """A size, or a Python int, counts as int64."""
    value = value_of(argument)
    return torch.int64 if type(value) in (int, torch.SymInt) else getattr(value, "dtype", None)


class Formulas:
    def __init__(self) -> None:
        self._visits = self._depth = 0

    def element(self, node: Node, index: Index) -> Formula:
        self._visits, self._depth = self._visits + 1, self._depth + 1
        is_in_reach = self._visits <= _MOST_VISITS and self._depth <= _MOST_DEPTH
        found = self._by_rule(node, index) if is_in_reach else None
        self._depth -= 1
        return _unknown(node, index) if found is None else found

    def _operand(self, argument: Any, index: Index) -> Formula:
        if isinstance(value_of(argument), torch.Tensor):
            return self.element(argument, broadcast(argument, index))
        return _integer(expression(value_of(argument)))

    def _by_rule(self, node: Node, index: Index) -> Formula | None:
        if isinstance(constant := constant_of(node), int | float):
            return sympy.sympify(bool(constant)) if _dtype(node) is torch.bool else _integer(constant)
        if (moved := index_in_source(node, index)) is not None:
            return self.element(node.all_input_nodes[0], moved)
        if node.target is prims.iota.default:
            start, step = (self._operand(node.kwargs[name], ()) for name in ("start", "step"))
            return start + step * index[0] if abs(step) == 1 else None
        if rule := _RULES.get(node.target):
            return rule(self, named_arguments(node), index)

        op, dtypes = getattr(node.target, "overloadpacket", None), set(map(_dtype, node.args))
        combine: Callable[..., Formula] | None = None
        if dtypes == {torch.int64} and len(node.args) == 2 and not node.kwargs:
            combine = _OF_INTEGERS.get(op)
        elif dtypes == {torch.bool}:
            combine = choose if op is aten.where else _OF_BOOLS.get(op)
        return combine(*[self._operand(argument, index) for argument in node.args]) if combine else None

    def _indexed(self, given: dict[str, Any], index: Index) -> Formula | None:
        """With an index for each dimension. A negative one would count from the end."""
        source, indices = given["self"], given["indices"]
        if list(map(_dtype, indices)) != [torch.int64] * value_of(source).dim():
            return None
        at = [self._operand(each, index) for each in indices]
        return self.element(source, at) if all(i.is_nonnegative for i in at) else None

    def _prepended(self, given: dict[str, Any], index: Index) -> Formula | None:
        """A `cat` of one element and a tensor whose formula, one step before its start, gives that element."""
        pieces, dim, step = given["tensors"], given["dim"], index_symbol()
        if [(_dtype(x), value_of(x).dim()) for x in pieces] != [(torch.int64, len(index))] * 2:
            return None
        first, rest = (
            self.element(x, _replaced(index, dim, at)) for x, at in zip(pieces, (sympy.S.Zero, step), strict=True)
        )
        continues = shape_of(value_of(pieces[0]))[dim] == 1 and same(first, rest.subs(step, -1))
        return rest.subs(step, index[dim] - 1) if continues else None

    def _running_sum(self, given: dict[str, Any], index: Index) -> Formula | None:
        """Only of terms that are all false, as when transformers looks for packed sequences and there are none."""
        if _dtype(given["self"]) is not torch.bool or given["dtype"] or not index:
            return None
        term = self.element(given["self"], _replaced(index, given["dim"], index_symbol()))
        return sympy.S.Zero if term is sympy.false else None


_RULES: dict[object, Callable[[Formulas, dict[str, Any], Index], Formula | None]] = {
    aten.index.Tensor: Formulas._indexed,
    aten.cat.default: Formulas._prepended,
    aten.cumsum.default: Formulas._running_sum,
}


def _integer(value: Any) -> Formula:
    """A size stays as it is. A number that is very large, or is not an int, is unknown."""
    is_small = isinstance(value, int) and abs(value) <= _LARGEST
    return sympy.Integer(value) if is_small else value if isinstance(value, sympy.Expr) else sympy.Dummy(integer=True)


def _unknown(node: Node, index: Index) -> Formula:
    value = sympy.Function(node.name, integer=True)(*index)
    return sympy.Ne(value, 0) if _dtype(node) is torch.bool else value
