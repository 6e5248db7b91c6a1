"""The kernel of settle.py, with one program for each row."""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(2048)


@triton.jit
def _logarithms(codes: tl.tensor, is_inside: tl.tensor, offset: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    values = tl.load(codes, is_inside, other=0).to(tl.float32)
    logits = tl.where(values < -1, values * (-1 / SHIFT), values * SHIFT)
    return tl.where(values < 0, logits - offset, tl.log(values))


@triton.jit
def settle(
    codes: tl.tensor,
    totals: tl.tensor,
    offsets: tl.tensor,
    pitch: tl.tensor,
    step: tl.tensor,
    total_stride: tl.tensor,
    offset_stride: tl.tensor,
    width: tl.tensor,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    codes, totals, offsets = codes + row * pitch, totals + row * total_stride, offsets + row * offset_stride
    if tl.load(totals) > LIMIT:
        offset, largest = tl.load(offsets), tl.full([_BLOCK], float("-inf"), tl.float32)
        for start in range(0, width, _BLOCK):
            columns = (start + tl.arange(0, _BLOCK)).to(tl.int64)
            largest = tl.maximum(largest, _logarithms(codes + columns * step, columns < width, offset, SHIFT))
        shift, sums = tl.max(largest), tl.zeros([_BLOCK], tl.float32)
        for start in range(0, width, _BLOCK):
            columns = (start + tl.arange(0, _BLOCK)).to(tl.int64)
            values = tl.exp(_logarithms(codes + columns * step, columns < width, offset, SHIFT) - shift)
            tl.store(codes + columns * step, values.to(tl.bfloat16), columns < width)
            sums += values
        tl.store(totals, tl.sum(sums))
        tl.store(offsets, offset + shift)
