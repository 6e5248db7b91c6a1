"""Seconds from torch.compile to the first result, in a new process: with all caches empty, then with them filled."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import children
import workloads

_WARM_ROUNDS = 5  # a warm start is short, so one reading of it says little


def first_call(name, contender):
    import cases
    import harness
    import torch

    if name in workloads.MODELS:
        model, example, training = harness.build_model(name)
    else:
        arguments = cases.CASES[name].arguments().values()
    torch.cuda.synchronize()
    start = time.perf_counter()
    if name in workloads.MODELS:
        harness.step(harness.compile_with(contender, model), example, training)
    else:
        harness.compile_with(contender, cases.CASES[name].function())(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def in_new_process(name, contender, caches):
    environment = os.environ | children.cache_variables(caches)
    done = subprocess.run([sys.executable, __file__, name, contender], env=environment, stdout=subprocess.PIPE)
    return None if done.returncode else round(float(done.stdout.split()[-1]), 2)


def measure(name, contenders, folder, warm):
    caches = {c: Path(tempfile.mkdtemp(prefix=f"{name}_{c}_", dir=folder)) for c in contenders}

    def lap():
        return {contender: in_new_process(name, contender, caches[contender]) for contender in contenders}

    laps = [lap() for _ in range(1 + _WARM_ROUNDS * warm)]
    failures = {c: "its process failed" for each in laps for c, seconds in each.items() if seconds is None}
    row = {"cold": laps[0]}
    if warm:
        row["warm_rounds"] = {c: [each[c] for each in laps[1:]] for c in contenders if c not in failures}
        row["warm"] = {c: statistics.median(rounds) for c, rounds in row["warm_rounds"].items()}
    return row | ({"failures": failures} if failures else {})


def run(names, contenders, keep=None, warm=True):
    """With `keep`, the caches are left there, one folder for each workload and contender."""
    for name in names or [*workloads.FUSED, "vit_infer"]:
        with tempfile.TemporaryDirectory() as scratch:
            yield name, measure(name, contenders, keep or scratch, warm)


if __name__ == "__main__":
    print(first_call(*sys.argv[1:]))
