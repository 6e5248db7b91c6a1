"""A report as a table for the terminal, and as an HTML page."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cutlass_backend.autotune.task import INDUCTOR, Trial
from cutlass_backend.codegen.render import render_template
from cutlass_backend.report_data import Entry, Graph, Measurement, Origin, ReportData, Rewrite
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT

_WIDTH = 110
_PLACE_WIDTH = 44
_SHOWN_FINALISTS = 4
_GEMM_HEADER = ("Where", "Op", "MxNxK", "Runs on", "Speed-up", "Est. saving")
_MEASURED_HEADER = ("Function", "Graphs", "Calls", "Inductor", "Ours", "Speed-up", "Saving", "Estimate")


def _short_name(contender: str) -> str:
    """`lean 128x128 2x1 pingpong`, from a kernel's full name."""
    parts = contender.split("_")
    return contender if len(parts) < 8 else " ".join([parts[2], *parts[5:8], *{"splitk"}.intersection(parts)])


def _label(trial: Trial) -> str:
    return _short_name(trial.contender) + (f" ({trial.variant})" if trial.variant not in ("", "whole") else "")


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Rows of cells as aligned lines. The columns in `right` are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in rows
    ]


@dataclass(frozen=True)
class _Group:
    """GEMMs that differ only in their place, such as those of a model's identical layers."""

    entry: Entry
    places: list[str]

    @property
    def title(self) -> str:
        return self.places[0] + (f" +{len(self.places) - 1} more" if len(self.places) > 1 else "")

    @property
    def saving(self) -> float | None:
        """The estimate for all of its places together."""
        return self.entry.saving and self.entry.saving * len(self.places)

    @property
    def candidates(self) -> list[tuple[str, float]]:
        """The best screening time of each kernel at the first size, fastest first."""
        timed = [t for t in self.entry.trials if t.microseconds and not t.final]
        best: dict[str, float] = {}
        for trial in sorted((t for t in timed if t.sizes == timed[0].sizes), key=lambda t: t.microseconds or 0):
            best.setdefault(_label(trial), trial.microseconds or 0)
        return list(best.items())

    @property
    def finalists(self) -> list[tuple[str, float]]:
        ranked = self.entry.finalists
        shown = [t for i, t in enumerate(ranked) if i < _SHOWN_FINALISTS or t.contender == INDUCTOR]
        return [(_label(trial), trial.microseconds or 0) for trial in shown]

    @property
    def failures(self) -> list[str]:
        return list(dict.fromkeys(f"{_label(trial)}: {trial.failure}" for trial in self.entry.trials if trial.failure))


@dataclass(frozen=True)
class _Section:
    """The GEMMs of one graph."""

    title: str
    groups: list[_Group]
    rewrites: list[str]
    total: str


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _groups(entries: Sequence[Entry]) -> list[_Group]:
    groups: dict[Entry, _Group] = {}
    for entry in entries:
        groups.setdefault(replace(entry, place=""), _Group(entry, [])).places.append(entry.place)
    return list(groups.values())


def _rewrite(rewrite: Rewrite, unit: str) -> str:
    return f"Not raced: {rewrite.description} ({_counted(rewrite.places, 'place')}, about {rewrite.saving:.0f} {unit})."


def _total(graph: Graph, entries: Sequence[Entry], unit: str) -> str:
    text = f"Estimated saving: {graph.saving(entries):.1f} {unit} a run."
    if unraced := sum(entry.saving is None for entry in entries):
        text += f" It leaves out {_counted(unraced, 'GEMM')} that did not race Inductor."
    if any(len({trial.sizes for trial in entry.trials if trial.final}) > 1 for entry in entries):
        text += " A GEMM that was tuned at several sizes counts at the first."
    return text


def _sections(report: ReportData, unit: str) -> list[_Section]:
    sections = []
    for number, (graph, entries) in enumerate(report.by_graph(), 1):
        title = {
            Origin.COMPILED: f"Graph {number}" + f", compiled {graph.copies} times" * (graph.copies > 1),
            Origin.UNDIVIDED: "All graphs together",
        }[graph.origin]
        rewrites = [_rewrite(each, unit) for each in graph.rewrites]
        sections.append(_Section(title, _groups(entries), rewrites, _total(graph, entries, unit)))
    return sections


def _summary(report: ReportData, unit: str) -> list[str]:
    if not report.entries:
        return ["No GEMM has been compiled with the cutlass backend."]
    library = sum(entry.winner == CUBLASLT for entry in report.entries)
    kernels = sum(entry.taken for entry in report.entries) - library
    on_library = f", and {library} on cuBLASLt" * bool(library)
    lines = [f"{kernels} of {len(report.entries)} GEMMs run on cutlass_backend kernels{on_library}."]
    if report.saving:
        lines.append(f"Estimated saving for one run of each graph: {report.saving:.1f} {unit}.")
        if not report.measurements:
            lines.append(
                "That adds up single GEMMs and rewrites. `cutlass-backend explain --measure` times whole graphs."
            )
    return lines


@dataclass(frozen=True)
class _Row:
    """A line of a table whose first cell is a place, with named texts to go under it."""

    cells: Sequence[str]
    details: Mapping[str, str | None]


def _measured_row(measurement: Measurement, unit: str) -> _Row:
    graphs = ", ".join(str(index + 1) for index in measurement.graphs) or "-"
    figures, details = ["-"] * 4, {"reason": measurement.reason}
    if timing := measurement.timing:
        figures = [f"{time:.1f} {unit}" for time in (timing.inductor, timing.ours, timing.saving)]
        figures.insert(2, f"{timing.inductor / timing.ours:.2f}x" if timing.ours else "-")
        details["timed"] = (
            f"{'forward and backward' if timing.with_backward else 'forward'}; "
            f"the rounds saved from {timing.least_saving:.1f} to {timing.greatest_saving:.1f} {unit}"
        )
    estimate = f"{measurement.estimated_saving:.1f} {unit}"
    return _Row((measurement.place, graphs, str(measurement.calls), *figures, estimate), details)


def _gemm_row(group: _Group) -> _Row:
    entry = group.entry
    speedup = f"{entry.speedup:.2f}x" if entry.speedup and entry.taken else "-"
    saving = "?" if group.saving is None else f"{group.saving:.1f} us" if entry.taken else "-"
    details = {
        "fused" if entry.taken else "tried": entry.expression,
        "times": ", ".join(f"{name} {time:.1f} us" for name, time in group.finalists),
        "failed": "; ".join(group.failures),
        "reason": entry.reason,
    }
    problem = (f"{entry.op} {entry.dtype}", str(entry.sizes or "?"))
    return _Row((group.title, *problem, _short_name(entry.winner), speedup, saving), details)


def _lines(header: Sequence[str], rows: Sequence[_Row], right: Sequence[int]) -> list[str]:
    """A place that is too long for its column goes above its row, so that it does not widen the table."""
    cells = [(row.cells[0] if len(row.cells[0]) <= _PLACE_WIDTH else "", *row.cells[1:]) for row in rows]
    heading, *aligned = columns([header, *cells], right)
    lines = [heading, "-" * len(heading)]
    for line, row in zip(aligned, rows, strict=True):
        if len(row.cells[0]) > _PLACE_WIDTH:
            lines += textwrap.wrap(row.cells[0], _WIDTH, break_long_words=False, break_on_hyphens=False)
        lines.append(line)
        for name, text in row.details.items():
            lines += textwrap.wrap(text or "", _WIDTH, initial_indent=f"    {name + ':':8}", subsequent_indent=" " * 12)
    return lines


def table(report: ReportData) -> str:
    lines = []
    for section in _sections(report, "us"):
        rows = _lines(_GEMM_HEADER, [_gemm_row(group) for group in section.groups], right=[4, 5])
        lines += [section.title, *rows, *section.rewrites, *textwrap.wrap(section.total, _WIDTH), ""]
    lines += _summary(report, "us")
    if measured := [_measured_row(each, "us") for each in report.measurements]:
        lines += ["", "Measured under sustained load", *_lines(_MEASURED_HEADER, measured, right=range(2, 8))]
    return "\n".join(lines)


def page(report: ReportData) -> str:
    sections = _sections(report, "µs")
    groups = [group for section in sections for group in section.groups]
    builds = {t.key: (t.contender, t.compile_seconds) for e in report.entries for t in e.trials if t.compile_seconds}
    seconds: Counter[str] = Counter()
    for name, spent in builds.values():
        seconds[name.removeprefix("cutlass_backend_")] += spent or 0  # type: ignore[assignment]
    return render_template(
        "report.html.j2",
        summary=_summary(report, "µs"),
        measured_header=_MEASURED_HEADER,
        measured=[_measured_row(each, "µs") for each in report.measurements],
        sections=sections,
        speedups=[(group.title, group.entry.speedup) for group in groups if group.entry.speedup],
        builds=seconds.most_common(),
    )
