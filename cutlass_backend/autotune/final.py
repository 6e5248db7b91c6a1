"""The final race at one size.

All finalists first run in bursts, at one clock. That is precise, but it overstates gains: a model runs at the card's
power limit, where a busier kernel gets a lower clock. So the leaders then race Inductor's code under sustained load.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.measure.race import Race
from cutlass_backend.autotune.task import MARGIN, RunFactory, Trial

_BURST_ROUNDS, _BURST_MICROSECONDS = 7, 700

# A second finalist of ours runs under load if its slowdown is this much less than the leader's, and its score close.
_MORE_FRUGAL, _CLOSE = 1.015, 1.02
_CLEAR_LEAD = 1.04  # the clock also wanders slowly, which puts a turn off by about 3%
_PLAUSIBLE = 1.05  # no lead grows by more than this under load
_SURE_LEAD = 1.15  # on an H200, such a lead in bursts was always at least 5% under load


class Method(enum.Enum):
    UNDER_LOAD = enum.auto()  # after the bursts, if our leader still has a chance
    IN_BURSTS = enum.auto()
    IN_GRAPHS = enum.auto()  # in bursts that are CUDA graphs, which have shorter gaps between kernels


@dataclass(frozen=True, eq=False)
class Finalist:
    factory: RunFactory
    trial: Trial  # without its time
    overhead: float  # in microseconds, added to each of its times
    host_microseconds: float = 0  # calls cannot follow each other faster than this
    family: str | None = None
    slowdown: float = 1  # see Family.slowdown; it compares only within a family


@dataclass(frozen=True)
class Outcome:
    ranking: list[Finalist]  # ours, the best first
    times: dict[Finalist, float]  # comparable with each other, and with overheads. Some may be estimates
    trials: list[Trial]  # all that was measured


def _scores(ours: Sequence[Finalist], bursts: Mapping[Finalist, float]) -> dict[Finalist, float]:
    """Times in bursts, weighted by energy. Only a race of several seconds could tell near twins apart under load."""
    least = {each.family: each.slowdown for each in sorted(ours, key=lambda each: -each.slowdown)}
    return {each: (bursts[each] - each.overhead) * each.slowdown / least[each.family] + each.overhead for each in ours}


def _leaders(scores: Mapping[Finalist, float]) -> list[Finalist]:
    """The best, and perhaps one that leaves SMs idle but draws less power: bursts are unfair to such a kernel."""
    best, *others = sorted(scores, key=scores.__getitem__)
    alike = (each for each in others if (each.family, each.trial.variant) == (best.family, best.trial.variant))
    frugal = (each for each in alike if each.slowdown * _MORE_FRUGAL <= best.slowdown)
    return [best, *[each for each in frugal if scores[each] <= scores[best] * _CLOSE][:1]]


def _under_load(race: Race, indices: Sequence[int], bursts: Sequence[float], has_rival: bool) -> list[float]:
    """A second round follows in reverse order, unless both methods show a clear lead, or neither promises one.

    Each contender's better round counts, because a stalled host or a dip in the clock can only add time.
    """
    first = race.under_load(indices)
    leads = [times[-1] / min(times[:-1]) for times in (first, bursts)]
    if has_rival and (min(leads) >= _CLEAR_LEAD or (leads[0] < MARGIN and leads[1] < _CLEAR_LEAD)):
        return first
    return [*map(min, first, reversed(race.under_load(indices[::-1])))]


def _is_plausible(in_bursts: float, under_load: float) -> bool:
    """Given our lead by each method. If not, the host fell behind, or another process used the card."""
    return under_load <= in_bursts * _PLAUSIBLE and (in_bursts < _SURE_LEAD or under_load >= MARGIN)


def _trials(times: Mapping[Finalist, float], final: bool) -> list[Trial]:
    return [replace(each.trial, microseconds=time, final=final) for each, time in times.items()]


def run(ours: Sequence[Finalist], rival: Finalist | None, gpu: Gpu, method: Method = Method.UNDER_LOAD) -> Outcome:
    everyone = [*ours, *filter(None, [rival])]

    def with_overheads(finalists: Sequence[Finalist], times: Sequence[float]) -> dict[Finalist, float]:
        pairs = zip(finalists, times, strict=True)
        return {each: round(max(time, each.host_microseconds) + each.overhead, 2) for each, time in pairs}

    with gpu.race([each.factory for each in everyone], method is Method.IN_GRAPHS) as race:
        bursts = with_overheads(everyone, race.in_bursts(_BURST_ROUNDS, _BURST_MICROSECONDS))
        scores = _scores(ours, bursts)
        has_hope = bool(ours) and (not rival or min(bursts[each] for each in ours) <= bursts[rival])
        leaders = [*_leaders(scores), *filter(None, [rival])] if has_hope else []
        indices = [*map(everyone.index, leaders)]
        loaded = {}
        if method is Method.UNDER_LOAD and len(leaders) > 1 and all(map(race.can_sustain, indices)):
            loaded = with_overheads(
                leaders, _under_load(race, indices, [bursts[each] for each in leaders], bool(rival))
            )

    if loaded and rival and not _is_plausible(*(times[rival] / times[leaders[0]] for times in (bursts, loaded))):
        loaded = {}
    if not loaded:
        return Outcome(sorted(ours, key=scores.__getitem__), bursts, _trials(bursts, final=True))
    # Not every model reaches the power limit, so between two of ours both times count.
    winner = min((each for each in leaders if each is not rival), key=lambda each: loaded[each] * bursts[each])
    ranking = sorted(ours, key=lambda each: (each is not winner, scores[each]))
    times = {each: loaded[winner] * scores[each] / scores[leaders[0]] for each in ours} | loaded
    return Outcome(ranking, times, _trials(bursts, final=False) + _trials(loaded, final=True))
