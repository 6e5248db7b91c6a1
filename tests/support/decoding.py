"""The small kernels around a decoding step's GEMMs: the norm before, and the write to a key-value cache after."""

import torch
import torch.nn.functional as F

from tests.support import cases, heads, quantised
from tests.support.cases import r
from tests.support.forms import to

WIDTH, HEAD, LENGTH = 328, 64, 24


def gemma_normed(x, gain):
    wide = to(x, torch.float32)
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-5) * (1 + to(gain, torch.float32))).to(x.dtype)


def torch_normed(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def _with_outliers(*shape, dtype=torch.bfloat16):
    x = r(*shape, dtype=dtype)
    x[..., 5] *= 300
    return x


def _after(norm, function, *weights, rows=(2, 3), width=WIDTH, dtype=torch.bfloat16):
    arguments = (_with_outliers(*rows, width, dtype=dtype), r(width, dtype=dtype), *weights)
    return lambda x, gain, *others: function(norm(x, gain), *others), arguments


def _swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _projections(x, *weights):
    return [F.linear(x, w) for w in weights]


def _narrow(name, rows):
    function, arguments, _ = quantised.CASES[name]
    x, *weights = arguments(rows)
    return _after(heads.normed, function, *weights, rows=(rows,), width=x.shape[-1])


# name: what makes a function and its arguments
NORMS = {
    "norm of one row": lambda: _after(heads.normed, F.linear, r(200, WIDTH), rows=(1, 1)),
    "norm of 64 rows": lambda: _after(heads.normed, F.linear, r(200, WIDTH), r(200), rows=(64,)),
    "norm of long rows": lambda: _after(
        heads.normed, F.linear, r(72, 4360).half(), rows=(17,), width=4360, dtype=torch.float16
    ),
    "gemma's norm": lambda: _after(gemma_normed, _swiglu, r(136, WIDTH) / 8, r(136, WIDTH) / 8),
    "torch's norm": lambda: _after(torch_normed, F.linear, r(200, WIDTH).half(), rows=(40,), dtype=torch.float16),
    "norm before siblings": lambda: _after(heads.normed, _projections, *(r(n, WIDTH) for n in (256, 64, 64))),
    "norm before int4": lambda: _narrow("gated int4", 2),
    "norm before int8": lambda: _narrow("sibling int8", 24),
}


def positions(*numbers, dtype=torch.int64):
    return torch.tensor(numbers, dtype=dtype, device=cases.DEVICE)


def cache(batch, count, width=HEAD):
    return r(batch, count, LENGTH, width)


def read(kept):
    """Stands for attention."""
    return kept.cumsum(2)


def written(x, w, kept, at):
    return read(kept.index_copy_(2, at, heads.project(x, w, kept.shape[-1])))


def _from_a_counter(x, w, kept, count):
    result = written(x, w, kept, torch.arange(x.shape[1], device=x.device) + count)
    count.add_(x.shape[1])
    return result


def _by_token(x, w, bias, kept, at):
    kept[:, at] = F.linear(x, w, bias).unflatten(-1, kept.shape[2:])
    return read(kept)


def sliced(qkv):
    """As Phi-3 does."""
    return qkv[..., : 4 * HEAD], qkv[..., 4 * HEAD : 6 * HEAD], qkv[..., 6 * HEAD :]


def _split(qkv):
    return qkv.split([4 * HEAD, 2 * HEAD, 2 * HEAD], -1)


# For each kind of weights: the linear layer, the tensors of one that has n columns, and its number of terms.
LINEARS = {
    "bf16": (F.linear, lambda n, k=WIDTH: (r(n, k) / 8,), WIDTH),
    "biased": (F.linear, lambda n, k=WIDTH: (r(n, k) / 8, r(n)), WIDTH),
    "int4": (quantised.int4_linear, lambda n, k=1024: quantised.int4_weights(n, k, 128), 1024),
    "int8": (quantised.cast_linear, lambda n, k=320: (quantised.int8(n, k), r(n) / 1024), 320),
}


def layer(batch, *at, kind="bf16", cut=None):
    """A norm, Q, K and V with their rotary embedding, and two caches. With `cut`, the three have one weight."""
    linear, weights, width = LINEARS[kind]
    given = [weights(n * HEAD) for n in ((8,) if cut else (4, 2, 2))]
    each = len(given[0])

    def function(x, gain, cos, sin, at, keys, values, *tensors):
        x = heads.normed(x, gain)
        projected = [linear(x, *tensors[i : i + each]) for i in range(0, len(tensors), each)]
        q, k, v = (y.unflatten(-1, (-1, HEAD)).transpose(1, 2) for y in (cut(*projected) if cut else projected))
        q, k = (heads.by_halves(y, cos, sin) for y in (q, k))
        return read(q), read(keys.index_copy_(2, at, k)), read(values.index_copy_(2, at, v))

    tables, caches = (r(1, 1, len(at), HEAD) for _ in "cs"), (cache(batch, 2), cache(batch, 2))
    tensors = (tensor for own in given for tensor in own)
    return function, (r(batch, len(at), width), r(width), *tables, positions(*at), *caches, *tensors)


def between(norm, reader, rows, kind="bf16", widths=(136,), outlier=300, k=320):
    """A projection with its residual, a norm, and projections of that, whose results `reader` takes."""
    linear, weights, _ = LINEARS[kind]
    k = 1024 if kind == "int4" else k
    given = [weights(n, k) for n in (k, *widths)]
    each = len(given[0])

    def function(x, residual, gain, *tensors):
        first, *others = (tensors[i : i + each] for i in range(0, len(tensors), each))
        x = residual + linear(x, *first)
        y = norm(x, gain)
        return x, reader(*(linear(y, *own) for own in others))

    residual, gain = r(*rows, k), r(k)
    residual[..., 5] *= outlier
    gain[7] = 0
    return function, (r(*rows, k), residual, gain, *(tensor for own in given for tensor in own))


def _gate(gate, up):
    return F.silu(gate) * up


# Each is two launches.
DEFERRED = {
    "deferred": lambda: between(heads.normed, torch.relu, (2, 100)),
    "deferred, few rows": lambda: between(torch_normed, torch.relu, (12,), "biased"),
    "deferred, gated": lambda: between(gemma_normed, _gate, (70,), widths=(136, 136)),
    "deferred, siblings": lambda: between(heads.normed, lambda *ys: ys, (300,), widths=(256, 64, 64)),
    "deferred, gated int4": lambda: between(heads.normed, _gate, (2, 1), "int4", widths=(136, 136)),
    "deferred, sibling int8": lambda: between(heads.normed, lambda *ys: ys, (75,), "int8", widths=(256, 64, 64)),
}


CACHES = {
    "cache for one token": lambda: (written, (r(3, 1, WIDTH), r(3 * HEAD, WIDTH), cache(3, 3), positions(LENGTH - 1))),
    "cache in any order": lambda: (written, (r(7, 3, WIDTH), r(160, WIDTH), cache(7, 2, 80), positions(9, 0, 4))),
    "cache from a counter": lambda: (_from_a_counter, (r(2, 4, WIDTH), r(128, WIDTH), cache(2, 2), positions(7)[0])),
    "cache by token": lambda: (
        _by_token,
        (r(2, 2, WIDTH), r(96, WIDTH), r(96), r(2, LENGTH, 3, 32), positions(3, -1, dtype=torch.int32)),
    ),
    "norm, qkv and cache": lambda: layer(1, 5),
    "norm, qkv and cache, batched": lambda: layer(5, 5, 6, 7, 8),
    "norm, int4 qkv and cache": lambda: layer(8, 5, kind="int4"),
    "norm, int8 qkv and cache": lambda: layer(9, 5, 6, 7, 8, kind="int8"),
    "norm, fused qkv and cache": lambda: layer(2, 5, cut=sliced),
    "norm, split qkv and cache": lambda: layer(2, 5, 6, kind="biased", cut=_split),
    "norm, fused int4 qkv and cache": lambda: layer(1, 5, kind="int4", cut=sliced),
}

CASES = NORMS | CACHES


def words(name):
    """From the name of its kernel."""
    return [f"_{word}" for word in ("norm", "cache") if word in name]
