"""What happened to each GEMM that the backend has seen."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

from cutlass_backend import presentation, serial
from cutlass_backend.compat import counters
from cutlass_backend.errors import CacheError, FormatError
from cutlass_backend.jit import folders, progress
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.report_data import FORMAT, Entry, Graph, Origin, ReportData, Rewrite

# Inductor stores with each graph the counters that moved while it was compiled, and moves them again on a cache hit.
# A counter that names a stored report therefore brings that report back on a warm start, when our pass does not run.
_COUNTER = "cutlass_backend report "

# The JSON has this field for its readers. It follows from the trials, so it is not read back.
_ESTIMATE = "estimated_saving"

_seen: dict[str, "Report"] = {}


class Report(ReportData, Sequence[Entry]):
    """A sequence of entries. Print it for a table."""

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def __len__(self) -> int:
        return len(self.entries)

    def to_json(self) -> str:
        data = serial.plain(self)
        for written, (graph, entries) in zip(data["graphs"], self.by_graph(), strict=True):
            written[_ESTIMATE] = graph.saving(entries)
        return json.dumps(data | {_ESTIMATE: self.saving}, indent=1)

    def to_html(self) -> str:
        """One self-contained page."""
        return presentation.page(self)

    def __str__(self) -> str:
        return presentation.table(self)

    __repr__ = __str__


def joined(reports: Iterable[Report]) -> Report:
    """One report with the graphs of all."""
    parts = [part for each in reports for part in each.by_graph()]
    return Report(tuple(entry for _, entries in parts for entry in entries), graphs=tuple(graph for graph, _ in parts))


def read(path: Path) -> Report:
    """A report that was saved as JSON."""
    try:
        data = json.loads(path.read_bytes())
        if not (isinstance(data, dict) and {"entries", "format"} <= data.keys()):
            raise ValueError('it has no "entries" and "format"')
        if data["format"] not in range(1, FORMAT + 1):
            raise FormatError(f"{path} has format {data['format']!r}, and this version reads formats 1 to {FORMAT}")
        for written in (data, *data.get("graphs", ())):
            if isinstance(written, dict):
                written.pop(_ESTIMATE, None)
        saved: Report = serial.typed(Report, data)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has the unknown field {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{path} is not the output of `explain --json`: {cause}") from None
    if saved.format == 1:
        return Report(saved.entries, graphs=tuple(replace(graph, origin=Origin.UNDIVIDED) for graph in saved.graphs))
    return saved


def record(entries: Sequence[Entry], cache: Cache, rewrites: Sequence[Rewrite] = ()) -> str:
    """Adds one graph's entries, and returns the key of their report."""
    graph = Report(tuple(entries), graphs=(Graph(len(entries), rewrites=tuple(rewrites)),))
    key = serial.digest(graph)
    name = f"{_COUNTER}{key}"
    _seen[name] = graph
    counters["inductor"][name] += 1
    with contextlib.suppress(CacheError):  # the tuner has said so, if it mattered
        cache.store(Kind.REPORT, key, graph)
    progress.conclude(sum(entry.taken for entry in entries), len(entries), cache.directory)
    return key


def _counts() -> Counter[str]:
    """How many graphs were compiled, or taken from Inductor's cache, with each stored report."""
    return Counter({name: count for name, count in dict(counters["inductor"]).items() if name.startswith(_COUNTER)})


def _named(name: str, copies: int) -> Report:
    if name not in _seen:
        key = name.removeprefix(_COUNTER)
        _seen[name] = Cache(folders.holding(Kind.REPORT, [key]).cache_dir).load(Kind.REPORT, key, Report) or Report()
    return replace(_seen[name], graphs=tuple(replace(graph, copies=copies) for graph in _seen[name].graphs))


@contextlib.contextmanager
def collecting(found: list[Report]) -> Iterator[None]:
    """Appends a report for each graph with GEMMs that is compiled, or taken from Inductor's cache, in the block."""
    before = _counts()
    yield
    found += [_named(name, copies) for name, copies in (_counts() - before).items()]


def report(clear: bool = False) -> Report:
    """Every GEMM that this process has compiled. With `clear`, the next report starts afresh."""
    counts = _counts()
    uncounted = [name for name in list(_seen) if name not in counts]  # the counters were reset
    whole = joined(_named(name, max(counts[name], 1)) for name in [*uncounted, *counts])
    if clear:
        _seen.clear()
        for name in counts:
            del counters["inductor"][name]
    return whole
