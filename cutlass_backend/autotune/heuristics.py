"""nvMatmulHeuristics as a ranker of our own tilings. It knows nothing of epilogues, or of ping-pong."""

import importlib.util
import itertools
from collections.abc import Mapping
from typing import Any

from cutlass_backend.errors import ChildError, warn_once
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.kernels.spec import Device, Schedule, Tiling
from cutlass_backend.process import Keeper

_WORKER = "cutlass_backend.autotune.heuristics_worker"
_TIMEOUT = 60
_PRECISIONS = {DType.F16: "HSH", DType.BF16: "TST", DType.F32: "SFS", DType.I8: "BII"}
_FP8_PRECISION = "QQTST"
_SPLITS = (2, 3, 4, 8)

_workers = Keeper(idle_seconds=15)


def _configurations(tiling: Tiling, depth: int) -> list[Any]:
    """The library's configurations that match a tiling. It rates only some warp tiles, so several are offered."""
    m, n, cluster = tiling.tile_m, tiling.tile_n, (tiling.cluster_m, tiling.cluster_n)
    heights = (m // 2, m) if tiling.schedule is Schedule.MULTISTAGE else (64,)
    ways = itertools.product(heights, (n, n // 2, n // 4), _SPLITS if tiling.splits_k else (1,))
    return [
        ((m, n, depth), (rows, columns, depth), cluster, splits) for rows, columns, splits in ways if columns % 8 == 0
    ]


def _ask(problem: Problem, sizes: Sizes, tilings: list[Tiling], device: Device) -> list[float]:
    dtype, warpgroups = problem.product.multiplied, tilings[0].schedule is not Schedule.MULTISTAGE
    request = {
        "device": (device.name, device.arch),
        "precision": _PRECISIONS.get(dtype, _FP8_PRECISION),
        "transposed": (not problem.a.k_major, problem.b.k_major),
        "mnk": (sizes.m, sizes.n, sizes.k),
        "batch": sizes.batch,
        "warpgroups": warpgroups,
        "instruction": (64 if warpgroups else 16, 8, dtype.elements_in(32)),
        "kernels": [_configurations(tiling, dtype.elements_in(128 if warpgroups else 64)) for tiling in tilings],
    }
    worker = _workers.take(_WORKER)
    seconds: list[float] = worker.ask(request, _TIMEOUT)
    _workers.give_back(worker, _WORKER)
    return seconds


def revise(problem: Problem, sizes: Sizes, times: Mapping[Tiling, float], device: Device) -> Mapping[Tiling, float]:
    """The library's estimates in place of our own. Tilings that it cannot rate come last, in our order."""
    if not importlib.util.find_spec("nvMatmulHeuristics"):
        warn_once(
            "our own model ranks the kernels: ranker=nvmatmulheuristics needs `pip install nvidia-matmul-heuristics`"
        )
        return times
    try:
        seconds = _ask(problem, sizes, list(times), device)
    except ChildError as error:
        warn_once(f"our own model ranks the kernels, as nvMatmulHeuristics failed: {error}")
        return times
    # Our estimates are in cycles and the library's in seconds, so a tiling that keeps ours sorts last.
    return {tiling: theirs or ours for (tiling, ours), theirs in zip(times.items(), seconds, strict=True)}
