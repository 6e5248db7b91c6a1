"""A report as a table for the terminal, and as an HTML page."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cutlass_backend.autotune.task import INDUCTOR, Trial
from cutlass_backend.codegen.render import render_template
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT

if TYPE_CHECKING:
    from cutlass_backend.reporting import Entry, Report

_WIDTH = 110
_SHOWN_FINALISTS = 4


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

    entry: "Entry"
    places: list[str]

    @property
    def title(self) -> str:
        return self.places[0] + (f" +{len(self.places) - 1} more" if len(self.places) > 1 else "")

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


def _groups(report: "Report") -> list[_Group]:
    groups: dict[Entry, _Group] = {}
    for entry in report:
        groups.setdefault(replace(entry, place=""), _Group(entry, [])).places.append(entry.place)
    return list(groups.values())


def _summary(report: "Report") -> str:
    if not report:
        return "No GEMM has been compiled with the cutlass backend."
    library = sum(entry.winner == CUBLASLT for entry in report)
    kernels = sum(entry.taken for entry in report) - library
    return (
        f"{kernels} of {len(report)} GEMMs run on cutlass_backend kernels"
        + f", and {library} on cuBLASLt" * bool(library)
        + "."
    )


def table(report: "Report") -> str:
    groups = _groups(report)
    rows = [("Where", "Op", "MxNxK", "Runs on", "Speed-up")]
    for group in groups:
        entry = group.entry
        speedup = f"{entry.speedup:.2f}x" if entry.speedup and entry.taken else "-"
        rows.append(
            (group.title, f"{entry.op} {entry.dtype}", str(entry.sizes or "?"), _short_name(entry.winner), speedup)
        )
    header, *heads = columns(rows, right=[4])
    lines = [header, "-" * len(header)] if groups else []
    for head, group in zip(heads, groups, strict=True):
        entry = group.entry
        details = {
            "fused" if entry.taken else "tried": entry.expression,
            "times": ", ".join(f"{name} {time:.1f} us" for name, time in group.finalists),
            "failed": "; ".join(group.failures),
            "reason": entry.reason,
        }
        lines.append(head)
        for name, text in details.items():
            lines += textwrap.wrap(text or "", _WIDTH, initial_indent=f"    {name + ':':8}", subsequent_indent=" " * 12)
    return "\n".join([*lines, _summary(report)])


def page(report: "Report") -> str:
    groups = _groups(report)
    builds = {t.key: (t.contender, t.compile_seconds) for e in report for t in e.trials if t.compile_seconds}
    seconds: Counter[str] = Counter()
    for name, spent in builds.values():
        seconds[name.removeprefix("cutlass_backend_")] += spent or 0  # type: ignore[assignment]
    return render_template(
        "report.html.j2",
        summary=_summary(report),
        groups=groups,
        speedups=[(group.title, group.entry.speedup) for group in groups if group.entry.speedup],
        builds=seconds.most_common(),
    )
