"""One GEMM with its epilogue, under CUDA graphs."""

import functools
import statistics

import harness
import torch
import workloads

_ROUND_FLOPS = 1.5e12  # about 2 ms


def measure(expression, m, n, k, contenders):
    arguments = harness.gemm_arguments(m, n, k)
    x, w, bias, aux = arguments
    rows = torch.linspace(0, m - 1, min(m, 1024), device="cuda").long()
    exact = harness.gemm_function(expression)(x[rows].double(), w.double(), bias.double(), aux[rows].double())
    repeats = max(2, min(round(_ROUND_FLOPS / (2 * m * n * k)), 100))
    runs, errors, kernels = {"cublas": harness.graphed(lambda: x @ w.T, repeats)}, {}, {}
    for contender in dict.fromkeys(["eager", *contenders]):
        run = functools.partial(harness.compile_with(contender, harness.gemm_function(expression)), *arguments)
        errors[contender] = harness.relative_error([run()[rows]], [exact])
        if not errors[contender] <= 1.5 * errors["eager"]:
            raise SystemExit(f"{contender} is wrong on {expression}: errors {errors}")
        for outcome in harness.outcomes():
            kernels[contender] = outcome["winner"]
        if harness.COMPILERS.get(contender, {}).get("backend") and contender not in kernels:
            raise SystemExit(f"{contender} did not see the GEMM")
        runs[contender] = harness.graphed(run, repeats)
    times = {name: round(time / repeats, 1) for name, time in harness.interleaved(runs).items()}
    return {
        "microseconds": times,
        "error_over_eager": {c: round(e / errors["eager"], 2) for c, e in errors.items()},
        "kernels": kernels,
    }


def run(names, contenders):
    results = {}
    for name in names or harness.GEMMS:
        results[name] = measure(*harness.GEMMS[name], contenders)
        yield name, results[name]
    fused = [row["microseconds"] for name, row in results.items() if name in workloads.FUSED]
    rivals = [name for name in ("inductor", "max_autotune") if name in contenders]
    if fused and rivals and "ours" in contenders:
        speedups = [min(row[name] for name in rivals) / row["ours"] for row in fused]
        yield "fused_speedup_geomean", round(statistics.geometric_mean(speedups), 3)
    if {"lean", "collective"} <= set(contenders):
        ratios = [row["microseconds"]["lean"] / row["microseconds"]["collective"] for row in results.values()]
        yield (
            "lean_over_collective",
            {"geomean": round(statistics.geometric_mean(ratios), 3), "worst": round(max(ratios), 3)},
        )
