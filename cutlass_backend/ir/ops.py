"""The op table. One row gives an op its name in ATen, its CPU reference and its device code."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


class Typing(enum.Enum):
    """The types of an op's operands and result."""

    SAME = enum.auto()  # all the result's type, with 16-bit floats widened to fp32
    STORED = enum.auto()  # as SAME, but the result depends on which float type it is
    COMPARE = enum.auto()  # operands of their promoted type; bool result
    LOGICAL = enum.auto()  # all bool
    SELECT = enum.auto()  # a bool, then as SAME


@dataclass(frozen=True)
class Op:
    """Device code is a C++ expression over the operands {0}, {1}, {2} and the result's type {T}, or None."""

    name: str
    arity: int
    reference: Callable[..., Tensor]
    real: str | None
    integer: str | None = None  # for integers and bool
    fast: str | None = None  # replaces `real` when every output is narrower than fp32
    typing: Typing = Typing.SAME
    jumps: bool = False  # discontinuous, so its operands are first rounded as eager rounds them


def _libm(name: str, arity: int = 1, reference: Callable[..., Tensor] | None = None, fast: str | None = None) -> Op:
    operands = ", ".join(f"{{{i}}}" for i in range(arity))
    return Op(name, arity, reference or getattr(torch, name), f"{name}f({operands})", fast=fast)


def _infix(name: str, symbol: str) -> Op:
    code = f"{{0}} {symbol} {{1}}"
    return Op(name, 2, getattr(torch, name), code, code)


def _step(name: str, arity: int, real: str, integer: str | None, reference: Callable[..., Tensor] | None = None) -> Op:
    return Op(name, arity, reference or getattr(torch, name), real, integer, jumps=True)


def _test(name: str, arity: int, real: str, integer: str | None = None) -> Op:
    return Op(name, arity, getattr(torch, name), real, integer or real, typing=Typing.COMPARE, jumps=True)


def _bits(name: str, arity: int, code: str, typing: Typing = Typing.SAME) -> Op:
    return Op(name, arity, getattr(torch, name), None, code, typing=typing)


_div_floor = functools.partial(torch.div, rounding_mode="floor")
_div_trunc = functools.partial(torch.div, rounding_mode="trunc")
_gelu_tanh = functools.partial(F.gelu, approximate="tanh")
_DIV_TRUNC = "truncf(cast<{T}>({0} / {1}))"
_GELU_TANH = "0.5f * {0} * (1.f + tanhf(0.79788456f * ({0} + 0.044715f * {0} * {0} * {0})))"

_ROWS = [
    # Arithmetic
    _infix("add", "+"),
    _infix("sub", "-"),
    _infix("mul", "*"),
    Op("div", 2, torch.div, "{0} / {1}", fast="fast::divide({0}, {1})"),
    Op("neg", 1, torch.neg, "-{0}", "-{0}"),
    Op("abs", 1, torch.abs, "fabsf({0})", "{0} < 0 ? -{0} : {0}"),
    Op("reciprocal", 1, torch.reciprocal, "1.f / {0}", fast="fast::divide(1.f, {0})"),
    Op("pow", 2, torch.pow, "powf({0}, {1})", "math::power({0}, {1})"),
    Op("minimum", 2, torch.minimum, "math::minimum({0}, {1})", "{0} < {1} ? {0} : {1}"),
    Op("maximum", 2, torch.maximum, "math::maximum({0}, {1})", "{0} > {1} ? {0} : {1}"),
    Op("lerp", 3, torch.lerp, "math::lerp({0}, {1}, {2})"),
    Op("where", 3, torch.where, "{0} ? {1} : {2}", "{0} ? {1} : {2}", typing=Typing.SELECT),
    _libm("fmin", 2),
    _libm("fmax", 2),
    _libm("copysign", 2),
    _libm("hypot", 2),
    # Activations
    Op("relu", 1, torch.relu, "math::maximum({0}, 0.f)", "{0} > 0 ? {0} : 0"),
    Op("sigmoid", 1, torch.sigmoid, "1.f / (1.f + expf(-{0}))", fast="fast::sigmoid({0})"),
    Op("normal_cdf", 1, torch.special.ndtr, "0.5f * erfcf(-0.70710678f * {0})", fast="fast::normal_cdf({0})"),
    Op("gelu_tanh", 1, _gelu_tanh, _GELU_TANH, fast="fast::gelu_tanh({0})"),
    # Roots, exponentials and logarithms
    _libm("sqrt", fast="fast::sqrt({0})"),
    _libm("rsqrt"),
    _libm("exp", fast="fast::exp({0})"),
    _libm("exp2", fast="fast::exp2({0})"),
    _libm("log", fast="__logf({0})"),
    _libm("log2", fast="__log2f({0})"),
    _libm("log10", fast="__log10f({0})"),
    *map(_libm, ("expm1", "log1p")),
    # Trigonometric, hyperbolic and special functions
    *map(_libm, ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")),
    _libm("tanh", fast="fast::tanh({0})"),
    _libm("atan2", 2),
    *map(_libm, ("erf", "erfc", "erfinv", "lgamma")),
    _libm("erfcinv", reference=lambda x: torch.special.ndtri(x / 2) * -(0.5**0.5)),
    # Rounding
    _step("ceil", 1, "ceilf({0})", "{0}"),
    _step("floor", 1, "floorf({0})", "{0}"),
    _step("round", 1, "rintf({0})", "{0}"),
    _step("trunc", 1, "truncf({0})", "{0}"),
    _step("frac", 1, "{0} - truncf({0})", None),
    _step("sign", 1, "({0} > 0.f) - ({0} < 0.f)", "({0} > 0) - ({0} < 0)"),
    _step("fmod", 2, "fmodf({0}, {1})", "{1} ? {0} % {1} : 0"),
    _step("remainder", 2, "math::remainder({0}, {1})", "math::remainder({0}, {1})"),
    _step("div_floor", 2, "math::floor_divide({0}, {1})", "math::floor_divide({0}, {1})", _div_floor),
    Op("div_trunc", 2, _div_trunc, _DIV_TRUNC, "{1} ? {0} / {1} : 0", typing=Typing.STORED, jumps=True),
    Op("nextafter", 2, torch.nextafter, "math::next_after<{T}>({0}, {1})", typing=Typing.STORED, jumps=True),
    # Comparisons and tests
    _test("eq", 2, "{0} == {1}"),
    _test("ne", 2, "{0} != {1}"),
    _test("lt", 2, "{0} < {1}"),
    _test("le", 2, "{0} <= {1}"),
    _test("gt", 2, "{0} > {1}"),
    _test("ge", 2, "{0} >= {1}"),
    _test("signbit", 1, "__float_as_int({0}) < 0", "{0} < 0"),
    _test("isnan", 1, "isnan({0})", "false"),
    _test("isinf", 1, "isinf({0})", "false"),
    _test("isfinite", 1, "isfinite({0})", "true"),
    _test("isposinf", 1, "isinf({0}) && {0} > 0.f", "false"),
    _test("isneginf", 1, "isinf({0}) && {0} < 0.f", "false"),
    # Logic and bits
    _bits("logical_not", 1, "!{0}", Typing.LOGICAL),
    _bits("logical_and", 2, "{0} && {1}", Typing.LOGICAL),
    _bits("logical_or", 2, "{0} || {1}", Typing.LOGICAL),
    _bits("logical_xor", 2, "{0} != {1}", Typing.LOGICAL),
    _bits("bitwise_not", 1, "{0} ^ {T}(-1)"),
    _bits("bitwise_and", 2, "{0} & {1}"),
    _bits("bitwise_or", 2, "{0} | {1}"),
    _bits("bitwise_xor", 2, "{0} ^ {1}"),
    _bits("bitwise_left_shift", 2, "math::shift_left({0}, {1})"),
    _bits("bitwise_right_shift", 2, "math::shift_right({0}, {1})"),
    _bits("gcd", 2, "math::gcd({0}, {1})"),
]

OPS = {op.name: op for op in _ROWS}
