"""Decides which of eager's roundings an epilogue keeps.

Eager rounds a 16-bit value after every op. An epilogue computes in fp32, and may skip a rounding only where the result
is then simply more exact. It must keep one that something later could see: `isinf` sees an fp16 overflow, `floor` sees
the last bit, and an fp32 output shows digits that eager's does not have.
"""

from collections.abc import Sequence
from dataclasses import replace

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder, Epilogue, Node
from cutlass_backend.ir.ops import OPS

# The type that a value is next rounded to, or EXACT if it reaches an op for which every bit counts.
Observer = DType | None
EXACT: Observer = None


def _is_discontinuous(node: Node) -> bool:
    return OPS[node.op].jumps if node.op in OPS else node.op == "cast" and not node.dtype.is_float


def _can_see(observer: Observer, rounded_to: DType) -> bool:
    """A rounding is lost in a later one to the same type, or to FP8, which is much coarser."""
    return observer is EXACT or (observer is not rounded_to and not (observer and observer.is_fp8))


def _visible_roundings(epilogue: Epilogue, observers: Sequence[Observer], outputs: Sequence[DType]) -> set[int]:
    seen_by: list[set[Observer]] = [set() for _ in epilogue.nodes]
    for result, observer in zip(epilogue.results, observers, strict=True):
        seen_by[result].add(observer)
    # A value that is stored is rounded for its other users too, so that what is saved agrees with what followed it.
    stored = zip(epilogue.results, outputs, strict=True)
    visible = {
        i for i, dtype in stored if (epilogue.nodes[i].op, epilogue.nodes[i].literal) == ("rounding", dtype.value)
    }
    for index, node in reversed(list(enumerate(epilogue.nodes))):
        passed_on = seen_by[index]
        if node.op == "rounding" and any(_can_see(observer, DType(node.literal)) for observer in passed_on):
            visible.add(index)
        if _is_discontinuous(node) or EXACT in passed_on:
            passed_on = {EXACT}
        elif index in visible:
            passed_on = {DType(node.literal)}
        elif node.op == "cast":
            passed_on = {node.dtype}
        for arg in node.args:
            seen_by[arg] |= passed_on
    return visible


def keep_visible(epilogue: Epilogue, observers: Sequence[Observer], outputs: Sequence[DType]) -> Epilogue:
    """Turns each `rounding` node into a cast, or drops it. Each result has an observer and an output type."""
    visible, builder, values = _visible_roundings(epilogue, observers, outputs), Builder(), list[int]()
    for index, node in enumerate(epilogue.nodes):
        args = tuple(values[arg] for arg in node.args)
        if node.op == "rounding":
            values.append(builder.cast(args[0], DType(node.literal)) if index in visible else args[0])
        elif node.op == "cast":
            values.append(builder.cast(args[0], node.dtype))
        else:
            values.append(builder.add(replace(node, args=args)))
    results = zip(epilogue.results, outputs, strict=True)
    return builder.finish([builder.for_output(values[result], dtype) for result, dtype in results])
