"""Puts back together the activations that reach us decomposed, so that they get their fast forms.

It also folds the constants in their derivatives, which a compiler may not do.
"""

import math
from dataclasses import replace
from typing import Any

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder, Epilogue

# A pattern is a variable's name, a constant, or a tuple of an op and patterns.
Pattern = Any

_LOGISTIC = ("add", ("exp", ("neg", "x")), 1.0)
_SQUARE = ("mul", "x", "x")
_SLOPE, _BEND = math.sqrt(2 / math.pi), 0.044715  # GELU's approximation takes tanh(slope * (x + bend * x^3))
_CUBIC = ("mul", "x", ("add", ("mul", _SQUARE, _SLOPE * _BEND), _SLOPE))
_DENSITY = 1 / math.sqrt(2 * math.pi)

RULES: list[tuple[Pattern, Pattern]] = [
    (("reciprocal", _LOGISTIC), ("sigmoid", "x")),
    (("div", "y", _LOGISTIC), ("mul", "y", ("sigmoid", "x"))),
    (("add", ("erf", ("mul", "x", math.sqrt(0.5))), 1.0), ("mul", ("normal_cdf", "x"), 2.0)),
    (("mul", ("mul", "x", 0.5), ("mul", ("normal_cdf", "y"), 2.0)), ("mul", "x", ("normal_cdf", "y"))),
    (("mul", ("mul", ("normal_cdf", "x"), 2.0), 0.5), ("normal_cdf", "x")),
    (("mul", ("add", "x", ("mul", ("mul", _SQUARE, "x"), _BEND)), _SLOPE), _CUBIC),
    (("mul", ("mul", "x", 0.5), ("add", ("tanh", _CUBIC), 1.0)), ("gelu_tanh", "x")),
    (("mul", ("add", ("tanh", "x"), 1.0), 0.5), ("add", ("mul", ("tanh", "x"), 0.5), 0.5)),
    (("mul", "x", ("add", ("mul", ("tanh", _CUBIC), 0.5), 0.5)), ("gelu_tanh", "x")),
    # The derivatives of GELU and of its approximation
    (
        ("mul", ("exp", ("mul", _SQUARE, -0.5)), _DENSITY),
        ("exp2", ("add", ("mul", _SQUARE, -0.5 * math.log2(math.e)), math.log2(_DENSITY))),
    ),
    (
        ("mul", ("mul", ("mul", "x", 0.5), "y"), ("mul", ("add", ("mul", _SQUARE, 3 * _BEND), 1.0), _SLOPE)),
        ("mul", ("mul", "x", "y"), ("add", ("mul", _SQUARE, 1.5 * _BEND * _SLOPE), 0.5 * _SLOPE)),
    ),
    # Identities
    (("mul", "x", 1.0), "x"),
    (("add", "x", -0.0), "x"),
]


def _match(builder: Builder, pattern: Pattern, value: int, bound: dict[str, int]) -> dict[str, int] | None:
    node = builder.nodes[value]
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) == value else None
    if isinstance(pattern, float):
        is_near = node.op == "constant" and math.isclose(node.number, pattern, rel_tol=1e-7)
        return bound if is_near and math.copysign(1, node.number) == math.copysign(1, pattern) else None
    if node.op != pattern[0] or node.dtype is not DType.F32:
        return None
    for args in (node.args, node.args[::-1]) if node.op in ("add", "mul") else (node.args,):
        found: dict[str, int] | None = bound
        for part, arg in zip(pattern[1:], args, strict=True):
            found = None if found is None else _match(builder, part, arg, found)
        if found is not None:
            return found
    return None


def _build(builder: Builder, pattern: Pattern, bound: dict[str, int]) -> int:
    if isinstance(pattern, str):
        return bound[pattern]
    if isinstance(pattern, float):
        return builder.constant(pattern)
    return _rewrite(builder, builder.apply(pattern[0], *(_build(builder, part, bound) for part in pattern[1:])))


def _rewrite(builder: Builder, value: int) -> int:
    for before, after in RULES:
        if (bound := _match(builder, before, value, {})) is not None:
            return _build(builder, after, bound)
    return value


def simplify(epilogue: Epilogue) -> Epilogue:
    builder = Builder()
    values: list[int] = []
    for node in epilogue.nodes:
        values.append(_rewrite(builder, builder.add(replace(node, args=tuple(values[arg] for arg in node.args)))))
    return builder.finish([values[result] for result in epilogue.results])
