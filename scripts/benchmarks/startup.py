"""Seconds from torch.compile to the first result, in a new process: with all caches empty, then with them filled."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads


def first_call(name, contender):
    import harness
    import torch

    if name in workloads.MODELS:
        model, example, training = harness.build_model(name)
    else:
        expression, *sizes = harness.GEMMS[name]
        arguments = harness.gemm_arguments(*sizes)
    torch.cuda.synchronize()
    start = time.perf_counter()
    if name in workloads.MODELS:
        harness.step(harness.compile_with(contender, model), example, training)
    else:
        harness.compile_with(contender, harness.gemm_function(expression))(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def in_new_process(name, contender, caches):
    folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "CUTLASS_BACKEND_CACHE_DIR": "ours"}
    environment = os.environ | {variable: str(caches / folder) for variable, folder in folders.items()}
    environment["CUDA_CACHE_PATH"] = str(caches / "cuda")
    done = subprocess.run(
        [sys.executable, __file__, name, contender], env=environment, stdout=subprocess.PIPE, check=True
    )
    return round(float(done.stdout.split()[-1]), 1)


def run(names, contenders, keep=None, warm=True):
    """With `keep`, the caches are left there, one folder for each workload and contender."""
    for name in names or [*workloads.FUSED, "vit_infer"]:
        row = {"cold": {}, "warm": {}}
        for contender in contenders:
            with tempfile.TemporaryDirectory() as scratch:
                caches = Path(tempfile.mkdtemp(prefix=f"{name}_{contender}_", dir=keep or scratch))
                for state in ("cold", "warm") if warm else ("cold",):
                    row[state][contender] = in_new_process(name, contender, caches)
        yield name, row


if __name__ == "__main__":
    print(first_call(*sys.argv[1:]))
