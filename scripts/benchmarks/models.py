"""Whole models, without CUDA graphs: time, peak memory, and error against an fp32 run."""

import copy
import functools
import statistics
import traceback

import harness
import torch
import workloads


def measure(name, contenders):
    """The first contender sets the standard of accuracy."""
    model, example, training = harness.build_model(name)
    precise = example.float() if example.is_floating_point() else example
    exact = harness.step(copy.deepcopy(model).float(), precise, training)
    row, runs = {"peak_megabytes": {}, "output_error": {}, "gradient_error": {}, "gemms": {}}, {}
    torch._dynamo.reset()
    for contender in contenders:
        runs[contender] = functools.partial(harness.step, harness.compile_with(contender, model), example, training)
        output, *gradients = runs[contender]()
        row["output_error"][contender] = round(harness.relative_error([output], exact[:1]), 6)
        if training:
            row["gradient_error"][contender] = round(harness.relative_error(gradients, exact[1:]), 6)
        del output, gradients
        row["gemms"][contender] = harness.outcomes()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runs[contender]()
        row["peak_megabytes"][contender] = round((torch.cuda.max_memory_allocated() - before) / 1e6)
    for errors in (row["output_error"], row["gradient_error"]):
        if not all(error <= 1.5 * errors[contenders[0]] for error in errors.values()):
            raise RuntimeError(f"a contender is wrong on {name}: errors {errors}")
    return {"microseconds": {c: round(time) for c, time in harness.interleaved(runs, rounds=41).items()}} | row


def run(names, contenders):
    speedups = []
    for name in names or workloads.MODELS:
        try:
            row = measure(name, contenders)
        except Exception as error:
            traceback.print_exc(limit=-8)
            yield name, {"failures": {"all": repr(error)[:300]}}
            continue
        yield name, row
        if {"inductor", "ours"} <= set(contenders):
            speedups.append(row["microseconds"]["inductor"] / row["microseconds"]["ours"])
    if speedups:
        yield "speedup_geomean", {"geomean": round(statistics.geometric_mean(speedups), 3), "rows": len(speedups)}
