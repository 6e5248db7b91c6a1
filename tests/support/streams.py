"""Joint attention: streams of tokens that have their own projections, and are joined before their rotary embedding."""

import torch
import torch.nn.functional as F

from tests.support import heads
from tests.support.cases import r
from tests.support.forms import to

WIDTH, HEADS, HEAD = 1024, 2, 64  # as in a model, the weights take most of the memory, so its limit cuts no epilogue


def arguments(lengths=(8, 24), batch=1):
    """The streams; for each of them the weights of Q, K and V; the norms' weights; and the tables."""
    streams = [r(batch, tokens, WIDTH) for tokens in lengths]
    weights = [[r(HEADS * HEAD, WIDTH) / 32 for _ in "qkv"] for _ in lengths]
    return streams, weights, [r(HEAD) for _ in lengths], *(r(sum(lengths), 1, HEAD) for _ in "cs")


def joined(streams, weights, gains, which=0):
    """As (batch, token, head, column). V has no norm."""
    pieces = [F.linear(x, w[which]).unflatten(-1, (-1, HEAD)) for x, w in zip(streams, weights, strict=True)]
    return torch.cat(pieces if which == 2 else [*map(heads.normed, pieces, gains)], 1)


def attention(rotate=heads.by_alternate_columns):
    def function(streams, weights, gains, cos, sin):
        q, k, v = (joined(streams, weights, gains, which) for which in range(3))
        return F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        )

    return function


def _as_in_flux(q, cos, sin):
    real, imaginary = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], -1).flatten(3)
    return (to(q, torch.float32) * cos + to(turned, torch.float32) * sin).to(q.dtype)


ROTATIONS = {
    "as in FLUX": _as_in_flux,
    "halves": heads.by_halves,
    "pairs": heads.by_pairs,
    "part of a head": heads.in_part(heads.by_halves),
}
