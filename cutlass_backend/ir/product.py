"""The multiplication in a fused GEMM: its types, and how many pairs of operands it has."""

import enum
from dataclasses import dataclass, replace

from cutlass_backend.ir.dtypes import DType

MAX_PARTS = 3  # as kMaxParts in abi.h has it


class Form(enum.Enum):
    """How the parts relate. Each part is one `a @ b`, and all have the same batch and M."""

    SINGLE = "kSingle"
    GATED = "kGated"  # two parts of one size, with one `a`; the epilogue reads both products
    SUMMED = "kSummed"  # the products are added; K may differ
    SIBLINGS = "kSiblings"  # one `a`; each part has its own N, inputs and outputs, and all have the same epilogue


@dataclass(frozen=True)
class Product:
    """Operands of fp32 are multiplied as TF32. Of two with different sizes, the narrower is cast to the other."""

    a: DType
    b: DType
    form: Form = Form.SINGLE
    parts: int = 1
    fast_accumulation: bool = False  # FP8 only: sums stay in the tensor cores' 22 bits

    def __str__(self) -> str:
        return self.a.value if self.a is self.b else f"{self.a.value}x{self.b.value}"

    @property
    def operands(self) -> int:
        """They come as a, b, a, b, ...: a shared `a` is given each time."""
        return 2 * self.parts

    @property
    def is_mixed(self) -> bool:
        return self.a.size != self.b.size

    @property
    def multiplied(self) -> DType:
        """The type in which the tensor cores take the operands."""
        return self.b if self.b.size > self.a.size else self.a

    @property
    def accumulator(self) -> DType:
        return DType.I32 if self.multiplied is DType.I8 else self.multiplied.wide

    @property
    def unfused(self) -> DType:
        """The type in which a library leaves the product."""
        return self.accumulator if self.multiplied.size == 1 else self.multiplied

    @property
    def accumulators(self) -> int:
        """How many products an epilogue reads."""
        return 2 if self.form is Form.GATED else 1

    @property
    def single(self) -> "Product":
        return replace(self, form=Form.SINGLE, parts=1)
