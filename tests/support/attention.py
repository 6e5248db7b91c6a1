"""Attention with fewer heads of keys than of queries, which repeats them as transformers does. And its masks."""

import torch
import torch.nn.functional as F

from cutlass_backend.inductor.aten.symbolic import named_arguments
from tests.support.cases import r

HEADS, GROUPS, WIDTH = 8, 2, 64


def repeated(heads):
    batch, groups, *rest = heads.shape
    return heads[:, :, None].expand(batch, groups, HEADS // groups, *rest).reshape(batch, HEADS, *rest)


def attention(repeat=repeated, finish=lambda y, keys: y, masked=False):
    def function(x, memory, wq, wk, wv):
        pairs = ((x, wq), (memory, wk), (memory, wv))
        q, k, v = (F.linear(each, w).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for each, w in pairs)
        mask = (torch.arange(k.shape[2], device=x.device) % 3 > 0).expand(len(x), 1, q.shape[2], -1) if masked else None
        return finish(F.scaled_dot_product_attention(q, keys := repeat(k), repeat(v), mask), keys)

    return function


def arguments(queries=48, keys=80):
    return r(2, queries, 128), r(2, keys, 128), *(r(heads * WIDTH, 128) for heads in (HEADS, GROUPS, GROUPS))


def heads_of_keys(graphs):
    """For each attention op, forward or backward."""
    nodes = [node for graph in graphs for node in graph.nodes if "_scaled_dot_product" in str(node.target)]
    return [node.args[1 + ("backward" in str(node.target))].meta["val"].shape[1] for node in nodes]


def _positions(x):
    return torch.arange(x.shape[1], device=x.device)


def _causal(x):
    return _positions(x)[:, None] >= _positions(x)


def _unless_packed(x, step=1):
    """As transformers has it: a query sees no key from before a jump in the positions."""
    positions = (step * _positions(x) if step != 1 else _positions(x)).expand(len(x), -1)
    sequence = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    batch, at = torch.arange(len(x), device=x.device)[:, None, None, None], _positions(x)
    return _causal(x) & (sequence[batch, at[:, None]] == sequence[batch, at])


def _additive(visible, x, hidden=-torch.inf):
    return torch.zeros_like(visible, dtype=x.dtype).masked_fill(~visible, hidden)


def _padded(x):
    """The first keys are hidden, so the first queries see nothing."""
    return _causal(x) & ((x[:, None, None, :, 0] > -0.3) & (_positions(x) > 2))


# What attention is left with: no mask, its mask and `is_causal`, or its mask alone.
FLAG, BOTH, MASK = (False, True), (True, True), (True, False)

MASKS = {
    "comparison": (_causal, FLAG),
    "tril": (lambda x: x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(), FLAG),
    "triu": (lambda x: x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1), FLAG),
    "finite": (lambda x: _additive(_causal(x), x, torch.finfo(x.dtype).min), FLAG),
    "not packed": (_unless_packed, FLAG),
    "long window": (lambda x: _causal(x) & (_positions(x) > _positions(x)[:, None] - x.shape[1]), FLAG),
    "short window": (lambda x: _causal(x) & (_positions(x) > _positions(x)[:, None] - x.shape[1] + 1), BOTH),
    "packed": (lambda x: _unless_packed(x, step=2), BOTH),
    "padded": (_padded, BOTH),
    "padded, finite": (lambda x: _additive(_padded(x), x, -1e5), MASK),
    "short window, finite": (lambda x: _additive(MASKS["short window"][0](x), x, -1e9), BOTH),
    "one key ahead": (lambda x: _positions(x)[:, None] + 1 >= _positions(x), MASK),
    "the future": (lambda x: _causal(x).T.contiguous(), MASK),
    "a prefix": (lambda x: _causal(x) | (_positions(x) < 4), MASK),
    "mild": (lambda x: _additive(_causal(x), x, -2.0), MASK),
    "a bias": (lambda x: _additive(_causal(x), x) + x[:, None, None, :, 0].detach(), MASK),
}


def masked_attention(mask):
    def function(x, wq, wk, wv):
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for w in (wq, wk, wv))
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask(x))

    return function


def self_arguments(tokens=48):
    x, _, *weights = arguments(tokens)
    return x, *(w / 4 for w in weights)


def masking(graphs):
    """For each attention op, forward or backward: whether it has a mask, and whether it is causal."""
    nodes = [node for graph in graphs for node in graph.nodes if "_scaled_dot_product" in str(node.target)]
    given = map(named_arguments, nodes)
    return [(each.get("attn_bias", each.get("attn_mask")) is not None, each["is_causal"]) for each in given]
