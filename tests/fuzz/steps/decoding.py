"""Steps of a decoder: a norm before GEMMs, writes to a key-value cache, and their near misses."""

from tests.fuzz.steps.parts import activated, activations, require, step


def _normed(d, x):
    gain, wide = d.input(x.shape[-1:]), d.let(f"{x}.float()")
    factor = f"({wide}.pow(2).{d.one_of('mean', 'mean', 'mean', 'sum')}(-1, keepdim=True) + 0.5).rsqrt()"
    return d.let(
        d.one_of(
            f"{gain} * ({wide} * {factor}).to({x}.dtype)",
            f"({wide} * {factor} * (1 + {gain}.float())).to({x}.dtype)",
            f"F.rms_norm({x}, {gain}.shape, {gain}, 0.5)",
        )
    )


def _rows(d, dim=None):
    return activations(d, dim) if d.chance(0.5) else d.input([d.one_of(1, 2, 3), d.one_of(1, 1, 4), 32], peak=2)


@step(3)
def normed_projections(d):
    x, n = _normed(d, _rows(d)), d.one_of(16, 48, 21)
    first, *others = (d.let(f"F.linear({x}, {d.input([n, x.shape[-1]])})") for _ in range(d.one_of(1, 1, 2, 3)))
    return d.let(f"{activated(d, first)} * {others[0]}") if others and d.chance(0.5) else first


@step(3)
def norm_between_projections(d):
    x, k = _rows(d), d.one_of(64, 128, 72)
    y = d.let(f"F.linear({x}, {d.input([k, x.shape[-1]])})")
    y = _normed(d, d.let(f"{y} + {d.input(y.shape)}") if d.chance(0.7) else y)
    first, *others = (d.let(f"F.linear({y}, {d.input([48, k])})") for _ in range(d.one_of(1, 1, 2, 3)))
    return d.let(f"{activated(d, first)} * {others[0]}") if others and d.chance(0.5) else first


@step(2)
def fused_projections(d):
    """Q, K and V from one weight. The slices may overlap, or leave a gap."""
    x, (q, k) = _rows(d, 3), d.one_of((64, 128), (64, 128), (128, 192))
    start, bias = k + d.one_of(0, 0, 0, -32, 32), f", {d.input([k + 64])}" if d.chance(0.3) else ""
    *rotated, v = (f"y[..., {cut}].unflatten(-1, (-1, 32))" for cut in (f":{q}", f"{q}:{k}", f"{start}:"))
    rotated = [f"(lambda z: z + torch.cat((-z[..., 16:], z[..., :16]), -1))({y}).cumsum(-1)" for y in rotated]
    joined = f"torch.cat([{', '.join(rotated)}, {v}.flip(-2)], -2)"
    return d.let(f"(lambda y: {joined})(F.linear({x}, {d.input([k + 64, x.shape[-1]], plain=True)}{bias}))")


@step(3)
def cached_projections(d):
    """The positions are a tensor, or follow a counter. Either may change afterwards."""
    x = _rows(d, 3)
    require(x.is_static and not d.training)
    x, width = _normed(d, x) if d.chance(0.3) else x, d.one_of(32, 32, 64, 24)
    (batch, tokens, k), is_by_head = x.shape, d.chance(0.7)
    count = d.alias(f"torch.tensor({d.one_of(0, 3)}, device=make.device)")
    order = d.rng.sample(range(tokens + 3), tokens)
    given = d.alias(f"torch.tensor({order}, device=make.device)")
    at = d.one_of(given, f"torch.arange({tokens}, device={x}.device) + {count}")
    for is_cached in d.one_of([True], [True, True], [False, True, True]):
        heads = 2 if is_cached else 3
        y = f"F.linear({x}, {d.input([heads * width, k], plain=True)}).unflatten(-1, (-1, {width}))"
        y = d.let(y) if not is_cached or d.chance(0.15) else y  # a value with a name is also an output
        if is_cached:
            cache = d.input([batch, *[tokens + 3, heads][:: -1 if is_by_head else 1], width])
            require(cache.is_writable)
            d.do(f"{cache}.index_copy_({1 + is_by_head}, {at}, {y}{'.transpose(1, 2)' * is_by_head})")
            last = d.let(f"{cache}.flip(-1)")
    if d.chance(0.5):
        d.do(d.one_of(f"{count}.add_(1)", f"{given}.sub_(1)"))
    return last
