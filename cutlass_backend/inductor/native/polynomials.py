"""Dynamic sizes as polynomials with whole coefficients, which C++ can compute and a few samples can pin down."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

Point = Mapping[sympy.Symbol, int]  # a value for each variable


def _is_arithmetic(size: sympy.Expr) -> bool:
    if size.is_Pow:
        return bool(size.exp.is_Integer and size.exp > 0)
    return (size.is_Add or size.is_Mul) and all(term.is_Integer or not term.is_Number for term in size.args)


def without_bounds(stride: Any) -> sympy.Expr:
    """Drops each `Min` and `Max` that matters only for a size of 0. Export writes a stride of 64 as `Min(64, 64*s)`."""

    def settled(bound: sympy.Expr) -> sympy.Expr:
        sign = 1 if type(bound).__name__ == "Max" else -1
        from_one = {symbol: 1 + sympy.Dummy(nonnegative=True) for symbol in bound.free_symbols}
        for term in bound.args:
            if all(sympy.expand((sign * (term - other)).xreplace(from_one)).is_nonnegative for other in bound.args):
                return term
        return bound

    return sympy.sympify(stride).replace(lambda term: type(term).__name__ in ("Min", "Max"), settled)


def polynomial(size: Any, variables: dict[sympy.Expr, sympy.Symbol]) -> sympy.Expr:
    """Each symbol, and each term such as `s // 2`, becomes a variable. New ones are added to `variables`."""
    size = sympy.sympify(size)
    if size.is_Integer:
        return size
    if _is_arithmetic(size):
        return size.func(*(polynomial(term, variables) for term in size.args))
    return variables.setdefault(size, sympy.Symbol(f"v{len(variables)}"))


def value_at(size: sympy.Expr, point: Point) -> int:
    return int(size.xreplace(point))


def grid(start: Point, sizes: Iterable[sympy.Expr]) -> list[Point]:
    """Points that stand for all others, for polynomials whose degrees are no higher than those of `sizes`.

    Each variable takes one more consecutive value than its degree. A polynomial that is zero at all of these points is
    zero everywhere, and one that is a multiple of 16 at all of them is so everywhere.
    """
    sizes = [size for size in sizes if size.free_symbols]
    degrees = {name: max((int(sympy.degree(size, name)) for size in sizes), default=1) for name in start}
    ranges = [range(value, value + degrees[name] + 1) for name, value in start.items()]
    return [dict(zip(start, values, strict=True)) for values in itertools.product(*ranges)]


def cpp(size: Any) -> str:
    """A polynomial, or a number, as a C++ expression."""
    size = sympy.sympify(size)
    if size.is_Atom:
        return str(size)
    terms = [size.base] * size.exp if size.is_Pow else size.args
    return "(" + (" + " if size.is_Add else " * ").join(map(cpp, terms)) + ")"


def formula_of(number: int) -> sympy.Expr:
    return number.formula if isinstance(number, Traced) else sympy.Integer(int(number))


def _tracing(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        value = operation(int(a), int(b))
        if operation is not operator.floordiv:
            return Traced(value, operation(formula_of(a), formula_of(b)))
        quotient, opaque = sympy.cancel(formula_of(a) / formula_of(b)), dict[sympy.Expr, sympy.Symbol]()
        polynomial(quotient, opaque)
        return Traced(value, quotient) if all(term.is_Symbol for term in opaque) else value

    return method


class Traced(int):
    """A number that remembers its formula, so that code written for numbers yields formulas too.

    A branch follows the number, and any other operation forgets the formula. So check the formulas at other points.
    """

    formula: sympy.Expr

    def __new__(cls, value: int, formula: sympy.Expr) -> "Traced":
        number = super().__new__(cls, value)
        number.formula = formula
        return number

    __add__ = __radd__ = _tracing(operator.add)
    __mul__ = __rmul__ = _tracing(operator.mul)
    __sub__, __rsub__ = _tracing(operator.sub), _tracing(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _tracing(operator.floordiv), _tracing(operator.floordiv, reflected=True)
