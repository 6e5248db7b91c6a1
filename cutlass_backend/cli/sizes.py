"""A GEMM's sizes as they are typed, where a comma or a space may separate two sizes or the thousands of one."""

import argparse
import re

from cutlass_backend.options import THOUSANDS, are_powers_of_two

_SIGN = r"[x\u00d7*]"


def _readings(text: str) -> list[tuple[int, ...]]:
    """All that the text can mean. The last reading has the most sizes."""
    splits = (
        re.split(rf"\s*{_SIGN}\s*|,?\s+", text),  # commas separate thousands
        [re.sub(r"\s", ",", part) for part in re.split(rf"\s*(?:{_SIGN}|,)\s*", text)],  # spaces do
        re.split(rf"\s*(?:{_SIGN}|,)\s*|\s+", text),  # neither does
    )
    never_sizes = set(re.findall(r"(?<=\d[,\s])0\d\d(?!\d)", text))  # such as the 096 of 4,096
    readings = set()
    for split in splits:
        parts = [part.replace(",", "") if re.fullmatch(THOUSANDS, part) else part for part in split]
        are_sizes = all(re.fullmatch(r"0*[1-9]\d{0,8}", part, re.ASCII) and part not in never_sizes for part in parts)
        if are_sizes and len(parts) in (3, 4):
            readings.add(tuple(map(int, parts)))
    return sorted(readings, key=lambda sizes: (len(sizes), sizes))


def _mixes_separators_freely(text: str) -> bool:
    """As `2x512 * 256,128` does, where the comma is only one more kind of separator."""
    return len(set(re.findall(_SIGN, text))) > 1 and are_powers_of_two(re.findall(r"\d+", text))


def parse_sizes(text: str) -> tuple[int, ...]:
    """MxNxK or BxMxNxK, as (M, N, K) or (batch, M, N, K)."""
    plain = re.sub(r"(?<=\d)_(?=\d{3}(?!\d))", "", text.strip().lower())
    if not (readings := _readings(plain)):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK or BxMxNxK, with sizes from 1 to 999999999")
    if len(readings) > 1 and not _mixes_separators_freely(plain):
        choices = " or ".join("x".join(map(str, sizes)) for sizes in readings)
        raise argparse.ArgumentTypeError(f"{text!r} could mean {choices}; write it without a thousands separator")
    return readings[-1]
