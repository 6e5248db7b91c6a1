"""A problem as it is typed on the command line: types, layouts, and an epilogue such as `gelu(acc + bias)`."""

import argparse
import ast
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cutlass_backend.errors import OptionError, UnsupportedError, cause_of

if TYPE_CHECKING:
    from cutlass_backend.ir.fusion import Workload
    from cutlass_backend.options import Options

_DEFAULTS = {"dtype": "bf16", "layout": "tn", "epilogue": "acc"}
_MAX_CHARACTERS = 2000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: lambda x, y: (float(x) if isinstance(x, int) else x) ** y,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ACTIVATIONS = ("gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "hardswish", "hardsigmoid", "relu6")
_DTYPES = {
    "bf16": "bfloat16",
    "bfloat16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "float16": "float16",
    "half": "float16",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", type=str.lower, choices=_DTYPES, metavar="{bf16,fp16}")
    parser.add_argument(
        "--layout",
        type=str.lower,
        choices=("tn", "tt", "nn", "nt"),
        help="of A and B: t is row-major and n column-major. The default is a Linear layer's",
    )
    parser.add_argument(
        "--epilogue",
        help="such as 'gelu(acc + bias)'. Names say how inputs are indexed: bias* or row* has a value for each "
        "column, col* one for each row, scalar* one in all, and aux* one for each element",
    )


def given(arguments: argparse.Namespace) -> dict[str, str]:
    """Those of this module's options that were typed."""
    return {name: value for name in _DEFAULTS if (value := getattr(arguments, name)) is not None}


def _names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _evaluate(node: ast.AST, variables: dict[str, Any], functions: dict[str, Callable[..., Any]]) -> Any:
    """Walks the syntax tree. The text itself is never run."""

    def each(*nodes: ast.AST) -> list[Any]:
        return [_evaluate(child, variables, functions) for child in nodes]

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in variables:
            return variables[name]
        case ast.Tuple(elts=items):
            return each(*items)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](*each(left, right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](*each(operand))
        case ast.Call(ast.Name(id=name), arguments, []) if name in functions:
            return functions[name](*each(*arguments))
    raise ValueError(f"{ast.unparse(node)!r} is not a known input, function or operator")


def workload(sizes: tuple[int, ...], arguments: argparse.Namespace, options: "Options") -> "Workload":
    import torch

    from cutlass_backend.inductor.single import plan_whole
    from cutlass_backend.inductor.trace import trace
    from cutlass_backend.ir.ops import OPS

    arguments = argparse.Namespace(**_DEFAULTS | given(arguments))
    *batch, m, n, k = sizes
    shapes = {"bias": (n,), "row": (n,), "col": (m, 1), "scalar": (), "aux": (*batch, m, n)}
    functions = {name: op.reference for name, op in OPS.items()} | {"clamp": torch.clamp}
    functions |= {name: getattr(torch.nn.functional, name) for name in _ACTIVATIONS}

    def tensor(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, _DTYPES[arguments.dtype]), device="meta")

    def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
        return tensor(*batch, rows, columns) if layout == "t" else tensor(*batch, columns, rows).mT

    def function(a: torch.Tensor, b: torch.Tensor, inputs: dict[str, torch.Tensor]) -> Any:
        return _evaluate(tree, {"acc": a @ b, **inputs}, functions)

    try:
        if len(arguments.epilogue) > _MAX_CHARACTERS:
            raise ValueError(f"it is longer than the limit of {_MAX_CHARACTERS} characters")
        tree = ast.parse(arguments.epilogue.strip(), mode="eval").body
        if "acc" not in (names := _names(tree)):
            raise ValueError("it must use `acc`, the product")
        tuples = [node for node in ast.walk(tree) if isinstance(node, ast.Tuple)]
        if any("acc" not in _names(output) for each in tuples for output in each.elts):
            raise ValueError("a comma separates outputs, and each must use `acc`; write numbers as 0.5 or 1000")
        inputs = {name: tensor(*shapes[kind]) for name in names for kind in shapes if name.startswith(kind)}
        module = trace(function, (matrix(m, k, arguments.layout[0]), matrix(k, n, arguments.layout[1]), inputs))
    except (SyntaxError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise OptionError(f"cannot use the epilogue {arguments.epilogue[:80]!r}: {cause_of(error)}") from None
    try:
        return plan_whole(module, options, any_device=True).layouts[0].workload({})
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot build for {'x'.join(map(str, sizes))}: {error}") from None
