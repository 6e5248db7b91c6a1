"""The element types of operands, and of what an epilogue reads, computes and writes."""

import enum
import functools

import torch

from cutlass_backend.errors import UnsupportedError


class DType(enum.Enum):
    """The value is the type's name in generated code."""

    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    # Only weights have these: in tiles, and in rows. See int4.py.
    I4 = "i4"
    U4 = "u4"
    # Only cuBLASLt takes these.
    F64 = "f64"
    C64 = "c64"
    C128 = "c128"

    @staticmethod
    def of(dtype: torch.dtype, any_library: bool = False) -> "DType":
        if dtype not in _FROM_TORCH or not (any_library or _FROM_TORCH[dtype].in_kernels):
            raise UnsupportedError(f"{dtype} is not supported")
        return _FROM_TORCH[dtype]

    @property
    def native(self) -> torch.dtype:
        return _TO_TORCH[self]

    @functools.cached_property
    def bits(self) -> int:
        return 4 if self.is_int4 else 8 * self.native.itemsize

    def bytes_for(self, elements: int) -> int:
        """How many bytes hold this many elements."""
        return (elements * self.bits + 7) // 8

    def elements_in(self, size: int) -> int:
        """How many elements fit in `size` bytes."""
        return size * 8 // self.bits

    @property
    def is_float(self) -> bool:
        return self.native.is_floating_point

    @property
    def is_int4(self) -> bool:
        return self in (DType.I4, DType.U4)

    @property
    def is_half(self) -> bool:
        return self in (DType.BF16, DType.F16)

    @property
    def is_fp8(self) -> bool:
        return self in (DType.E4M3, DType.E5M2)

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float with fewer bits than fp32."""
        return self.is_float and self.bits < 32

    @property
    def in_kernels(self) -> bool:
        return self not in (DType.F64, DType.C64, DType.C128)

    @property
    def wide(self) -> "DType":
        """The type in which values of this one are computed."""
        return DType.F32 if self.is_narrow else self


_TO_TORCH = {
    DType.BF16: torch.bfloat16,
    DType.F16: torch.float16,
    DType.F32: torch.float32,
    DType.E4M3: torch.float8_e4m3fn,
    DType.E5M2: torch.float8_e5m2,
    DType.BOOL: torch.bool,
    DType.U8: torch.uint8,
    DType.I8: torch.int8,
    DType.I16: torch.int16,
    DType.I32: torch.int32,
    DType.I64: torch.int64,
    DType.I4: torch.int32,
    DType.U4: torch.uint8,
    DType.F64: torch.float64,
    DType.C64: torch.complex64,
    DType.C128: torch.complex128,
}
_FROM_TORCH = {native: dtype for dtype, native in _TO_TORCH.items() if not dtype.is_int4}
