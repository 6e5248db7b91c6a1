"""Orders a family's tilings by their estimated times."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.spec import Device, Tiling

# A second opinion: it takes a family's own estimates, and gives others for the same tilings.
Ranker = Callable[[Problem, Sizes, Mapping[Tiling, float], Device], Mapping[Tiling, float]]

_WITH_HANDICAPS = 16  # more than any shortlist
_COULD_WIN = 1.1  # times the best estimate


def _traits(tiling: Tiling) -> dict[Hashable, float]:
    """With the share by which a pick handicaps the tilings that have the trait too."""
    return {
        replace(tiling, splits_k=False): 1.0,
        (tiling.schedule, tiling.tile_m, tiling.tile_n): 0.02,
        tiling.splits_k: 0.02 * tiling.splits_k,
        tiling.schedule: 0.005,
    }


def _with_both_schedules(ranked: list[Tiling], times: Mapping[Tiling, float]) -> list[Tiling]:
    """Ping-pong's large tiles run up to a fifth slower than estimated on an H100. So a cooperative one comes second."""
    if len(ranked) < 2 or not (ranked[0].ping_pong and ranked[0].tile_m > 64):
        return ranked
    second = next((each for each in ranked if not each.ping_pong), None)
    if second is None or times[second] > times[ranked[0]] * _COULD_WIN:
        return ranked
    return [*dict.fromkeys([ranked[0], second, *ranked])]


def rank(times: Mapping[Tiling, float]) -> list[Tiling]:
    """Best first. A model errs alike on tilings that are alike, so each pick makes its kin less attractive."""
    traits = {tiling: _traits(tiling) for tiling in times}
    handicaps = defaultdict[Hashable, float](float)
    left = sorted((time, place, tiling) for place, (tiling, time) in enumerate(times.items()))
    ranked: list[Tiling] = []
    while left and len(ranked) < _WITH_HANDICAPS:
        time, place, best = heapq.heappop(left)
        handicapped = times[best] * (1 + sum(handicaps[trait] for trait in traits[best]))
        if time < handicapped:  # handicaps only grow, so one need be brought up to date only when it leads
            heapq.heappush(left, (handicapped, place, best))
            continue
        ranked.append(best)
        for trait, share in traits[best].items():
            handicaps[trait] += share
    return _with_both_schedules(ranked, times) + [tiling for _, _, tiling in sorted(left)]
