"""One GEMM with its epilogue, under CUDA graphs. Names are workloads, or the groups of cases.py."""

import itertools
import math
import statistics
import time
import traceback

import cases
import harness
import peers
import torch
from torch.utils._pytree import tree_leaves

_ROUND_FLOPS, _ROUND_BYTES = 1.5e12, 8e9  # about 2 ms of either
_TIMES_L2 = 10

# For each group, what the time of each of our contenders is compared with: the fastest of those named.
_RIVALS = {
    "fused": [("inductor", "max_autotune"), ("cublas",), ("cublaslt",), ("torch_cutlass",)],
    **dict.fromkeys(("plain", "decode", "wgrad"), (("cublas",), ("inductor",))),
    **dict.fromkeys(("gated", "shared", "fp8", "fp8_fast", "int8", "mixed"), (("inductor",), ("max_autotune",))),
}


def _rotation(case, tensors):
    """The arguments of each call in a round."""
    copies = 1
    if case.rotating:
        copies = min(math.ceil(_TIMES_L2 * torch.cuda.get_device_properties().L2_cache_size / tensors["w"].nbytes), 100)
    sets = [tensors, *(tensors | {"w": tensors["w"].clone()} for _ in range(copies - 1))]
    repeats = min(_ROUND_FLOPS / (2 * case.volume), _ROUND_BYTES / sum(x.nbytes for x in tensors.values()), 100)
    return [list(each.values()) for each in sets] * math.ceil(max(repeats, 2) / copies)


def _graphed(function, calls):
    pending = itertools.cycle(calls)
    return harness.graphed(lambda: function(*next(pending)), len(calls))


def _prepare(contender, case, arguments):
    if contender == "cublaslt":
        return peers.cublaslt(case, arguments)
    return harness.compile_with(contender, case.function())


def measure(case, contenders):
    """A contender that fails, or is wrong, is named under "failures" and is not timed."""
    tensors = case.arguments()
    calls = _rotation(case, tensors)
    exact = tree_leaves(case.function(exact=True)(*(x.double() for x in calls[0])))
    runs = {"cublas": _graphed(case.function(case.bare), calls)} if case.bare else {}
    errors, kernels, seconds, failures = {}, {}, {}, {}
    for contender in dict.fromkeys(["eager", *contenders]):
        try:
            harness.outcomes()
            start = time.perf_counter()
            function = _prepare(contender, case, calls[0])
            errors[contender] = harness.relative_error(tree_leaves(function(*calls[0])), exact)
            seconds[contender] = round(time.perf_counter() - start, 1)
            if outcomes := harness.outcomes():
                kernels[contender] = " + ".join(dict.fromkeys(map(harness.describe, outcomes)))
            elif harness.COMPILERS.get(contender, {}).get("backend"):
                raise RuntimeError("it did not see the GEMM")
            if not errors[contender] <= 1.5 * errors["eager"]:
                raise RuntimeError(f"it is wrong: errors {errors}")
            runs[contender] = _graphed(function, calls)
        except Exception as error:
            traceback.print_exc(limit=-6)
            failures[contender] = repr(error)[:300]
    row = {
        "microseconds": {name: round(total / len(calls), 2) for name, total in harness.interleaved(runs).items()},
        "error_over_eager": {c: round(e / errors["eager"], 2) for c, e in errors.items()},
        "first_call_seconds": seconds,
        "kernels": kernels,
    }
    if case.rotating:
        moved = sum(x.nbytes for x in tensors.values()) + sum(2 * x.numel() for x in exact)
        shares = {name: moved / each / harness.copy_bandwidth() for name, each in row["microseconds"].items()}
        row["share_of_copy_bandwidth"] = {name: round(share, 3) for name, share in shares.items()}
    return row | ({"failures": failures} if failures else {})


def rows(chosen, contenders):
    for name, case in chosen.items():
        try:
            yield name, measure(case, contenders)
        except Exception as error:
            traceback.print_exc(limit=-6)
            yield name, {"microseconds": {}, "failures": {"all": repr(error)[:300]}}


def speedup(results, contender, rivals):
    """How many times as fast as the fastest of `rivals` it is, over the rows in which they all ran."""
    times = [row["microseconds"] for row in results if {contender, *rivals} <= row["microseconds"].keys()]
    ratios = [min(row[rival] for rival in rivals) / row[contender] for row in times]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratios)
    figures = {"geomean": mean, "time": 1 / mean, "worst": min(ratios)}
    return {name: round(figure, 3) for name, figure in figures.items()} | {"rows": len(ratios)}


def _summary(group, results, contenders):
    summary = {}
    for ours in (c for c in contenders if harness.COMPILERS.get(c, {}).get("backend")):
        for rivals in _RIVALS[group]:
            ran = [rival for rival in rivals if rival in ("cublas", *contenders)]
            if ran and (ratio := speedup(results, ours, ran)):
                summary[f"{ours} over {' and '.join(ran)}"] = ratio
    if ratio := speedup(results, "lean", ["collective"]):
        summary["lean over collective"] = ratio
    if shares := [row["share_of_copy_bandwidth"] for row in results if "share_of_copy_bandwidth" in row]:
        summary["copy_terabytes_per_second"] = round(harness.copy_bandwidth() / 1e6, 2)
        summary["share_of_copy_bandwidth"] = {
            name: round(statistics.geometric_mean(row[name] for row in shares), 3)
            for name in shares[0]
            if all(name in row for row in shares)
        }
    return summary


def run(names, contenders):
    chosen = cases.select(names or ["fused", "plain"])
    for group, members in itertools.groupby(chosen, lambda name: next(g for g in _RIVALS if name in cases.GROUPS[g])):
        results = []
        for name, row in rows({name: chosen[name] for name in members}, contenders):
            results.append(row)
            yield name, row
        yield f"{group}_summary", _summary(group, results, contenders)
