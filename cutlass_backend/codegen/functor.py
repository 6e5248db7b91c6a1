"""An epilogue as the C++ functor that every family shares."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from cutlass_backend.codegen import across as across_columns
from cutlass_backend.ir import philox
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Node
from cutlass_backend.ir.ops import OPS
from cutlass_backend.ir.problem import Access, Problem, Step


def _access(access: Access, inputs: Sequence[Access]) -> str:
    if access.by_value:
        return f"ByValue<{access.dtype.value}>"
    if access.draws:
        return f"Drawn<{philox.dropped_words(access.threshold)}u>"
    if reduction := access.reduction:
        over = "Rows" if reduction.over_rows else "Columns"
        return f"Partials<Combine::k{reduction.combine.name.title().replace('_', '')}, Over::k{over}>"
    steps = ", ".join(f"Step::{step.value}" for step in (access.batch, access.row, access.column))
    plain = f"InMemory<{access.dtype.value}, {steps}, Align::{access.align.value}>"
    if access.period:
        return f"Repeated<{plain}, {access.period}>"
    if access.run_rows:
        return f"InRuns<{plain}, {access.run_rows}>"
    if by_head := access.by_head:
        plain = f"{'TokensFirst' if by_head.tokens_first else 'ByHead'}<{plain}, {by_head.tokens}, {by_head.width}>"
    if access.every > 1:
        plain = f"Thinned<{plain}, {access.every}>"
    if access.row_index is None:
        return plain
    index = inputs[access.row_index]
    indexed = f"{plain}, {access.row_index}, {index.dtype.value}"
    if cached := access.cached:
        return f"Cached<{indexed}, {cached.tokens}, {cached.width}, {int(index.row is Step.NONE)}>"
    return f"Indexed<{indexed}>"


def _literal(node: Node) -> str:
    number = node.number
    if not node.dtype.is_float:
        return f"{node.dtype.value}({int(number) % 2**64}ull)" if number < 0 else f"{node.dtype.value}({number})"
    if math.isfinite(number):
        return f"({number:#.9g}f)" if math.copysign(1, number) < 0 else f"{number:#.9g}f"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', number))[0]:#x}u)"


def functor(problem: Problem, approximate: bool) -> dict[str, Any]:
    """The variables of functor.j2."""
    epilogue = across_columns.with_kept_value(problem.epilogue)
    nodes, product = epilogue.nodes, problem.product
    names: list[str] = []
    statements: list[str] = []
    across = across_columns.nodes_in(epilogue)
    for index, node in enumerate(nodes):
        if node.op == "constant":
            names.append(_literal(node))
            continue
        if index in across:
            names.append(f"across{list(across).index(index)}")
            continue
        if not node.args:
            names.append(node.name)
            continue
        if node.op == "cast":  # a conversion from an integer would take a turn on the unit that computes exponentials
            is_mask = node.dtype.is_float and nodes[node.args[0]].dtype is DType.BOOL
            code: str | None = "__uint_as_float({0} * 0x3f800000u)" if is_mask else "cast<{T}>({0})"
        elif nodes[node.args[-1]].dtype.is_float:
            code = (approximate and OPS[node.op].fast) or OPS[node.op].real
        else:
            code = OPS[node.op].integer
        assert code is not None
        value = code.format(*(names[arg] for arg in node.args), T=node.dtype.value)
        names.append(f"v{len(statements)}")
        statements.append(f"const {node.dtype.wide.value} {names[-1]} = {value}")
    statements += [f"out{i} = {names[result]}" for i, result in enumerate(epilogue.results)]
    statements += [f"term{i} = {names[term]}" for i, node in enumerate(across.values()) for term in node.args]
    return {
        "summary": str(problem.epilogue),
        "inputs": [_access(access, problem.inputs) for access in problem.inputs],
        "outputs": [_access(access, problem.inputs) for access in problem.outputs],
        "across": [across_columns.type_of(node, epilogue) for node in across.values()],
        "output_needs": across_columns.needs(epilogue, epilogue.results),
        "parameters": [
            *(f"{product.accumulator.value} {name}" for name in ("acc", "acc1")[: product.accumulators]),
            *(f"{access.dtype.wide.value} in{i}" for i, access in enumerate(problem.inputs)),
            *(f"{node.dtype.value} {names[index]}" for index, node in across.items()),
            *(f"{access.dtype.wide.value}& out{i}" for i, access in enumerate(problem.outputs)),
            *(f"f32& term{i}" for i in range(len(across))),
        ],
        "statements": statements,
    }
