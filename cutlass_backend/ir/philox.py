"""Inductor's uniform random numbers, as its Triton kernels draw them. philox.cuh draws the same.

The number at an offset is the first word of Philox4x32-10 (Salmon and others, 2011), whose key is the seed and whose
counter is the offset.
"""

import bisect
import struct

import torch
from torch import Tensor

_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_WORD = 2**32 - 1
_SCALE = 4.6566127342e-10  # the largest for which 2^31 - 1 stays below 1
_BLOCK = 2**22  # numbers that are drawn at a time, to bound the memory


def _first_word(seed: Tensor, offsets: Tensor) -> Tensor:
    """Words are held in int64. A product may wrap around, and still has the right bits."""
    c0, (c1, c2, c3) = offsets & _WORD, [torch.zeros_like(seed)] * 3
    k0, k1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(_ROUNDS):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = ((second >> 32) ^ c1 ^ k0) & _WORD, second, ((first >> 32) ^ c3 ^ k1) & _WORD, first
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0


def uniform(seed: Tensor, count: int) -> Tensor:
    """The first `count` numbers for a seed, which is a 0-d int64. Each is an fp32 in [0, 1)."""
    numbers = torch.empty(count, dtype=torch.float32, device=seed.device)
    for start in range(0, count, _BLOCK):
        word = _first_word(seed, torch.arange(start, min(start + _BLOCK, count), device=seed.device))
        numbers[start : start + _BLOCK] = torch.minimum(word, _WORD - word).float() * _SCALE
    return numbers


def _rounded(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def dropped_words(threshold: float) -> int:
    """How many words at either end of their range give a number that is not above the threshold."""
    limit = _rounded(min(max(threshold, -1), 1))
    return bisect.bisect_right(range(2**31), limit, key=lambda word: _rounded(_rounded(word) * _rounded(_SCALE)))
