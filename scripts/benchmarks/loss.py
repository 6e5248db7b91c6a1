"""A head with its loss, forward and backward, under sustained load, beside its three GEMMs alone."""

import functools

import harness
import sustained
import torch
import torch.nn.functional as F
import workloads

_EXACT_TOKENS = 1024  # at a time, so that the reference fits in memory


def _loss(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target)


def _step(function, x, w, target):
    leaves = [each.detach().requires_grad_() for each in (x, w)]
    loss = function(*leaves, target)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


def _exact(x, w, target):
    wide, loss, of_x, of_w = w.float(), 0, [], 0
    for rows, wanted in zip(x.float().split(_EXACT_TOKENS), target.split(_EXACT_TOKENS), strict=True):
        own = [each * len(rows) / len(x) for each in _step(_loss, rows, wide, wanted)]
        loss, of_x, of_w = loss + own[0], [*of_x, own[1]], of_w + own[2]
    return [loss, torch.cat(of_x), of_w]


def _bare(x, w):
    logits = F.linear(x, w)
    return logits @ w, logits.T @ x


def measure(sizes, contenders, device="cuda"):
    tokens, vocabulary, width = sizes
    torch.manual_seed(0)
    x, w = (torch.randn(rows, width, device=device).bfloat16() for rows in (tokens, vocabulary))
    arguments = x, w.mul_(width**-0.5), torch.randint(vocabulary, (tokens,), device=device)
    torch._dynamo.reset()
    runs = {name: functools.partial(_step, harness.compile_with(name, _loss), *arguments) for name in contenders}
    row = harness.checked(runs, _exact(*arguments))
    timed = sustained.under_load(runs | {"cublas": functools.partial(_bare, x, w)}, rounds=4)
    times = row["microseconds"] = {name: each["microseconds"] for name, each in timed.items()}
    return row | {"time_over_cublas": {name: round(times[name] / times["cublas"], 3) for name in contenders}}


def run(names, contenders):
    for sizes in workloads.LOSS:
        if (name := "x".join(map(str, sizes))) in names or not names:
            yield name, measure(sizes, contenders)
