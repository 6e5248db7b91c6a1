"""Sizes that may be symbolic. Everything here works on sympy expressions, so nothing can add a guard."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import compat
from cutlass_backend.ir.fusion import ALIGNMENT, Layout

Size = Any  # an int or a sympy expression
Values = Mapping[sympy.Symbol, Any]  # of some symbols; the others have the values that the graph was traced with

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(argument: Any) -> Any:
    """The fake tensor or number that an argument in the graph stands for."""
    return argument.meta.get("val") if hasattr(argument, "meta") else argument


def named_arguments(node: Node) -> dict[str, Any]:
    """All arguments of a call of an ATen op, with the defaults filled in."""
    schema = compat.schema_of(node)
    assert schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def expression(size: Any) -> Size:
    if not isinstance(size, SYMBOLIC):
        return size
    simplified = compat.simplified_expression(size)
    return int(simplified) if simplified.is_Integer else simplified


def shape_of(tensor: Tensor) -> tuple[Size, ...]:
    return tuple(map(expression, tensor.shape))


def strides_of(tensor: Tensor) -> tuple[Size, ...]:
    return tuple(map(expression, tensor.stride()))


def is_static(tensor: Any) -> bool:
    sizes = (*shape_of(tensor), *strides_of(tensor)) if isinstance(tensor, Tensor) else ()
    return all(isinstance(size, int) for size in sizes)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for all values of their symbols."""
    return bool(a == b or (not (isinstance(a, int) and isinstance(b, int)) and sympy.expand(a - b) == 0))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def concrete(size: Any, values: Values | None = None) -> Any:
    """The size as a number. Raises UnsupportedError if it depends on the data."""
    if not isinstance(size, SYMBOLIC):
        return size
    result = expression(size) if values else compat.raw_expression(size)
    result = sympy.sympify(result).xreplace({**compat.traced_values(size), **(values or {})})
    if result.free_symbols:
        raise UnsupportedError("a size depends on the data, so there is no value to tune for")
    return compat.python_type(size)(result)


def when_large(size: Size) -> int:
    """Its value if all symbols are large. That orders strides, even those that were equal in the first call."""
    return size if isinstance(size, int) else int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(2**16))))


def layout_at(tensor: Any, values: Values | None = None) -> Layout:
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        return Layout()
    offset = concrete(tensor.storage_offset(), values) * tensor.element_size()
    shape, strides = (tuple(concrete(size, values) for size in sizes) for sizes in (tensor.shape, tensor.stride()))
    return Layout(shape, strides, offset % ALIGNMENT == 0)


def bytes_of(tensor: Any, values: Values | None = None) -> int:
    """How much memory a tensor's distinct elements take. A size that depends on the data counts as nothing."""
    if isinstance(tensor, list | tuple):
        return sum(bytes_of(item, values) for item in tensor)
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        return 0
    total = tensor.element_size()
    try:
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            total *= concrete(size, values) if concrete(stride, values) else 1
    except UnsupportedError:
        return 0
    return total


def solve(size: Any, wanted: int, values: Values, within_guards: bool = False) -> dict[sympy.Symbol, Any]:
    """`values`, extended so that `size` comes as close to `wanted` as one more symbol can bring it."""
    free = sorted(getattr(expression(size), "free_symbols", set()) - values.keys(), key=str)
    if not free:
        return dict(values)
    traced = compat.traced_values(size)
    symbol = max(free, key=lambda name: traced[name])  # the largest factor gives the finest steps
    at_one, at_two = (concrete(size, {**values, symbol: sympy.Integer(n)}) for n in (1024, 2048))
    slope = max((at_two - at_one) / 1024, 1e-9)
    value = max(2, round(1024 + (wanted - at_one) / slope))
    least, most = compat.bounds(size, symbol) if within_guards else (value, value)
    return {**values, symbol: sympy.Integer(max(least, min(value, most)))}
