"""The winner of the default shortlist, under each ranker, against the winner of a sweep over every lean kernel."""

import importlib.util

import cases
import gemms

# None of these was used to design the cost model. They share their kernels, which are built once.
_SIZES = [
    (48, 5120, 5120),
    (640, 3584, 1536),
    (1536, 1280, 5120),
    (3000, 5632, 2560),
    (12544, 1152, 384),
    (6272, 2560, 1280),
]
_CASES = {f"{m}x{n}x{k}": cases.dense("silu(linear(x, w, bias))", m, n, k) for m, n, k in _SIZES}


def run(names, contenders):
    rankers = {"model": "lean"}
    if importlib.util.find_spec("nvMatmulHeuristics"):
        rankers["nvmatmulheuristics"] = "lean_heuristics"
    results = []
    for name, row in gemms.rows({n: _CASES[n] for n in names or _CASES}, ["lean_exhaustive", *rankers.values()]):
        results.append(row)
        yield name, row
    yield "share_of_exhaustive", {name: gemms.speedup(results, c, ["lean_exhaustive"]) for name, c in rankers.items()}
