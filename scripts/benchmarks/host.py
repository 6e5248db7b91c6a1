"""Microseconds of host time for one call, without CUDA graphs, on a GEMM so small that the GPU keeps up."""

import statistics
import time

import torch

import cutlass_backend
from cutlass_backend.runtime.dispatch import FusedGemm

_CALLS = 200


def _host_time(run):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    return (time.perf_counter() - start) / _CALLS * 1e6


def run(names, contenders):
    a, b, out = (torch.randn(256, 256, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    bias = out[0].clone()
    runs = {"torch.mm(out=)": lambda: torch.mm(a, b, out=out)}
    for family in {"lean", "collective"}.intersection(contenders) or {"lean"}:
        tuned = cutlass_backend.tune(lambda a, b, c: a @ b + c, a, b, bias, contenders=[family], max_candidates=1)
        for shapes in ("static", "dynamic"):
            gemm = FusedGemm(tuned.program, fixed=shapes == "static")  # what Inductor's generated code calls
            runs[f"{family}, {shapes} shapes"] = lambda gemm=gemm: gemm(a, b, bias, out)
    rounds = [{name: _host_time(each) for name, each in runs.items()} for _ in range(21)]
    yield "microseconds", {name: round(statistics.median(lap[name] for lap in rounds), 2) for name in runs}
