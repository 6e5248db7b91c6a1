"""Orders a family's tilings by their estimated times."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.spec import Device, Schedule, Tiling

# A second opinion: it takes a family's own estimates, and gives others for the same tilings.
Ranker = Callable[[Problem, Sizes, Mapping[Tiling, float], Device], Mapping[Tiling, float]]


def rank(times: Mapping[Tiling, float]) -> list[Tiling]:
    """Best first. A model errs alike on tilings that are alike, so each pick makes its kin less attractive."""
    tiles: Counter[tuple[Schedule, int, int]] = Counter()
    schedules: Counter[Schedule] = Counter()
    twins: set[Tiling] = set()  # which differ from a pick only in whether they can split K

    def handicapped(t: Tiling) -> float:
        kin = 0.02 * tiles[t.schedule, t.tile_m, t.tile_n] + 0.005 * schedules[t.schedule]
        return times[t] * (1 + kin + (t in twins))

    left, ranked = sorted((time, place, tiling) for place, (tiling, time) in enumerate(times.items())), []
    while left:
        time, place, best = heapq.heappop(left)
        if time < handicapped(best):  # handicaps only grow, so one need be brought up to date only when it leads
            heapq.heappush(left, (handicapped(best), place, best))
            continue
        ranked.append(best)
        twins.add(replace(best, splits_k=not best.splits_k))
        tiles[best.schedule, best.tile_m, best.tile_n] += 1
        schedules[best.schedule] += 1
    return ranked
