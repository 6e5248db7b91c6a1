"""Orders a family's tilings by their estimated times."""

from collections import Counter
from collections.abc import Mapping

from cutlass_backend.kernels.spec import Schedule, Tiling


def rank(times: Mapping[Tiling, float]) -> list[Tiling]:
    """Best first. A model errs alike on tilings that are alike, so each pick makes its kin less attractive."""
    tiles: Counter[tuple[Schedule, int, int]] = Counter()
    schedules: Counter[Schedule] = Counter()

    def handicapped(t: Tiling) -> float:
        return times[t] * (1 + 0.02 * tiles[t.schedule, t.tile_m, t.tile_n] + 0.005 * schedules[t.schedule])

    left, ranked = list(times), []
    while left:
        ranked.append(best := min(left, key=handicapped))
        left.remove(best)
        tiles[best.schedule, best.tile_m, best.tile_n] += 1
        schedules[best.schedule] += 1
    return ranked
