"""Attention with fewer heads of keys than of queries, which repeats them as transformers does."""

import torch
import torch.nn.functional as F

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
