"""Functions that concatenate a GEMM's result with other tensors."""

import torch
import torch.nn.functional as F

from tests.support.cases import r

N, K = 64, 96


def arguments(batch=3, tokens=40):
    return r(batch, tokens, K), r(N, K), r(N, K), r(batch, tokens, N)


def _two_streams(x, w, v, other):
    """As in a diffusion model's joint attention."""
    text, image = (F.linear(each, weights).unflatten(-1, (2, -1)) for each, weights in ((x[:1], w), (x[2:, 8:], v)))
    return torch.cat([text, image], 1)


def _second_output(x, w, v, other):
    y = F.linear(x, w)
    return y, torch.cat([other, y.sigmoid()], -1)


def _shared_neighbour(x, w, v, other):
    doubled = other * 2
    return doubled, torch.cat([doubled, F.linear(x, w), doubled], -1)


# name: (function, how many pieces our kernels store)
CASES = {
    "beside an input": (lambda x, w, v, other: torch.cat([other, F.gelu(F.linear(x, w))], -1), 1),
    "before a computed piece": (lambda x, w, v, other: torch.cat([F.linear(x, w), other.relu()], -1), 1),
    "siblings": (lambda x, w, v, other: torch.cat([F.linear(x, w), F.linear(x, v)], -1), 2),
    "along the batch": (lambda x, w, v, other: torch.cat([other, F.linear(x, w).relu()]), 1),
    "a batch of products": (lambda x, w, v, other: torch.cat([other[:, :8], (x @ x.mT @ other).relu()], 1), 1),
    "two streams": (_two_streams, 2),
    "a second output": (_second_output, 1),
    "a neighbour that is returned too": (_shared_neighbour, 1),
}
