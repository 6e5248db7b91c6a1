"""What happened to each GEMM that the backend has seen."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from torch._dynamo.utils import counters

from cutlass_backend import serial
from cutlass_backend.autotune.task import INDUCTOR, Trial
from cutlass_backend.errors import CacheError, FormatError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import Sizes
from cutlass_backend.jit.cache import Cache, Kind

FORMAT = 1

# Inductor stores with each graph the counters that moved while it was compiled, and moves them again on a cache hit.
# A counter that names a stored report therefore brings that report back on a warm start, when our pass does not run.
_COUNTER = "cutlass_backend report "

_seen: dict[str, "Report"] = {}


@dataclass(frozen=True)
class Entry:
    """One GEMM."""

    place: str  # the module that it belongs to, and the line of source
    op: str
    dtype: str
    sizes: Sizes | None
    expression: str | None  # the epilogue that was fused, or that would have been
    winner: str  # a kernel's name, "cublaslt" or "inductor"
    speedup: float | None = None  # of our best over Inductor's code, if they raced
    reason: str | None = None  # why it stays with Inductor
    variant: str | None = None
    trials: tuple[Trial, ...] = ()
    workloads: tuple[Workload, ...] = ()  # for `cutlass-backend precompile`

    @property
    def taken(self) -> bool:
        return self.winner != INDUCTOR

    @property
    def finalists(self) -> list[Trial]:
        """The best time of each contender in the final race at the first size, fastest first."""
        finals = [trial for trial in self.trials if trial.final]
        ranked = sorted((t for t in finals if t.sizes == finals[0].sizes), key=lambda trial: trial.microseconds or 0)
        best: dict[tuple[str, str], Trial] = {}
        for trial in ranked:
            best.setdefault((trial.contender, trial.variant), trial)
        return list(best.values())


@dataclass(frozen=True)
class Report(Sequence[Entry]):
    """A sequence of entries. Print it for a table."""

    entries: tuple[Entry, ...] = ()
    format: int = FORMAT

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def __len__(self) -> int:
        return len(self.entries)

    def to_json(self) -> str:
        return json.dumps(serial.plain(self), indent=1)

    def to_html(self) -> str:
        """One self-contained page."""
        from cutlass_backend.presentation import page

        return page(self)

    def __str__(self) -> str:
        from cutlass_backend.presentation import table

        return table(self)

    __repr__ = __str__


def read(path: Path) -> Report:
    """A report that was saved as JSON."""
    try:
        data = json.loads(path.read_bytes())
        if not (isinstance(data, dict) and {"entries", "format"} <= data.keys()):
            raise ValueError('it has no "entries" and "format"')
        if data["format"] != FORMAT:
            raise FormatError(f"{path} has format {data['format']!r}, and this version reads format {FORMAT}")
        saved: Report = serial.typed(Report, data)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has the unknown field {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{path} is not the output of `explain --json`: {cause}") from None
    return saved


def record(entries: Sequence[Entry], cache: Cache) -> None:
    """Adds one graph's entries."""
    graph = Report(tuple(entries))
    key = serial.digest(graph)
    name = f"{_COUNTER}{key} {cache.directory}"
    _seen[name] = graph
    counters["inductor"][name] += 1
    with contextlib.suppress(CacheError):  # the tuner has said so, if it mattered
        cache.store(Kind.REPORT, key, graph)


def report(clear: bool = False) -> Report:
    """Every GEMM that this process has compiled. With `clear`, the next report starts afresh."""
    names = [name for name in counters["inductor"] if name.startswith(_COUNTER)]
    for name in names:
        if name not in _seen:
            key, directory = name.removeprefix(_COUNTER).split(" ", 1)
            _seen[name] = Cache(Path(directory)).load(Kind.REPORT, key, Report) or Report()
    graphs = [_seen[name] for name in dict.fromkeys([*(name for name in _seen if name not in names), *names])]
    if clear:
        _seen.clear()
        for name in names:
            del counters["inductor"][name]
    return Report(tuple(entry for graph in graphs for entry in graph))
