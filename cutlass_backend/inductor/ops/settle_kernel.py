"""The kernel of settle.py, with one program for each row."""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(2048)


@triton.jit
def _log_of(codes, offset, SHIFT: tl.constexpr):
    values = codes.to(tl.float32)
    logits = tl.where(values < -1, values * (-1 / SHIFT), values * SHIFT)
    return tl.where(values < 0, logits - offset, tl.log(values))


@triton.jit
def settle_rows(
    codes,
    totals,
    offsets,
    targets,
    pitch,
    total_stride,
    offset_stride,
    target_stride,
    width,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    codes, totals, offsets = codes + row * pitch, totals + row * total_stride, offsets + row * offset_stride
    total, offset, target = tl.load(totals), tl.load(offsets), tl.load(targets + row * target_stride)
    is_inside = (target >= 0) & (target < width)
    picked = _log_of(tl.load(codes + target, is_inside, other=float("nan")), offset, SHIFT)
    tl.debug_barrier()  # every thread has read what the others are about to write
    if total > LIMIT:
        largest = tl.full([_BLOCK], float("-inf"), tl.float32)
        for start in range(0, width, _BLOCK):
            columns = start + tl.arange(0, _BLOCK)
            largest = tl.maximum(largest, _log_of(tl.load(codes + columns, columns < width, other=0), offset, SHIFT))
        shift, sums = tl.max(largest), tl.zeros([_BLOCK], tl.float32)
        for start in range(0, width, _BLOCK):
            columns = start + tl.arange(0, _BLOCK)
            values = tl.exp(_log_of(tl.load(codes + columns, columns < width, other=0), offset, SHIFT) - shift)
            tl.store(codes + columns, values.to(tl.bfloat16), columns < width)
            sums += values
        total, picked = tl.sum(sums), picked - shift
        tl.store(totals, total)
        tl.debug_barrier()
    tl.store(offsets, picked - tl.log(total))
    tl.store(codes + target, 0.0, is_inside)
