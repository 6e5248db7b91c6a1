"""One GEMM with narrow weights or block scales, under CUDA graphs and sustained load, beside cuBLAS in bf16.

Each kind gives a function, its arguments with the activations first, and the fp32 matrices that they stand for.
"""

import itertools
import math
import statistics

import harness
import sustained
import torch
import torch.nn.functional as F
import workloads

_GROUP = _BLOCK = 128
_FEW_ROWS, _TIMES_L2 = 256, 10


def _int8(m, n, k, device):
    x, w = torch.randn(m, k, device=device).bfloat16(), torch.randint(-127, 128, (n, k), device=device).char()
    scale = ((1 + torch.rand(n, device=device)) / 100 / k**0.5).bfloat16()
    return (
        lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale,
        (x, w, scale),
        (x.float(), w * scale.float()[:, None]),
    )


def _fp8(m, n, k, device):
    """As torchao's weight-only FP8 has it."""
    x, w = torch.randn(m, k, device=device).bfloat16(), torch.randn(n, k, device=device).to(torch.float8_e4m3fn)
    scale = (1 + torch.rand(n, 1, device=device)) / k**0.5
    return lambda x, w, scale: x @ (w.float() * scale).to(x.dtype).T, (x, w, scale), (x.float(), w.float() * scale)


def _int4(m, n, k, device):
    x, q = torch.randn(m, k, device=device).bfloat16(), torch.randint(16, (n, k), device=device)
    scales = (torch.randn(k // _GROUP, n, 2, device=device) / 4 / k**0.5).bfloat16()
    scale, zero = scales.float().repeat_interleave(_GROUP, 0).permute(2, 1, 0)
    words = torch._convert_weight_to_int4pack((q[:, ::2] << 4 | q[:, 1::2]).byte(), 8)
    exact = x.float(), (q - 8) * scale + zero
    return lambda x, w, scales: torch._weight_int4pack_mm(x, w, _GROUP, scales), (x, words, scales), exact


def _block_fp8(m, n, k, device):
    def function(x, x_scales, w, w_scales):
        return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16)

    x, w = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scales = 1 + torch.rand(k // _BLOCK, m, device=device).T
    w_scales = (1 + torch.rand(n // _BLOCK, k // _BLOCK, device=device)) / k**0.5
    exact_x = x.float() * x_scales.repeat_interleave(_BLOCK, 1)
    exact_w = w.float() * w_scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return function, (x, x_scales, w, w_scales), (exact_x, exact_w)


KINDS = {
    "int8": (_int8, workloads.NARROW_WEIGHTS),
    "fp8": (_fp8, workloads.NARROW_WEIGHTS),
    "int4": (_int4, workloads.NARROW_WEIGHTS),
    "int4_prefill": (_int4, [(m, 14336, 4096) for m in (128, 512, 4096)]),
    "block_fp8": (_block_fp8, workloads.BLOCK_FP8),
}


def _graphed(function, arguments):
    """A run, and the arguments of each of its calls, which must outlive it. With few rows, the weights rotate."""
    (x, *weights), l2_bytes = arguments, torch.cuda.get_device_properties().L2_cache_size
    copies = math.ceil(_TIMES_L2 * l2_bytes / sum(w.nbytes for w in weights)) if len(x) <= _FEW_ROWS else 1
    calls = [(x, *(w.clone() for w in weights)) for _ in range(copies)]
    pending = itertools.cycle(calls)
    return harness.graphed(lambda: function(*next(pending)), copies), calls


def measure(kind, sizes, contenders):
    """The first contender sets the standard of accuracy."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    function, arguments, (x, w) = KINDS[kind][0](*sizes, "cuda")
    exact, row = x.double() @ w.double().T, {"error": {}, "kernels": {}}
    runs = {"cublas": _graphed(F.linear, (x.bfloat16(), w.bfloat16().contiguous()))}
    for name in contenders:
        compiled = harness.compile_with(name, function)
        row["error"][name] = round(harness.relative_error([compiled(*arguments)], [exact]), 6)
        row["kernels"][name] = " + ".join(map(harness.describe, harness.outcomes()))
        runs[name] = _graphed(compiled, arguments)
    if not all(error <= 1.5 * row["error"][contenders[0]] for error in row["error"].values()):
        row["failures"] = {"accuracy": row["error"]}
    turn = 0.04 if len(x) <= _FEW_ROWS else 0.2  # with few rows the card stays below its power limit
    timed = sustained.under_load({name: run for name, (run, _) in runs.items()}, rounds=4, turn_seconds=turn)
    times = row["microseconds"] = {name: round(timed[name]["microseconds"] / len(runs[name][1]), 2) for name in runs}
    if len(x) <= _FEW_ROWS:
        moved = sum(each.nbytes for each in arguments) + 2 * exact.numel()
        shares = {name: moved / times[name] / harness.copy_bandwidth() for name in contenders}
        row["share_of_copy_bandwidth"] = {name: round(share, 3) for name, share in shares.items()}
    return row | {f"over_{name}": round(times[name] / times[contenders[-1]], 3) for name in ("cublas", contenders[0])}


def run(names, contenders):
    for kind in names or KINDS:
        speedups = []
        for sizes in KINDS[kind][1]:
            row = measure(kind, sizes, contenders)
            speedups.append(row["over_cublas"])
            yield f"{kind}_{'x'.join(map(str, sizes))}", row
        yield f"{kind}_geomean", {"over_cublas": round(statistics.geometric_mean(speedups), 3)}
