"""The nodes of an epilogue that read across columns, as a rotary embedding or a norm over each head does.

A *head* is a run of adjacent columns, and heads of one width cover the product. It may be an attention head, a block
that shares a scale, or just a pair. Each node's literal lists its numbers, of which the first is that width:

    roll[width, shift](x)       x at the column `shift` further on, which wraps around within the head
    within[width, start, stop]  whether the column's place in its head is in range(start, stop)
    head_sum[width](x)          the sum of x over the head; likewise head_amax and head_amin
    row_sum[width](x)           the same for a head that is the whole row, and so may be wider than any tile

The value that such a node reads at other columns is its *term*. heads.cuh has the same nodes for C++.
"""

from collections.abc import Container, Iterable

import torch
from torch import Tensor

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder, Epilogue, Node
from cutlass_backend.ir.reduction import Combine

# A thread holds pairs of columns, and a kernel's tile is cut into chunks. So a head is a pair, or else its width and
# all of its node's other numbers are multiples of the narrowest chunk.
PAIR, UNIT, MAX_WIDTH = 2, 16, 256
MAX_NODES = 8  # a term is computed anew for each node that reads it

_COMBINES = (Combine.SUM, Combine.MAX, Combine.MIN)
ROW_REDUCTIONS = {f"row_{combine.value}": combine for combine in _COMBINES}
REDUCTIONS = {f"head_{combine.value}": combine for combine in _COMBINES} | ROW_REDUCTIONS
OPS = frozenset({"roll", "within", *REDUCTIONS})


def numbers(node: Node) -> tuple[int, ...]:
    return tuple(map(int, node.literal.split(",")))


def nodes_in(epilogue: Epilogue) -> dict[int, Node]:
    return {index: node for index, node in enumerate(epilogue.nodes) if node.op in OPS}


def row_width(epilogue: Epilogue) -> int | None:
    return next((numbers(node)[0] for node in epilogue.nodes if node.op in ROW_REDUCTIONS), None)


def _add(builder: Builder, op: str, term: int | None, width: int, *others: int) -> int:
    is_pair = width == PAIR and op not in REDUCTIONS
    is_too_wide = width > MAX_WIDTH and op not in ROW_REDUCTIONS
    if not is_pair and (is_too_wide or any(number % UNIT for number in (width, *others))):
        raise UnsupportedError(f"heads and their parts must be multiples of {UNIT} columns, up to {MAX_WIDTH}")
    literal = ",".join(map(str, (width, *others)))
    if term is None:
        return builder.add(Node(op, DType.BOOL, literal=literal))
    if not builder.nodes[term].dtype.is_float:
        raise UnsupportedError("only floats are read across columns")
    return builder.add(Node(op, DType.F32, (term,), literal))


def roll(builder: Builder, term: int, width: int, shift: int) -> int:
    node = builder.nodes[term]
    if node.op == "roll" and numbers(node)[0] == width:
        term, shift = node.args[0], shift + numbers(node)[1]
    return _add(builder, "roll", term, width, shift % width) if shift % width else term


def within(builder: Builder, width: int, start: int, stop: int) -> int:
    return _add(builder, "within", None, width, start, stop)


def reduce(builder: Builder, combine: Combine, term: int, width: int, is_row: bool = False) -> int:
    return _add(builder, f"{'row' if is_row else 'head'}_{combine.value}", term, width)


def evaluate(node: Node, product: Tensor, *terms: Tensor) -> Tensor:
    """The node's value. Its term must broadcast against the product."""
    width, *others = numbers(node)
    if node.op == "within":
        places = torch.arange(product.shape[-1], device=product.device) % width
        return (places >= others[0]) & (places < others[1])
    heads: Tensor = terms[0].expand(product.shape).unflatten(-1, (-1, width))
    if node.op == "roll":
        return heads.roll(-others[0], -1).flatten(-2)
    return REDUCTIONS[node.op].apply(heads).repeat_interleave(width, -1)


def sources(epilogue: Epilogue, values: Iterable[int], ends: Container[int] = ()) -> set[int]:
    """These values, and all that they are computed from, as far back as `ends`."""
    found = set(values)
    for index, node in reversed(list(enumerate(epilogue.nodes))):
        if index in found and index not in ends:
            found.update(node.args)
    return found


def inputs_read_from_afar(epilogue: Epilogue) -> set[int]:
    """The inputs that are also read beyond a column's own pair. A row's reduction takes each term where it is."""
    moves = (node for node in nodes_in(epilogue).values() if numbers(node)[0] != PAIR and node.op not in ROW_REDUCTIONS)
    terms = [term for node in moves for term in node.args]
    nodes = (epilogue.nodes[index] for index in sources(epilogue, terms))
    return {int(node.number) for node in nodes if node.op == "input"}
