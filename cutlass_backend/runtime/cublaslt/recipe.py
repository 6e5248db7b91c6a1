"""A fusion in cuBLASLt's terms: `activation(alpha * scales * (a @ b) + bias + beta * c)`, if it has that form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Node
from cutlass_backend.ir.fusion import Fusion, Input

_ACTIVATIONS = {"relu": "RELU", "gelu_tanh": "GELU"}  # its GELU is the tanh form
_MAX_NODES = 20


@dataclass(frozen=True)
class Term:
    """The product or an input, times a constant."""

    input: int | None  # None for the product
    factor: float = 1
    scales: tuple[int, ...] = ()  # inputs of one fp32 each, by which an FP8 product is multiplied


@dataclass(frozen=True)
class Recipe:
    product: Term
    addends: tuple[Term, ...]
    activation: str | None


def _terms(fusion: Fusion, node: Node) -> list[Term]:
    args: Sequence[Node] = [fusion.epilogue.nodes[arg] for arg in node.args]
    if node.op in ("acc", "input"):
        return [Term(int(node.number) if node.op == "input" else None)]
    if node.op == "cast" and node.dtype is fusion.product.accumulator:
        return _terms(fusion, args[0])
    if node.op in ("add", "sub"):
        sign = 1 if node.op == "add" else -1
        return _terms(fusion, args[0]) + [replace(t, factor=sign * t.factor) for t in _terms(fusion, args[1])]
    for value, by in (args, args[::-1]) if node.op == "mul" else ():
        if by.op == "constant" and by.number:  # cuBLASLt skips what it multiplies by 0, and so would lose a NaN
            return [replace(term, factor=term.factor * by.number) for term in _terms(fusion, value)]
        if scales := _scales(fusion, by):
            return [replace(term, scales=term.scales + scales) for term in _terms(fusion, value)]
    raise UnsupportedError(f"its epilogues cannot compute {fusion.epilogue}")


def _scales(fusion: Fusion, node: Node) -> tuple[int, ...]:
    """The inputs of which the node is the product, if they are all tensor-wise scales."""
    if node.op == "mul":
        left, right = (_scales(fusion, fusion.epilogue.nodes[arg]) for arg in node.args)
        return left + right if left and right else ()
    is_scale = node.op == "input" and fusion.inputs[int(node.number)] == Input(DType.F32) and fusion.product.a.is_fp8
    return (int(node.number),) if is_scale else ()


def recipe_for(fusion: Fusion) -> Recipe:
    """Raises UnsupportedError unless cuBLASLt's own epilogues compute the whole fusion."""
    product, (output, *others), epilogue = fusion.product, fusion.outputs, fusion.epilogue
    if product.parts > 1 or others or output.reduction:
        raise UnsupportedError("it computes one product with one output")
    if not fusion.is_direct:
        raise UnsupportedError("it takes no groups, indices or block scales")
    fp8 = product.a.is_fp8 and product.b.is_fp8
    results = (DType.BF16, DType.F16, DType.F32) if fp8 else (product.unfused, product.accumulator)
    if not (fp8 or product.a is product.b) or output.dtype not in results:
        raise UnsupportedError(f"it cannot multiply {product} into {output.dtype.value}")
    if len(epilogue.nodes) > _MAX_NODES:
        raise UnsupportedError("the epilogue is longer than any of its own")
    last = epilogue.nodes[epilogue.results[0]]
    activation = _ACTIVATIONS.get(last.op) if product.a.is_float else None
    terms = _terms(fusion, epilogue.nodes[last.args[0]] if activation else last)
    products, addends = [t for t in terms if t.input is None], tuple(t for t in terms if t.input is not None)
    reads = [fusion.inputs[term.input] for term in addends if term.input is not None]
    if (
        len(products) != 1
        or len(products[0].scales) > 2
        or any(term.scales for term in addends)
        or any(read.by_value or read.dtype is not output.dtype for read in reads)
    ):
        raise UnsupportedError(f"its epilogues cannot compute {epilogue}")
    return Recipe(products[0], addends, activation)
