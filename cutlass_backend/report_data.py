"""What a report holds, and the savings that follow from it. All times are in microseconds."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Trial
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import Sizes

FORMAT = 2

# At the power limit, the clock falls as a card gets busier. Models on Hopper keep this share of a saving in bursts.
_KEPT_UNDER_LOAD = (0.5, 0.85)

# In its race a kernel follows itself, and starts to read its weights while the call before is finishing. In a model it
# often follows a kernel that gives it no such start. On an H100 and an H200 that cost each launch 2 to 4 microseconds.
_HEAD_START = 3.0


def _time(trial: Trial) -> float:
    return trial.microseconds or 0


@dataclass(frozen=True)
class Entry:
    """One GEMM."""

    place: str  # the modules that it belongs to, and the line of source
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

    @property
    def saving(self) -> float | None:
        """An estimate for the first size. None if we took the GEMM without racing Inductor.

        It is Inductor's time less the winner's. A short race under load is often a few percent off, so at the power
        limit it is held to the share of the saving in bursts that whole models are known to keep.
        """
        if not self.taken:
            return 0.0
        timed = [trial for trial in self.finalists if trial.microseconds]
        theirs = next((t for t in timed if t.contender == INDUCTOR), None)
        ours = next((t for t in timed if t.contender == self.winner and self.variant in (None, t.variant)), None)
        if theirs is None:
            return None
        # A dynamic GEMM may have won only at a later size. Then it does not run our kernel at the first.
        if ours is None or round(_time(theirs) / _time(ours), 4) < MARGIN:
            return 0.0
        saving = _time(theirs) - _time(ours)
        if ours.sizes.have_few_rows:
            return round(max(saving - _HEAD_START, saving / 2), 2)
        if not ours.sizes.reach_power_limit:
            return round(saving, 2)
        their_burst, our_burst = map(self._earlier, (theirs, ours))
        in_bursts = max(_time(their_burst) - _time(our_burst), 0) if their_burst and our_burst else saving
        least, most = (share * in_bursts for share in _KEPT_UNDER_LOAD)
        return round(min(max(saving, least), most) if their_burst else (least + most) / 2, 2)

    def _earlier(self, final: Trial) -> Trial | None:
        """The same contender's last timing before this one. For a timing under load, that is its burst."""
        earlier = replace(final, microseconds=None, final=False)
        return next((t for t in reversed(self.trials) if replace(t, microseconds=None) == earlier), None)


@dataclass(frozen=True)
class Rewrite:
    """One kind of change to a graph that is not raced."""

    description: str
    places: int
    saving: float  # at all places together, estimated from the bytes and launches that it removes


class Origin(enum.Enum):
    COMPILED = "compiled"
    UNDIVIDED = "undivided"  # from a file of format 1, which does not say where one graph ends


@dataclass(frozen=True)
class Graph:
    """Consecutive entries of a report. A forward graph and its backward are two graphs."""

    length: int  # the number of entries
    copies: int = 1  # how many graphs with exactly these entries were compiled
    origin: Origin = Origin.COMPILED
    rewrites: tuple[Rewrite, ...] = ()

    def saving(self, entries: Iterable[Entry]) -> float:
        """The estimate for one run, given its entries. Those that did not race Inductor add nothing."""
        return round(sum(entry.saving or 0.0 for entry in entries) + sum(each.saving for each in self.rewrites), 2)


@dataclass(frozen=True)
class Timing:
    """The time of one run, with our pass and without it."""

    ours: float
    inductor: float
    least_saving: float  # within one round
    greatest_saving: float
    with_backward: bool

    @property
    def saving(self) -> float:
        return round(self.inductor - self.ours, 2)


@dataclass(frozen=True)
class Measurement:
    """What `explain --measure` found for one graph of Dynamo's."""

    place: str  # the function, and the shape of its first input
    graphs: tuple[int, ...]  # the indices of its forward and backward graphs in the report
    calls: int  # how often the script ran it
    estimated_saving: float
    timing: Timing | None = None
    reason: str | None = None  # why there is no timing


@dataclass(frozen=True)
class ReportData:
    entries: tuple[Entry, ...] = ()
    format: int = FORMAT
    graphs: tuple[Graph, ...] = ()  # if none is given, the entries are one graph
    measurements: tuple[Measurement, ...] = ()

    def __post_init__(self) -> None:
        if self.entries and not self.graphs:
            object.__setattr__(self, "graphs", (Graph(len(self.entries)),))
        if any(graph.length < 1 or graph.copies < 1 for graph in self.graphs):
            raise ValueError("a graph's length and copies must be at least 1")
        if (total := sum(graph.length for graph in self.graphs)) != len(self.entries):
            raise ValueError(f"its graphs' lengths add up to {total}, and it has {len(self.entries)} entries")

    def by_graph(self) -> list[tuple[Graph, tuple[Entry, ...]]]:
        remaining = iter(self.entries)
        return [(graph, tuple(itertools.islice(remaining, graph.length))) for graph in self.graphs]

    @property
    def saving(self) -> float:
        """An estimate of the microseconds that one run of each graph saves."""
        return round(sum((graph.saving(entries) * graph.copies for graph, entries in self.by_graph()), 0.0), 2)
