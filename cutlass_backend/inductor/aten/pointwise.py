"""Reads ATen's pointwise ops as rows of the op table, with eager's type promotion."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, value_of
from cutlass_backend.inductor.compat import python_type, schema_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.ops import OPS, Typing


class _Emitter:
    """Applies table ops in one node's type. Operands are the node's own arguments, numbers, or earlier results."""

    class Value(int):
        """An index into the builder, as opposed to a number."""

    def __init__(self, builder: Builder, read: Callable[[Node], int], dtype: DType) -> None:
        self.builder, self._read, self.dtype = builder, read, dtype

    def operand(self, argument: Any) -> "_Emitter.Value":
        if isinstance(argument, self.Value):
            return argument
        if isinstance(argument, Node):
            return self.Value(self._read(argument))
        if not isinstance(argument, bool | int | float):
            raise UnsupportedError(f"the operand {argument!r} is not a real number")
        return self.Value(self.builder.constant(argument, self.dtype.wide))

    def __call__(self, name: str, *arguments: Any) -> "_Emitter.Value":
        return self.Value(self.builder.apply(name, *map(self.operand, arguments), dtype=self.dtype))

    def cast(self, argument: Any) -> "_Emitter.Value":
        return self.Value(self.builder.cast(self.operand(argument), self.dtype))


def _scaled(op: _Emitter, x: Any, factor: Any) -> Any:
    return x if factor == 1 else op("mul", x, factor)


def _div(op: _Emitter, x: Any, y: Any, rounding_mode: str | None = None) -> int:
    if rounding_mode:
        return op(f"div_{rounding_mode}", x, y)
    if isinstance(y, int | float) and 1e-30 < abs(y) < 1e30:  # as eager does on CUDA
        return op("mul", x, 1 / y)
    return op("div", x, y)


def _pow(op: _Emitter, x: Any, y: Any) -> int:
    """Eager's special cases, which are faster than powf and differ from it at -0 and -inf."""
    if not op.dtype.is_float or isinstance(y, Node):
        return op("pow", x, y)
    if y == 1:
        return op.operand(x)
    if y in (2, 3, 4):
        square = op("mul", x, x)
        return square if y == 2 else op("mul", square, x if y == 3 else square)
    if y == -2:
        return op("reciprocal", op("mul", x, x))
    name = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(y)
    return op(name, x) if name else op("pow", x, y)


def _clamp(op: _Emitter, x: Any, min: Any = None, max: Any = None) -> int:
    above = x if min is None else op("maximum", x, min)
    return op.operand(above) if max is None else op("minimum", above, max)


def _convert(op: _Emitter, x: Any, dtype: Any = None, **_: Any) -> int:
    return op.cast(x)


def _copy(op: _Emitter, x: Any, **_: Any) -> int:
    return op.operand(x)


# ATen ops that are not simply the row of the same name. Inductor has decomposed most others by the time we look.
_COMPOSITES: dict[str, Callable[..., int]] = {
    "aten::add": lambda op, x, y, alpha=1: op("add", x, _scaled(op, y, alpha)),
    "aten::sub": lambda op, x, y, alpha=1: op("sub", x, _scaled(op, y, alpha)),
    "aten::rsub": lambda op, x, y, alpha=1: op("sub", y, _scaled(op, x, alpha)),
    "aten::addcmul": lambda op, x, y, z, value=1: op("add", x, op("mul", _scaled(op, y, value), z)),
    "aten::addcdiv": lambda op, x, y, z, value=1: op("add", x, _scaled(op, op("div", y, z), value)),
    "prims::fma": lambda op, x, y, z: op("add", op("mul", x, y), z),
    "aten::div": _div,
    "aten::true_divide": _div,
    "aten::floor_divide": lambda op, x, y: op("div_floor", x, y),
    "aten::pow": _pow,
    "aten::square": lambda op, x: op("mul", x, x),
    "aten::clamp": _clamp,
    "aten::clamp_min": _clamp,
    "aten::clamp_max": lambda op, x, max: _clamp(op, x, None, max),
    "aten::__lshift__": lambda op, x, y: op("bitwise_left_shift", x, y),
    "aten::__rshift__": lambda op, x, y: op("bitwise_right_shift", x, y),
    "aten::sgn": lambda op, x: op("sign", x),
    "aten::special_ndtri": lambda op, x: op("mul", op("erfcinv", op("mul", x, 2)), -math.sqrt(2)),
    "prims::convert_element_type": _convert,
    "aten::_to_copy": _convert,
    "aten::clone": _copy,
}
_CONSTANTS = {"aten::full": 1, "aten::scalar_tensor": 0}  # with the argument that holds the value


def _name(node: Node) -> str:
    return schema.name if (schema := schema_of(node)) else ""


def _row(node: Node) -> str | None:
    namespace, _, name = _name(node).partition("::")
    fits = namespace == "aten" and name in OPS and len(node.args) == OPS[name].arity and not node.kwargs
    return name if fits else None


def is_pointwise(node: Node) -> bool:
    return (_name(node) in _COMPOSITES or _row(node) is not None) and isinstance(value_of(node), Tensor)


def is_cast(node: Node) -> bool:
    return _COMPOSITES.get(_name(node)) is _convert


def is_moderate(factor: float) -> bool:
    """Whether a constant factor may move across a GEMM: it is far from where bf16 overflows or loses digits."""
    return 2**-10 <= abs(factor) <= 2**10


def constant_of(node: Node) -> bool | int | float | None:
    """The number that fills the node's tensor, if it is known."""
    number = node.args[_CONSTANTS[_name(node)]] if _name(node) in _CONSTANTS else None
    return number if isinstance(number, bool | int | float) else None


def _promoted(node: Node) -> torch.dtype:
    values = [python_type(value)(0) if isinstance(value, SYMBOLIC) else value for value in map(value_of, node.args)]
    dtype: torch.dtype = torch.result_type(*values) if len(values) == 2 else values[0].dtype
    return dtype


def emit(node: Node, builder: Builder, read: Callable[[Node], int]) -> int:
    """Adds a pointwise node to an epilogue. `read` gives the value of each of its inputs."""
    row = None if _name(node) in _COMPOSITES else _row(node)
    on_operands = row and OPS[row].typing in (Typing.COMPARE, Typing.LOGICAL)
    op = _Emitter(builder, read, DType.of(_promoted(node) if on_operands else value_of(node).dtype))
    return int(op(row, *node.args) if row else _COMPOSITES[_name(node)](op, *node.args, **node.kwargs))
