"""The multiplication in a fused GEMM: its operands' types, and how its parts relate."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.int4 import Nibbles
from cutlass_backend.ir.operands import Operand, Part, Role, Slot

T = TypeVar("T")

MAX_PARTS = 3
MAX_PART_TENSORS = 12  # of all parts together
MAX_TENSORS = 30  # with the epilogue's. They fill the 4 KB of a kernel's parameters.
MAX_NORM_ROWS = 64  # every block of a kernel measures all of them


class Form(enum.Enum):
    """How the parts relate. Each part is one `a @ b`, and all have the same batch and M.

    Code that handles a form asks for the properties below, and not which form it is.
    """

    SINGLE = "kSingle"
    GATED = "kGated"  # as in SwiGLU
    SUMMED = "kSummed"  # as in the gradient of an input that several layers read
    SIBLINGS = "kSiblings"  # as Q, K and V are

    @property
    def shares_a(self) -> bool:
        """Whether several parts multiply the same `a`. They are then joined along N."""
        return _TRAITS[self].shares_a

    @property
    def accumulators(self) -> int:
        """How many products the epilogue reads. They have the same shape."""
        return _TRAITS[self].accumulators

    @property
    def sums_products(self) -> bool:
        """Whether the parts' products are added up. They are then joined along K, and each has its own K."""
        return _TRAITS[self].sums_products

    @property
    def separate_outputs(self) -> bool:
        """Whether each part has its own N, inputs and outputs. All parts then apply the same epilogue."""
        return _TRAITS[self].separate_outputs


class _Traits(NamedTuple):
    shares_a: bool = False
    accumulators: int = 1
    sums_products: bool = False
    separate_outputs: bool = False


_TRAITS = {
    Form.SINGLE: _Traits(),
    Form.GATED: _Traits(shares_a=True, accumulators=2),
    Form.SUMMED: _Traits(sums_products=True),
    Form.SIBLINGS: _Traits(shares_a=True, separate_outputs=True),
}


@dataclass(frozen=True)
class Scales:
    """One factor for each block of an operand's data. The factors lie as the blocks do; the last may be ragged."""

    dtype: DType
    block_rows: int  # along M for `a`, and along N for `b`
    block_k: int
    nibbles: Nibbles | None = None  # for int4 weights, whose scales come with zeros


@dataclass(frozen=True)
class Index:
    """A vector that selects from an operand, alike in every batch: along M for `a` and N for `b`, or along K.

    A negative element counts from the end. One that is out of range even so selects zeros.
    """

    dtype: DType


@dataclass(frozen=True)
class Norm:
    """An RMSNorm along K: `x * rsqrt(mean(x * x) + epsilon) * weights`, computed in fp32 and rounded to x's type.

    The operand's `norm` tensor has the weights. But if the norm is deferred, the data is `x * weights` already, and
    that tensor is an fp32 matrix with partial sums of `x * x` for each row. The row's factor then scales the product.
    """

    epsilon: float
    adds_one: bool = False  # to each weight, as Gemma's does
    is_deferred: bool = False


class Ragged(enum.Enum):
    """The axis that a grouped product's offsets cut into groups."""

    ROWS = "kRows"  # (M, K) times (groups, K, N) gives (M, N): each group of rows has a `b` of its own
    K = "kK"  # (M, K) times (K, N) gives (groups, M, N): each group of terms has a sum of its own


@dataclass(frozen=True)
class Groups:
    """Group i ends at offset i, an int32. Offsets are clamped so that they never fall, and never pass the axis's end.

    Rows past the last offset have a product of zero, whatever they hold. So has an empty group of terms.
    """

    ragged: Ragged
    count: int


@dataclass(frozen=True)
class Product:
    """Operands of fp32 are multiplied as TF32. Of two with different widths, the narrower is cast to the other."""

    a: DType
    b: DType
    form: Form = Form.SINGLE
    parts: int = 1
    fast_accumulation: bool = False  # FP8 only: sums stay in the tensor cores' 22 bits
    a_scales: Scales | None = None
    b_scales: Scales | None = None
    a_row_index: Index | None = None
    b_row_index: Index | None = None
    a_k_index: Index | None = None
    b_k_index: Index | None = None
    groups: Groups | None = None
    a_norm: Norm | None = None
    b_norm: Norm | None = None
    rank: int = 0  # of each part's adapter, as in LoRA: `a @ b + a.adapter @ b.adapter`

    def __str__(self) -> str:
        return self.a.value if self.a is self.b else f"{self.a.value}x{self.b.value}"

    @property
    def dtypes(self) -> Part[DType]:
        """The type of each tensor of a part."""

        def operand(data: DType, norm: Norm | None, *others: Scales | Index | None) -> Operand[DType]:
            plain = Operand(data, *(other.dtype if other else None for other in others))
            of_norm = (DType.F32 if norm.is_deferred else data) if norm else None
            return replace(plain, norm=of_norm, adapter=data if self.rank else None)

        a = operand(self.a, self.a_norm, self.a_scales, self.a_row_index, self.a_k_index)
        b = operand(self.b, self.b_norm, self.b_scales, self.b_row_index, self.b_k_index)
        return Part(replace(a, offsets=DType.I32 if self.groups else None), b)

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        """Those that each part fills, in a call's order."""
        return tuple(self.dtypes.by_slot())

    @property
    def roles(self) -> frozenset[Role]:
        return frozenset(slot.role for slot in self.slots)

    @property
    def index_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.slots if slot.role in (Role.ROW_INDEX, Role.K_INDEX))

    @property
    def ragged(self) -> Ragged | None:
        return self.groups.ragged if self.groups else None

    @property
    def norm(self) -> Norm | None:
        return self.a_norm or self.b_norm

    @property
    def normalises(self) -> bool:
        """Whether the kernel computes a whole norm."""
        return bool(self.norm and not self.norm.is_deferred)

    @property
    def has_only_data(self) -> bool:
        """Whether each operand is one tensor, as a library's GEMM takes it."""
        return self.roles == {Role.DATA}

    @property
    def is_dense(self) -> bool:
        """Whether it has no groups and no indices."""
        return self.roles <= {Role.DATA, Role.SCALES, Role.NORM, Role.ADAPTER}

    @property
    def tensor_count(self) -> int:
        """How many of a call's arguments belong to the parts."""
        return self.parts * len(self.slots)

    def group(self, flat: Sequence[T]) -> tuple[Part[T], ...]:
        """The parts, from a list in a call's order. Whatever follows them in the list is ignored."""
        width = len(self.slots)
        starts = range(0, self.tensor_count, width)
        return tuple(Part.from_slots(zip(self.slots, flat[start : start + width], strict=True)) for start in starts)

    @property
    def exchanged(self) -> "Product":
        """With `b` first, as the transposed GEMM has it."""
        scaled = replace(self, a=self.b, b=self.a, a_scales=self.b_scales, b_scales=self.a_scales)
        indexed = replace(scaled, a_row_index=self.b_row_index, b_row_index=self.a_row_index)
        indexed = replace(indexed, a_k_index=self.b_k_index, b_k_index=self.a_k_index)
        return replace(indexed, a_norm=self.b_norm, b_norm=self.a_norm)

    @property
    def is_mixed(self) -> bool:
        return self.a.bits != self.b.bits

    @property
    def joins_rows(self) -> bool:
        """Whether it is the transposed GEMM of a gate or siblings with narrow weights, and so shares `b` instead."""
        return self.form.shares_a and self.a.bits < self.b.bits

    @property
    def multiplied(self) -> DType:
        """The type in which the tensor cores take the operands."""
        return self.b if self.b.bits > self.a.bits else self.a

    @property
    def accumulator(self) -> DType:
        if self.multiplied is DType.I8:
            return DType.F32 if Role.SCALES in self.roles else DType.I32
        return self.multiplied.wide

    @property
    def unfused(self) -> DType:
        """The type in which a library leaves the product."""
        return self.accumulator if self.multiplied.bits <= 8 else self.multiplied

    @property
    def accumulators(self) -> int:
        return self.form.accumulators

    @property
    def single(self) -> "Product":
        """One of its parts alone."""
        return replace(self, form=Form.SINGLE, parts=1)
