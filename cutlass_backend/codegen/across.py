"""The values that a functor reads across columns, as the types of heads.cuh.

A reduction of whole rows is known only after a *pass* over all of a tile's columns. So an epilogue with such reductions
takes several passes, and writes its outputs in the last.
"""

from dataclasses import replace

from cutlass_backend.ir import heads
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS, Builder, Epilogue, Node

_KEPT = "kept"  # its term, as the first pass computed it


def _passes(epilogue: Epilogue) -> list[int]:
    """For each node, the first pass that can read it."""
    passes: list[int] = []
    for node in epilogue.nodes:
        passes.append(max((passes[arg] for arg in node.args), default=0) + (node.op in heads.ROW_REDUCTIONS))
    return passes


def _replaces_the_product(epilogue: Epilogue, value: int) -> bool:
    """Whether all that depends on the accumulator does so through this value."""
    return all(epilogue.nodes[x].op != "acc" for x in heads.sources(epilogue, epilogue.results, ends={value}))


def with_kept_value(epilogue: Epilogue) -> Epilogue:
    """The first pass keeps one value in place of the accumulator, such as the input of a norm.

    The later passes then need not load what went into that value.
    """
    early = [x for x, first in enumerate(_passes(epilogue)) if not first and epilogue.nodes[x].dtype.is_float]
    kept = next((x for x in reversed(early) if _replaces_the_product(epilogue, x)), None)
    if kept is None or not heads.row_width(epilogue):
        return epilogue
    builder, values = Builder(), list[int]()
    for index, node in enumerate(epilogue.nodes):
        value = builder.add(replace(node, args=tuple(values[arg] for arg in node.args)))
        values.append(builder.add(Node(_KEPT, DType.F32, (value,))) if index == kept else value)
    return builder.finish([values[result] for result in epilogue.results])


def nodes_in(epilogue: Epilogue) -> dict[int, Node]:
    return {index: node for index, node in enumerate(epilogue.nodes) if node.op in heads.OPS or node.op == _KEPT}


def needs(epilogue: Epilogue, values: tuple[int, ...]) -> str:
    """The functor's arguments that these values are computed from, as a set of `Needs`."""
    across = nodes_in(epilogue)
    bits = {index: int(each.number) for index, each in enumerate(epilogue.nodes) if each.op == "input"}
    bits |= {index: MAX_INPUTS + place for place, index in enumerate(across)}
    return hex(sum(1 << bits[index] for index in heads.sources(epilogue, values, ends=across) if index in bits))


def type_of(node: Node, epilogue: Epilogue) -> str:
    of_term = needs(epilogue, node.args)
    if node.op == _KEPT:
        return f"Kept<{of_term}>"
    numbers = ", ".join(map(str, heads.numbers(node)))
    if node.op == "within":
        return f"Within<{numbers}>"
    if node.op == "roll":
        return f"Roll<{numbers}, {of_term}>"
    reduction = f"{numbers}, Combine::k{heads.REDUCTIONS[node.op].name.title()}, {of_term}"
    if node.op in heads.ROW_REDUCTIONS:
        return f"RowReduction<{reduction}, {_passes(epilogue)[node.args[0]]}>"
    return f"HeadReduction<{reduction}>"
