"""The kernels that a piece of work launches, sorted into kinds by their names."""

import collections
import re

import torch
from torch.profiler import ProfilerActivity, profile

# The first match counts. Triton's kernels come early, as they are named after the ops beside them too.
_PATTERNS = [
    ("pointwise", r"^(cutlass_backend_pointwise|triton_poi|triton_for)"),
    ("our_gemms", r"^cutlass_backend_"),
    ("reductions", r"^triton_(red|per|spl)"),
    ("attention", r"flash|fmha|sdpa|attention|cudnn"),
    ("library_gemms", r"nvjet|gemm|gemv|cublas|cutlass|xmma|splitk|^triton_tem"),
    ("pointwise", r"elementwise"),
    ("reductions", r"reduce|softmax|norm"),
]
KINDS = ("our_gemms", "library_gemms", "attention", "pointwise", "reductions", "other")


def kind_of(kernel):
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, kernel.lower())), "other")


def launches(run):
    """The name and microseconds of each kernel that `run` launches. Without a GPU, torch's ops stand in for them."""
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    if not on_gpu:
        return [(event.name, event.self_cpu_time_total) for event in profiler.events()]
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [(event.name, event.time_range.elapsed_us()) for event in events if not event.is_user_annotation]


def summary(launched):
    """Microseconds and launches for each kind, and for each kernel, the longest first."""
    by_kernel = collections.defaultdict(list)
    for name, microseconds in launched:
        by_kernel[name].append(microseconds)
    kernels = [
        {"name": name[:160], "kind": kind_of(name), "microseconds": round(sum(times), 1), "launches": len(times)}
        for name, times in sorted(by_kernel.items(), key=lambda pair: -sum(pair[1]))
    ]

    def totals(field):
        return {kind: round(sum(each[field] for each in kernels if each["kind"] == kind), 1) for kind in KINDS}

    return {"microseconds": totals("microseconds"), "launches": totals("launches"), "kernels": kernels}
