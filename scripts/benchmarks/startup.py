"""Seconds from torch.compile to the first result, in a new process: with all caches empty, then with them filled."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUTLASS_BACKEND_CACHE_DIR": "ours",
    "CUDA_CACHE_PATH": "cuda",
}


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
    environment = os.environ | {variable: str(caches / folder) for variable, folder in _CACHES.items()}
    done = subprocess.run([sys.executable, __file__, name, contender], env=environment, stdout=subprocess.PIPE)
    return None if done.returncode else round(float(done.stdout.split()[-1]), 1)


def run(names, contenders, keep=None, warm=True):
    """With `keep`, the caches are left there, one folder for each workload and contender."""
    for name in names or [*workloads.FUSED, "vit_infer"]:
        row = {"cold": {}, "warm": {}}
        for contender in contenders:
            with tempfile.TemporaryDirectory() as scratch:
                caches = Path(tempfile.mkdtemp(prefix=f"{name}_{contender}_", dir=keep or scratch))
                for state in ("cold", "warm") if warm else ("cold",):
                    row[state][contender] = in_new_process(name, contender, caches)
            if row["cold"][contender] is None:
                row.setdefault("failures", {})[contender] = "its process failed"
        yield name, row


if __name__ == "__main__":
    print(first_call(*sys.argv[1:]))
