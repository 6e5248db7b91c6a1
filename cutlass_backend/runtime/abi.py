"""Packs the structs of templates/include/cutlass_backend/abi.h."""

import struct
from collections.abc import Sequence

from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import Sizes, View
from cutlass_backend.kernels.spec import Walk


def pack_call(sizes: Sizes, views: Sequence[View], walk: Walk, sm_count: int) -> bytes:
    work = (sizes.batch, sizes.m, sizes.n, sizes.k, walk.swizzle, walk.along_n)
    axes = [number for view in views for axis in (view.batch, view.row, view.column) for number in axis]
    return struct.pack(f"8i{len(axes)}q", *work, sm_count, len(views), *axes)


def data_struct(fusion: Fusion) -> struct.Struct:
    """Packs the stream, then an address or a value for each tensor."""
    inputs = "".join(("d" if read.dtype.is_float else "q") if read.by_value else "Q" for read in fusion.inputs)
    return struct.Struct("QQQ" + inputs + "Q" * len(fusion.outputs))
