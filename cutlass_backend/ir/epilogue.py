"""An epilogue: a DAG that computes one element of each output from one element of the product and of each input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cutlass_backend.compat import unset_fake_temporarily
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.ops import OPS, Typing

MAX_OPS = 128
MAX_INPUTS = 16
MAX_OUTPUTS = 6

Number = bool | int | float


@dataclass(frozen=True)
class Node:
    """A row of the op table, one of `acc`, `input`, `constant` and `cast`, or a node of heads.py.

    A node whose type is a narrow float holds an fp32 that is exactly representable in that type. While an
    epilogue is being built it may also have `rounding` nodes, which rounding.py then resolves.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()  # earlier nodes
    literal: str = ""  # an index, or a constant's value: as text, -0.0 differs from 0.0 and NaN equals NaN

    @property
    def name(self) -> str:
        """Of an accumulator or an input, in formulas and in generated code."""
        return f"in{self.literal}" if self.op == "input" else "acc" + self.literal.replace("0", "")

    @property
    def number(self) -> Number:
        return float(self.literal) if self.op == "constant" and self.dtype.is_float else int(self.literal)


@dataclass(frozen=True)
class Epilogue:
    nodes: tuple[Node, ...]
    results: tuple[int, ...]  # each is rounded to its output's type as it is stored

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes if node.op in OPS]

    def __str__(self) -> str:
        """A formula, such as `t0 = add(acc, in0); mul(t0, sigmoid(t0))`."""
        uses = Counter([arg for node in self.nodes for arg in node.args] + list(self.results))
        texts: list[str] = []
        steps: list[str] = []
        for index, node in enumerate(self.nodes):
            if node.op == "constant":
                text = f"{node.number:.6g}"
            elif node.op in ("acc", "input"):
                text = node.name
            else:
                text = node.dtype.value if node.op == "cast" else node.op + f"[{node.literal}]" * bool(node.literal)
                text += f"({', '.join(texts[arg] for arg in node.args)})" * bool(node.args)
                if uses[index] > 1:
                    steps.append(f"t{len(steps)} = {text}")
                    text = f"t{len(steps) - 1}"
            texts.append(text)
        return "; ".join([*steps, ", ".join(texts[result] for result in self.results)])


class Builder:
    """Collects nodes, each distinct one once. A value is a node's index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}
        self._on_product: set[int] = set()

    def add(self, node: Node) -> int:
        if node.op in ("add", "mul"):  # `bias + acc` and `acc + bias` then share their kernels
            node = replace(node, args=tuple(sorted(node.args, key=lambda arg: arg not in self._on_product)))
        if node not in self._indices:
            if node.op == "acc" or self._on_product.intersection(node.args):
                self._on_product.add(len(self.nodes))
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def include(self, epilogue: Epilogue, inputs: Sequence[int]) -> list[int]:
        """Adds an epilogue whose inputs have these positions here, and returns its results."""
        values: list[int] = []
        for node in epilogue.nodes:
            literal = str(inputs[int(node.number)]) if node.op == "input" else node.literal
            values.append(self.add(replace(node, args=tuple(values[arg] for arg in node.args), literal=literal)))
        return [values[result] for result in epilogue.results]

    def accumulator(self, dtype: DType = DType.F32, index: int = 0) -> int:
        return self.add(Node("acc", dtype, literal=str(index)))

    def input(self, index: int, dtype: DType) -> int:
        return self.add(Node("input", dtype, literal=str(index)))

    def constant(self, value: Number, dtype: DType = DType.F32) -> int:
        try:
            with unset_fake_temporarily():
                stored = torch.tensor(value, dtype=dtype.native, device="cpu").item()
        except (RuntimeError, OverflowError, ValueError):
            raise UnsupportedError(f"the constant {value} does not fit in {dtype.native}") from None
        return self.add(Node("constant", dtype, literal=repr(stored if dtype.is_float else int(stored))))

    def cast(self, value: int, dtype: DType) -> int:
        node = self.nodes[value]
        if dtype in (node.dtype, node.dtype.wide):
            return value
        if node.op == "constant":
            return self.constant(node.number, dtype)
        return self.add(Node("cast", dtype, (value,)))

    def rounding(self, value: int, dtype: DType) -> int:
        """Marks a place where eager rounds `value` to `dtype`, and where we need to only if it would show."""
        node = self.nodes[value]
        if not dtype.is_narrow or node.dtype is dtype or node.op == "constant":
            return value
        return self.add(Node("rounding", DType.F32, (value,), dtype.value))

    def apply(self, name: str, *args: int, dtype: DType = DType.F32) -> int:
        """Applies a table op to operands that eager would promote to `dtype`."""
        op = OPS[name]
        if op.typing is Typing.LOGICAL:
            dtype = DType.BOOL
        if (op.real if dtype.is_float else op.integer) is None or len(args) != op.arity:
            raise UnsupportedError(f"{name} is not supported for {dtype.native}")
        types = [dtype if op.jumps else dtype.wide] * op.arity
        if op.typing is Typing.SELECT:
            types[0] = DType.BOOL
        result = {Typing.COMPARE: DType.BOOL, Typing.STORED: dtype}.get(op.typing, dtype.wide)
        return self.add(Node(name, result, tuple(map(self.cast, args, types))))

    def for_output(self, value: int, dtype: DType) -> int:
        """`value`, ready to be stored as `dtype`. The store itself does the last rounding."""
        value = self.cast(value, dtype)
        node = self.nodes[value]
        if node.op == "cast" and dtype.is_narrow and self.nodes[node.args[0]].dtype.is_float:
            return node.args[0]
        return value

    def finish(self, results: Sequence[int]) -> Epilogue:
        """The epilogue that computes `results`, with nothing else in it. Its leaves come first, in a fixed order."""
        live = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].args)
        leaves = sorted((i for i in live if not self.nodes[i].args), key=lambda i: repr(self.nodes[i]))
        renamed = {old: new for new, old in enumerate(leaves + sorted(live.difference(leaves)))}
        kept = (self.nodes[index] for index in renamed)
        nodes = tuple(replace(node, args=tuple(renamed[arg] for arg in node.args)) for node in kept)
        return Epilogue(nodes, tuple(renamed[result] for result in results))
