"""Three GEMMs in bursts and under sustained load, and the saving that our race claims beside the saving delivered."""

import functools
import traceback

import cases
import harness
import sustained
import torch

import cutlass_backend

_CASES = {
    "plain": cases.dense("linear(x, w)", 8192, 8192, 2048),
    "swiglu": cases.CASES["gated_4096x14336x4096"],
    "gelu": cases.CASES["bert_ffn"],
}
# These kernels take about the same time in a burst, but not under load. Each is timed beside the one that we choose.
_FORCED = {"plain": ("128x192_1x1_pingpong", "128x192_2x1_pingpong", "128x256_2x1_cooperative")}
_CALLS = 3  # in a burst, and in each CUDA graph


def _forced(tiling, function):
    options = {"contenders": ["lean"], "allow_kernels": f"_{tiling}(?!_splitk)", "max_candidates": 1}
    return torch.compile(function, dynamic=False, backend="cutlass", options=options)


def _race(entries):
    """What our report says about the GEMM."""
    entry = next((entry for entry in entries if entry.taken), entries[0])
    finalists = [
        {"contender": trial.contender, "variant": trial.variant, "microseconds": trial.microseconds}
        for trial in entry.finalists
    ]
    race = {"winner": entry.winner, "speedup": entry.speedup, "reason": entry.reason, "finalists": finalists}
    theirs = next((each["microseconds"] for each in finalists if each["contender"] == "inductor"), None)
    if theirs and entry.speedup:
        race["microseconds_saved"] = round(theirs - theirs / entry.speedup, 2) if entry.taken else 0
    return race


def measure(case, contenders, tilings):
    arguments = case.arguments().values()
    exact = [case.function(exact=True)(*(x.double() for x in arguments))]
    eager_error = harness.relative_error([case.function()(*arguments)], exact)
    compilers = {contender: functools.partial(harness.compile_with, contender) for contender in contenders}
    compilers |= {tiling: functools.partial(_forced, tiling) for tiling in tilings}
    runs, races, failures = {}, {}, {}
    for name, compiler in compilers.items():
        try:
            cutlass_backend.report(clear=True)
            run = functools.partial(compiler(case.function()), *arguments)
            if not (error := harness.relative_error([run()], exact)) <= 1.5 * eager_error:
                raise RuntimeError(f"it is wrong: its error is {error}, and eager's is {eager_error}")
            if report := cutlass_backend.report():
                races[name] = _race(report) | {"report_saving": getattr(report, "saving", None)}
            if name in tilings and name not in races.get(name, {}).get("winner", ""):
                raise RuntimeError(f"the kernel was not used: {races.get(name)}")
            runs[name] = harness.graphed(run, _CALLS)
        except Exception as error:
            traceback.print_exc(limit=-6)
            failures[name] = repr(error)[:300]

    loaded = sustained.under_load(runs, rounds=4, turn_seconds=0.6, calls=_CALLS)
    row = {"sustained": loaded, "burst": sustained.in_bursts(runs, calls=_CALLS), "race": races}
    if "inductor" in loaded:
        row["delivered"] = {c: sustained.compare(loaded["inductor"], loaded[c]) for c in loaded if c != "inductor"}
    if "ours" in loaded and (forced := [loaded[tiling]["microseconds"] for tiling in tilings if tiling in loaded]):
        row["ours_over_best_forced"] = round(loaded["ours"]["microseconds"] / min(forced), 4)
    return row | ({"failures": failures} if failures else {})


def _lines(name, row):
    for contender, loaded in row["sustained"].items():
        race, delivered = row["race"].get(contender, {}), row.get("delivered", {}).get(contender, {})
        yield {
            "work": name,
            "contender": contender,
            "burst us": row["burst"][contender],
            "sustained us": loaded["microseconds"],
            "range": f"{min(loaded['turns']):.1f}-{max(loaded['turns']):.1f}",
            "drift": loaded["drift"],
            "MHz": loaded.get("megahertz"),
            "W": loaded.get("watts"),
            "claimed": race.get("speedup"),
            "delivered": delivered.get("speedup"),
            "claimed us": race.get("microseconds_saved"),
            "report us": race.get("report_saving"),
            "delivered us": delivered.get("microseconds_saved"),
            "kernel": race.get("winner", "").removeprefix("cutlass_backend_")[:60],
        }


def run(names, contenders):
    if unknown := set(names) - set(_CASES):
        raise SystemExit(f"{', '.join(unknown)}: the workloads are {', '.join(_CASES)}")
    lines = []
    for name in names or _CASES:
        try:
            row = measure(_CASES[name], contenders, _FORCED.get(name, ()))
            lines += _lines(name, row)
        except Exception as error:
            traceback.print_exc(limit=-6)
            row = {"failures": {"all": repr(error)[:300]}}
        yield name, row
    print(harness.table(lines), flush=True)
