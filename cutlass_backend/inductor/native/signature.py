"""All the calls that one node of a graph can make: its arguments' layouts and its geometry, as formulas."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch import Tensor

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, expression, layout_at
from cutlass_backend.inductor.compat import traced_values
from cutlass_backend.inductor.native.polynomials import (
    Point,
    Traced,
    formula_of,
    grid,
    polynomial,
    value_at,
    without_bounds,
)
from cutlass_backend.ir.fusion import Fusion, Layout, Workload
from cutlass_backend.ir.problem import Geometry, Problem, classify, geometry_of
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.runtime import abi

_MOST_POINTS = 1024


def _numbers(geometry: Geometry) -> list[int]:
    return [value for _, value in abi.call_fields(geometry, TileOrder(), 0)]


@dataclass(frozen=True)
class Signature:
    """Identical layers have equal signatures. Its geometry also describes a size of 1, where any stride will do."""

    fusion: Fusion
    layouts: tuple[Layout, ...]  # of the operands and inputs, with polynomials for sizes and strides
    example: tuple[tuple[sympy.Symbol, int], ...]  # each variable, with its value in the graph's example
    meanings: tuple[sympy.Expr, ...]  # each variable, in the graph's own symbols

    @staticmethod
    def of(fusion: Fusion, values: Sequence[Any]) -> "Signature":
        """From a fake tensor or a number for each operand and input."""
        variables: dict[sympy.Expr, sympy.Symbol] = {}
        example: dict[sympy.Symbol, int] = {}

        def formula(size: Any, is_stride: bool = False) -> sympy.Expr:
            result = polynomial(without_bounds(expression(size)) if is_stride else expression(size), variables)
            if isinstance(size, SYMBOLIC):
                for meaning, name in list(variables.items())[len(example) :]:
                    example[name] = max(int(meaning.xreplace(traced_values(size))), 2)
            return result

        def layout(value: Any) -> Layout:
            if not isinstance(value, Tensor):
                return Layout()
            shape, strides = tuple(map(formula, value.shape)), tuple(formula(x, True) for x in value.stride())
            return Layout(shape, strides, layout_at(value).aligned)

        layouts = tuple(map(layout, values))
        return Signature(fusion, layouts, tuple(example.items()), tuple(variables))

    def _workload(self, number: Callable[[Any], int]) -> Workload:
        def layout(old: Layout) -> Layout:
            return replace(old, shape=tuple(map(number, old.shape)), strides=tuple(map(number, old.strides)))

        return Workload(self.fusion, tuple(map(layout, self.layouts)))

    def at(self, point: Point) -> Workload:
        return self._workload(lambda size: value_at(size, point))

    @functools.cached_property
    def traced(self) -> Workload:
        """The example's workload. Numbers that are computed from it have formulas."""
        return self._workload(lambda size: Traced(value_at(size, dict(self.example)), size))

    @functools.cached_property
    def geometry(self) -> Geometry:
        return geometry_of(self.traced)

    def points(self) -> list[Point]:
        """A grid around the example, and a few points far from it, where a formula that was forgotten would show.

        Rules about layouts compare strides with products of sizes and strides, so those set the grid's degrees.
        """
        example, layouts = dict(self.example), (*self.traced.layouts, *self.traced.output_layouts)
        products = [formula_of(math.prod(each.shape) * stride) for each in layouts for stride in (1, *each.strides)]
        points = grid(example, products)
        if len(points) > _MOST_POINTS:
            raise UnsupportedError("it has too many dynamic sizes to show that its kernel suits them all")
        far = [{**example, name: other} for name, value in example.items() for other in (2, value + 131, 1031 * value)]
        return points + [*filter(self._is_possible, far)]

    def _is_possible(self, point: Point) -> bool:
        """Whether no size falls to 1 or less, as `s - 1` can, and none is past the kernels' limits."""
        sizes = [size for each in self.layouts for size in each.shape if size != 1]
        with contextlib.suppress(UnsupportedError):
            return all(value_at(size, point) > 1 for size in sizes) and bool(geometry_of(self.at(point)))
        return False


@functools.cache
def problems(signature: Signature) -> frozenset[Problem]:
    """A kernel that covers these can run the call at every size. Raises UnsupportedError if the formulas fail."""
    formulas, found = [*map(formula_of, _numbers(signature.geometry))], set()
    for point in signature.points():
        try:
            geometry = geometry_of(signature.at(point))
            found.add(classify(signature.fusion, geometry))
        except UnsupportedError as error:
            raise UnsupportedError(f"at some values of its dynamic sizes, {error}") from error
        if _numbers(geometry) != [value_at(formula, point) for formula in formulas]:
            raise UnsupportedError("no one formula gives its strides at all of its dynamic sizes")
    return frozenset(found)
