"""Gives siblings one epilogue where only some of them have heads: Q and K have a rotary embedding, and V has none.

The common epilogue computes both results, and a flag among each sibling's inputs picks one.
"""

from collections.abc import Sequence
from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView, base_of, flag
from cutlass_backend.inductor.graph.region import Region
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import MAX_INPUTS, Builder
from cutlass_backend.ir.fusion import Fusion, Input


def _positions(plain: Fusion, full: Fusion) -> list[int]:
    """Where the plain fusion's inputs go among the other's. Those that remain must fit a product of any width."""
    free, positions = dict(enumerate(full.inputs)), []
    for read in plain.inputs:
        positions.append(next((index for index in free if free[index] == read), -1))
        free.pop(positions[-1], None)
    fit = all(read.period or not read.axes[2] for read in free.values())
    if -1 in positions or not fit or plain.outputs != full.outputs or len(full.inputs) == MAX_INPUTS:
        raise UnsupportedError("their inputs or outputs differ")
    return positions


def with_one_fusion(regions: Sequence[Region]) -> list[Region]:
    """Raises UnsupportedError unless they have one fusion with heads, and at most one without."""
    with_heads = {region.fusion: region for region in regions if region.fusion.has_heads}
    without = {region.fusion for region in regions if not region.fusion.has_heads}
    if len(with_heads) != 1 or len(without) > 1:
        raise UnsupportedError("their epilogues differ")
    if not without:
        return list(regions)
    ((full, lender),), (plain,) = with_heads.items(), without
    builder, positions, count = Builder(), _positions(plain, full), len(full.inputs)
    choice = builder.input(count, DType.BOOL)
    both = builder.include(full.epilogue, range(count)), builder.include(plain.epilogue, positions)
    results = [
        builder.apply("where", choice, first, second, dtype=output.dtype)
        for first, second, output in zip(*both, full.outputs, strict=True)
    ]
    fusion = replace(full, inputs=(*full.inputs, Input(DType.BOOL)), epilogue=builder.finish(results))
    source = base_of((*lender.group.tensors, *lender.inputs)[-1])  # a table, if any, so that all layers share the flags

    def flag_for(has_heads: bool) -> Argument:
        return PendingView(source, ((flag, (has_heads,)),))

    def inputs(region: Region) -> tuple[Argument, ...]:
        has_heads = region.fusion.has_heads
        own = dict(zip(range(count) if has_heads else positions, region.inputs, strict=True))
        return (*(own.get(i, lent) for i, lent in enumerate(lender.inputs)), flag_for(has_heads))

    return [replace(region, fusion=fusion, inputs=inputs(region)) for region in regions]
