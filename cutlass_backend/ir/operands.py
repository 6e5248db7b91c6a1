"""The tensors of a product by name, and their order in a call.

The containers are generic: they hold tensors, graph nodes, layouts, types, or positions in a call's flat list.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Role(enum.Enum):
    """What a tensor is to its operand. The value is its field in `Operand`."""

    DATA = "data"
    SCALES = "scales"
    ROW_INDEX = "row_index"
    K_INDEX = "k_index"
    OFFSETS = "offsets"
    NORM = "norm"
    ADAPTER = "adapter"


class Slot(NamedTuple):
    side: Literal["a", "b"]
    role: Role


# The order of one part's tensors in a call. A slot that a product does not use takes no place.
# codegen/slots.py tells C++ about it.
SLOTS = (
    Slot("a", Role.DATA),
    Slot("b", Role.DATA),
    Slot("a", Role.SCALES),
    Slot("b", Role.SCALES),
    Slot("a", Role.ROW_INDEX),
    Slot("b", Role.ROW_INDEX),
    Slot("a", Role.K_INDEX),
    Slot("b", Role.K_INDEX),
    Slot("a", Role.OFFSETS),
    Slot("a", Role.NORM),
    Slot("b", Role.NORM),
    Slot("a", Role.ADAPTER),
    Slot("b", Role.ADAPTER),
)


@dataclass(frozen=True)
class Operand(Generic[T]):
    """One side of a multiplication: its data, times its scales, at the places that its indices select.

    In a grouped product, `a` also has the offsets at which the groups end. A normalised operand has the tensor that
    `Norm` describes. An adapter is a matrix of a few more terms, which lies as the data does.
    """

    data: T
    scales: T | None = None
    row_index: T | None = None
    k_index: T | None = None
    offsets: T | None = None
    norm: T | None = None
    adapter: T | None = None

    def by_role(self) -> dict[Role, T]:
        """The roles that it has. It always has data."""
        values = {role: getattr(self, role.value) for role in Role}
        return {role: value for role, value in values.items() if role is Role.DATA or value is not None}

    def map(self, function: Callable[[T], U]) -> "Operand[U]":
        return Operand(**{role.value: function(value) for role, value in self.by_role().items()})


@dataclass(frozen=True)
class Part(Generic[T]):
    """One `a @ b`."""

    a: Operand[T]
    b: Operand[T]

    @staticmethod
    def of(a: U, b: U) -> "Part[U]":
        """A part whose operands have only data."""
        return Part(Operand(a), Operand(b))

    @staticmethod
    def from_slots(values: Iterable[tuple[Slot, U]]) -> "Part[U]":
        sides: dict[str, dict[str, U]] = {"a": {}, "b": {}}
        for slot, value in values:
            sides[slot.side][slot.role.value] = value
        return Part(Operand(**sides["a"]), Operand(**sides["b"]))

    def by_slot(self) -> dict[Slot, T]:
        """The slots that it fills, in a call's order."""
        sides = {"a": self.a.by_role(), "b": self.b.by_role()}
        return {slot: sides[slot.side][slot.role] for slot in SLOTS if slot.role in sides[slot.side]}

    def map(self, function: Callable[[T], U]) -> "Part[U]":
        return Part(self.a.map(function), self.b.map(function))

    @property
    def exchanged(self) -> "Part[T]":
        """With `b` first, as the transposed GEMM has it."""
        return Part(self.b, self.a)


def flatten(parts: Iterable[Part[U]]) -> list[U]:
    """The parts' tensors in a call's order. `Product.group` is the inverse."""
    return [value for part in parts for value in part.by_slot().values()]


@dataclass(frozen=True)
class Arguments(Generic[T]):
    """A call's arguments by name. Parts that share their `a` each list it. `Fusion.arguments` makes one."""

    parts: tuple[Part[T], ...]
    inputs: tuple[T, ...] = ()
    outputs: tuple[T, ...] = ()

    def flat(self) -> list[T]:
        return [*flatten(self.parts), *self.inputs, *self.outputs]
