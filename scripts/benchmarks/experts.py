"""An expert block with its routing given, under sustained load: forward, in training, and for a few tokens."""

import functools
import statistics

import harness
import profiles
import sustained
import torch
import torch.nn.functional as F
import workloads

_FEW_TOKENS = 8


def block(x, choices, shares, gate_up, down):
    """In the steps that transformers takes: sort, gather, SwiGLU, weight, combine."""
    (tokens, chosen), count = choices.shape, len(gate_up)
    expert, order = choices.flatten().sort()
    ends = expert.float().histc(count, 0, count - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // chosen], gate_up.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends) * shares.flatten()[order, None]
    back = torch.empty_like(order).index_put_((order,), torch.arange(len(order), device=order.device))
    return rows[back].view(tokens, chosen, -1).sum(1)


def _arguments(tokens, width, inner, count, chosen, device):
    torch.manual_seed(0)
    shares, choices = torch.randn(tokens, count, device=device).softmax(-1).topk(chosen)
    shapes = (count, 2 * inner, width), (count, width, inner)
    weights = ((torch.randn(shape, device=device) / shape[-1] ** 0.5).bfloat16() for shape in shapes)
    return torch.randn(tokens, width, device=device).bfloat16(), choices, shares.bfloat16(), *weights


def _exact(x, choices, shares, gate_up, down):
    """One expert at a time, in the arguments' own type."""
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, place = (choices == expert).nonzero().T
        gate, up = F.linear(x[token], first).chunk(2, -1)
        total = total.index_add(0, token, F.linear(F.silu(gate) * up, second) * shares[token, place, None])
    return total


def _step(function, arguments, training, direction):
    leaves = [x.detach().requires_grad_(training and x.is_floating_point()) for x in arguments]
    y = function(*leaves)
    gradients = (
        torch.autograd.grad(y, [x for x in leaves if x.requires_grad], direction.to(y.dtype)) if training else ()
    )
    return [y.detach(), *gradients]


def _dense(arguments, training):
    """The same multiplications as `bmm`s of equal groups, with nothing around them."""
    x, choices, _, *weights = arguments
    rows, calls = choices.numel() // len(weights[0]), []
    for w in weights:
        given, result = (torch.randn(len(w), rows, width, device=x.device).bfloat16() for width in w.shape[:0:-1])
        calls += [(given, w.mT), (result, w), (result.mT, given)][: 3 if training else 1]
    return lambda: [torch.bmm(a, b) for a, b in calls]


def measure(sizes, training, contenders, device="cuda"):
    arguments = _arguments(*sizes, device)
    direction = torch.randn_like(arguments[0])
    exact = _step(_exact, [x.float() if x.is_floating_point() else x for x in arguments], training, direction)
    torch._dynamo.reset()
    compiled = {name: harness.compile_with(name, block) for name in contenders}
    runs = {name: functools.partial(_step, each, arguments, training, direction) for name, each in compiled.items()}
    row = harness.checked(runs, exact)
    timed = sustained.under_load(runs | {"bmm": _dense(arguments, training)}, rounds=4)
    times = row["microseconds"] = {name: each["microseconds"] for name, each in timed.items()}
    row["share_of_bmm_rate"] = {name: round(times["bmm"] / times[name], 3) for name in contenders}
    return row | {"speedup": round(times[contenders[0]] / times[contenders[-1]], 3)}


def measure_decoding(sizes, contenders):
    """Under a CUDA graph. The chosen experts' weights are several times as large as L2."""
    arguments = _, choices, _, *weights = _arguments(_FEW_TOKENS, *sizes[1:], "cuda")
    exact = _exact(*(x.float() if x.is_floating_point() else x for x in arguments))
    torch._dynamo.reset()
    runs = {name: functools.partial(harness.compile_with(name, block), *arguments) for name in contenders}
    row = harness.checked({name: lambda run=run: [run()] for name, run in runs.items()}, [exact])
    timed = sustained.under_load({name: harness.graphed(run, 1) for name, run in runs.items()}, 2, turn_seconds=0.1)
    times = row["microseconds"] = {name: each["microseconds"] for name, each in timed.items()}
    least = len(choices.unique()) * sum(w[0].nbytes for w in weights) / harness.copy_bandwidth()
    ours = sum(time for name, time in profiles.launches(runs[contenders[-1]]) if profiles.kind_of(name) == "our_gemms")
    row["share_of_copy_bandwidth"] = {name: round(least / time, 3) for name, time in times.items()}
    row["share_of_copy_bandwidth"]["our GEMMs alone"] = round(least / ours, 3) if ours else None
    return row | {"speedup": round(times[contenders[0]] / times[contenders[-1]], 3)}


_MODES = {
    "forward": functools.partial(measure, training=False),
    "training": functools.partial(measure, training=True),
    "decoding": measure_decoding,
}


def run(names, contenders):
    for mode in names or _MODES:
        speedups = []
        for sizes in workloads.EXPERTS:
            row = _MODES[mode](sizes, contenders=contenders)
            speedups.append(row["speedup"])
            yield f"{mode}_{'x'.join(map(str, sizes))}", row
        yield f"{mode}_geomean", {"geomean": round(statistics.geometric_mean(speedups), 3)}
