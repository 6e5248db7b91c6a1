"""What a graph in Inductor's cache was made from, which says whether it may be used again.

The pass's key is fixed before the pass runs, so it cannot say how tuning went or what our cache held. Each graph
carries a receipt for that, and one whose receipt does not hold is compiled again.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from cutlass_backend import serial
from cutlass_backend.compat import counters
from cutlass_backend.errors import ToolchainError, warn_once
from cutlass_backend.jit import artifacts, toolchain
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.options import Options

# Inductor stores with each graph the names of the counters that moved while it was compiled. A receipt is such a name.
_COUNTER = "cutlass_backend receipt v1 "


@dataclass(frozen=True)
class _Entry:
    kind: Kind
    key: str
    content: str | None  # see `_content`


@dataclass(frozen=True)
class _Receipt:
    entries: tuple[_Entry, ...]
    provisional: bool  # whether a decision that was not there could have changed the graph
    circumstances: str | None  # of a provisional graph; see `_circumstances`
    undecided: str | None  # the reason to warn with, if a GEMM stayed with Inductor for want of a decision


def can_tune(options: Options) -> bool:
    try:
        toolchain.check_present(options)
    except ToolchainError:
        return False
    root = Cache(options.cache_dir).root
    return not options.frozen and os.access(next(filter(os.path.exists, [root, *root.parents])), os.W_OK)


def _circumstances(options: Options) -> str | None:
    """While this stays the same, a GEMM that had no decision cannot get one. None if tuning could give it one now."""
    if can_tune(options):
        return None
    cache = Cache(options.cache_dir)
    return serial.digest(options.frozen, [cache.keys(kind) for kind in (Kind.DECISION, Kind.FIRST_CALL, Kind.BINARY)])


def _content(cache: Cache, kind: Kind, key: str) -> str | None:
    """None if the entry is missing. Only a decision can differ under one key, as when it is tuned again or imported."""
    payload = cache.read(kind, key)
    return None if payload is None else serial.digest(payload.hex()) if kind is Kind.DECISION else ""


def _record_artifact(receipt: _Receipt, cache: Cache) -> None:
    entries = [(entry.kind, entry.key) for entry in receipt.entries]
    notes = [(note, key) for kind, key in entries if kind is Kind.BINARY for note in (Kind.BUILD, Kind.KERNEL)]
    artifacts.record(cache, entries + notes)


def issue(used: Iterable[tuple[Kind, str]], options: Options, provisional: bool, undecided: str | None) -> None:
    """Attaches a receipt to the graph that is being compiled, and has its entries saved with torch's artifacts."""
    cache = Cache(options.cache_dir)
    entries = [_Entry(kind, key, _content(cache, kind, key)) for kind, key in dict.fromkeys(used)]
    stored = tuple(entry for entry in entries if entry.content is not None)
    receipt = _Receipt(stored, provisional, _circumstances(options) if provisional else None, undecided)
    counters["inductor"][_COUNTER + serial.dumps(receipt).decode()] += 1
    _record_artifact(receipt, cache)


def _holds(receipt: _Receipt, options: Options) -> bool:
    if receipt.provisional and not (receipt.circumstances and receipt.circumstances == _circumstances(options)):
        return False
    cache = Cache(options.cache_dir)
    return all(_content(cache, entry.kind, entry.key) == entry.content for entry in receipt.entries)


def accept(counted: Iterable[str], options: Options) -> bool:
    """Whether a cached graph with these counters may be used. If so, it warns and is saved as a compiled one is."""
    texts = [name.removeprefix(_COUNTER) for name in counted if name.startswith(_COUNTER)]
    receipts = [serial.loads(_Receipt, text.encode()) for text in texts]
    if not all(_holds(receipt, options) for receipt in receipts):
        return False
    for receipt in receipts:
        _record_artifact(receipt, Cache(options.cache_dir))
        if receipt.undecided:
            warn_once(f"GEMMs that have no stored kernel run on Inductor: {receipt.undecided}", topic="still undecided")
    return True
