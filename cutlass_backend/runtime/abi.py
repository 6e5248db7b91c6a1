"""Packs the structs of templates/include/cutlass_backend/abi.h."""

import struct
from dataclasses import replace

from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import Geometry
from cutlass_backend.ir.product import MAX_PARTS
from cutlass_backend.kernels.spec import TileOrder


def call_fields(geometry: Geometry, order: TileOrder, sm_count: int) -> list[tuple[str, int]]:
    """The numbers of a Call in their order, each after its type's code for `struct`."""
    sizes, views = geometry.whole or geometry.sizes, geometry.views
    extents = (*geometry.extents, *[0] * (MAX_PARTS - len(geometry.extents)))
    work = (sizes.batch, sizes.m, sizes.n, sizes.k, order.swizzle, order.along_n, order.splits, *extents)
    fields = [("i", number) for number in (*work, sm_count, len(views))]
    for view in views:
        fields += [("q", number) for number in (*view.batch, *view.row, *view.column)]
        fields += [("i", view.rows), ("i", view.columns)]
    return fields


def pack_call(geometry: Geometry, order: TileOrder, sm_count: int) -> bytes:
    codes, numbers = zip(*call_fields(geometry, order, sm_count), strict=True)
    return struct.pack("".join(codes), *numbers)


def data_struct(fusion: Fusion) -> struct.Struct:
    """Packs the stream and the workspace, then an address or a value for each tensor."""
    inputs = "".join(("d" if read.dtype.is_float else "q") if read.by_value else "Q" for read in fusion.inputs)
    return struct.Struct("QQ" + "Q" * fusion.product.tensor_count + inputs + "Q" * len(fusion.outputs))


def transposed_order(fusion: Fusion) -> list[int]:
    """For each argument of a kernel that computes the transposed GEMM, its position in the caller's list."""
    positions = fusion.positions
    return replace(positions, parts=tuple(part.exchanged for part in positions.parts)).flat()
