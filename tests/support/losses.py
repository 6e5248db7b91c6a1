"""Heads whose logits only give one log-probability for each token."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.support import cases
from tests.support.cases import r
from tests.support.forms import to
from tests.support.numerics import relative_error

TOKENS, WIDTH, VOCABULARY = 200, 64, 512


def take_any_size(monkeypatch, exponentials):
    monkeypatch.setattr(exponentials, "_LEAST_BYTES", 0)
    monkeypatch.setattr(exponentials, "_NARROW_PASSES", 0)


def with_gradients(function):
    def step(*given):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        leaves = [x for x in arguments if x.is_floating_point()]
        results = tree_leaves(function(*arguments))
        gradients = torch.autograd.grad(sum(result.sum() for result in results if result.requires_grad), leaves)
        return [x.detach() for x in (*results, *gradients)]

    return step


def head(tokens=TOKENS, vocabulary=VOCABULARY, spread=1):
    """Many tokens share a target, and some are ignored."""
    targets = torch.randint(vocabulary, (tokens,), device=cases.DEVICE)
    targets[::3], targets[1::10] = vocabulary - 1, -100
    return r(tokens, WIDTH), r(vocabulary, WIDTH) * spread / 8, targets


def _logits(x, w, bias=None):
    return to(F.linear(x, w, bias), torch.float32)


def mean(x, w, targets, bias=None, **options):
    return F.cross_entropy(_logits(x, w, bias), targets, **options)


def _each(*arguments):
    return mean(*arguments, reduction="none")


def _confident(vocabulary=VOCABULARY):
    x, w, targets = head(vocabulary=vocabulary)
    return _each, (x + 12 * w[targets], w, targets)


def _capped(x, w, targets):
    return F.cross_entropy(to(torch.tanh(F.linear(x, w) / 30) * 30, torch.float32), targets, reduction="none")


def _shifted(offset):
    x, w, targets = head(spread=30)
    w[7] = 0
    return _each, (x, w, targets, r(VOCABULARY) * 0 + offset)


def _preferred(x, w, targets):
    log_probabilities = _logits(x.view(2, -1, WIDTH), w).log_softmax(-1)
    sums = log_probabilities.gather(-1, targets.abs().view(2, -1, 1)).sum((1, 2))
    return F.logsigmoid((sums[0] - sums[1]) / 100)


def _tied(_, w, targets):
    return mean(F.embedding(targets.abs().roll(1), w) * 4, w, targets) + _.sum()


# name: what makes a function and its arguments
CASES = {
    "mean": lambda: (mean, head(256)),
    "sum": lambda: (lambda *xs: mean(*xs, reduction="sum"), head()),
    "each": lambda: (_each, head()),
    "confident": _confident,
    "in bf16": lambda: (lambda x, w, t: F.cross_entropy(F.linear(x, w), t), head()),
    "scaled": lambda: (lambda x, w, t: F.cross_entropy(to(F.linear(x, w) / 4, torch.float32) * 1.5, t), head()),
    "weights by column": lambda: (lambda x, w, t: F.cross_entropy(to(x @ w.view(WIDTH, -1), torch.float32), t), head()),
    "odd vocabulary": lambda: (mean, head(vocabulary=531)),
    "odd vocabulary with a bias": lambda: (mean, (*head(vocabulary=531), r(531))),
    "overflowing": lambda: _shifted(0),
    "overflowing and negative": lambda: _shifted(-300),
    "smoothed": lambda: (lambda *xs: mean(*xs, label_smoothing=0.2), (*head(vocabulary=531), r(531))),
    "soft-capped": lambda: (_capped, head(spread=20)),
    "soft-capped, confident and odd": lambda: (_capped, _confident(531)[1]),
    "logits returned": lambda: (lambda x, w, t: (F.cross_entropy(y := _logits(x, w), t), y.detach()), head()),
    "preferred": lambda: (_preferred, head()),
    "tied": lambda: (_tied, head()),
}


def gradient_errors(compiled_mean):
    """The error of each gradient over eager's, with a vocabulary that makes as many chunks as a real one."""
    torch.manual_seed(0)
    x, w, targets = r(128, WIDTH), r(3072, WIDTH) / 8, torch.randint(3072, (128,), device=cases.DEVICE)
    exact = with_gradients(mean)(x.double(), w.double(), targets)[1:]
    ours, eager = (with_gradients(function)(x, w, targets)[1:] for function in (compiled_mean, mean))
    return [relative_error(a, right) / relative_error(b, right) for a, b, right in zip(ours, eager, exact, strict=True)]
