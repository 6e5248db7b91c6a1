"""Steps that read across the columns of a head: rotary embeddings, norms, and their near misses."""

from tests.fuzz.steps.parts import activated, activations, beside, require, step, weights


def _heads(d, x, width):
    """A projection with heads as its last dimension, perhaps in attention's order."""
    n = width * d.one_of(1, 2, 2, 3)
    bias = f", {d.input([n])}" if d.chance(0.3) else ""
    y = d.let(f"F.linear({x}, {d.input([n, x.shape[-1]], plain=True)}{bias}).unflatten(-1, (-1, {width}))")
    return d.let(f"{y}.transpose(-2, -3)") if d.chance(0.6) else y


def _table(d, x):
    """A tensor that broadcasts against `x`, and mostly varies along its last dimension."""
    shape = [size if d.chance(0.4) else 1 for size in x.shape[:-1]] + [x.shape[-1] if d.chance(0.9) else 1]
    return weights(d, shape[d.rng.randrange(len(shape)) if d.chance(0.3) else 0 :])


def _rotated(d, q):
    width = q.shape[-1]
    cut = d.one_of(width // 2, width // 2, width // 2, 16, 8)
    form = d.one_of("halves", "chunks", "alternate", "pairs")
    if form == "halves":
        return d.let(f"{q} * {_table(d, q)} + torch.cat((-{q}[..., {cut}:], {q}[..., :{cut}]), -1) * {_table(d, q)}")
    spelled = {"chunks": "{0}.chunk(2, -1)[{1}]", "alternate": "{0}[..., {1}::2]"}
    piece = spelled.get(
        form, d.one_of("{0}.unflatten(-1, (-1, 2))[..., {1}]", "{0}.unflatten(-1, (-1, 2)).unbind(-1)[{1}]")
    )
    first, second = (d.let(piece.format(q, index)) for index in d.rng.sample(range(2), 2))
    cos, sin = _table(d, first), _table(d, first)
    both = d.one_of(
        f"(-{second}, {first})", f"({first} * {cos} - {second} * {sin}, {first} * {sin} + {second} * {cos})"
    )
    stacks = (form != "chunks") != d.chance(0.1)
    return d.let(f"torch.stack({both}, -1).flatten(-2)" if stacks else f"torch.cat({both}, -1)")


def _normed(d, q):
    keep = d.one_of("keepdim=True)", "keepdim=True)", "keepdim=False)[..., None]")
    total = d.let(f"{q}.{d.one_of('sum', 'mean', 'amax', 'amin', 'abs().amax')}(-1, {keep}")
    scaled = f"{q} * ({q}.float().pow(2).mean(-1, keepdim=True) + 1).rsqrt().to({q}.dtype) * {_table(d, q)}"
    return d.let(d.one_of(f"{q} - {total}", f"{q} - {total} * {_table(d, total)}", scaled))


def _changed(d, q):
    width = q.shape[-1]
    q = _normed(d, q) if d.chance(0.3) else q
    if d.chance(0.15):
        start, step = d.one_of((0, 1), (16, 1), (8, 1), (0, 2), (1, 2))
        piece = d.let(
            f"{q}[..., {d.one_of(0, 1) if step == 2 else d.one_of(0, width // 2)}::{step}][..., :{width // 2}] * 2"
        )
        into = d.one_of(q, f"torch.zeros_like({q})", d.input(q.shape))
        require(start + step * (width // 2 - 1) < width)
        return d.let(f"{into}.slice_scatter({piece}, -1, {start}, {start + step * (width // 2)}, {step})")
    if d.chance(0.25) and width > 32:
        start = d.one_of(0, 0, 16, width - 32)
        part = _rotated(d, d.let(f"{q}[..., {start}:{start + 32}]"))
        return d.let(f"torch.cat(({q}[..., :{start}], {part}, {q}[..., {start + 32}:]), -1)")
    return _rotated(d, q) if d.chance(0.85) else d.let(f"{q}.contiguous()")


@step(4)
def rotary(d):
    return _changed(d, _heads(d, activations(d), d.one_of(32, 32, 48, 64, 24)))


@step(2)
def attention_inputs(d):
    x, width = activations(d), d.one_of(32, 64)
    sizes = [[width * heads, x.shape[-1]] for heads in (d.one_of(2, 3), 2, 2)]
    q, k, _ = (d.let(f"F.linear({x}, {d.input(size, plain=True)}).unflatten(-1, (-1, {width}))") for size in sizes)
    cos, sin = (d.input([x.shape[-2], 1, width], plain=True) for _ in "cs")
    for y in (q, k):
        last = d.let(f"{y} * {cos} + torch.cat((-{y}[..., {width // 2}:], {y}[..., :{width // 2}]), -1) * {sin}")
    return last


@step(4)
def whole_rows(d):
    """A norm of a GEMM's rows, perhaps in another order, and perhaps before a GEMM that makes its gradient."""
    x, n = d.input([d.one_of(3, 5, 16), d.one_of(16, 32, d.size(varying=0.9)), d.size()], peak=2), d.one_of(16, 32, 24)
    y = d.let(f"F.linear({x}, {d.input([n, x.shape[-1]], plain=True)})")
    y = d.let(f"{y}.transpose(0, 1)") if d.chance(0.3) else y
    y = d.let(f"{beside(d, y)} + {y}") if d.chance(0.7) else y
    moments = f"(lambda v, m: ({y} - m) / (v + 1))(*torch.var_mean({y}, {d.one_of(-1, -1, 1)}, keepdim=True))"
    layer_norm = f"F.layer_norm({y}, [{n}], {d.input([n], y.dtype)}, {d.input([n], y.dtype)}, 0.5)"
    y = d.let(d.one_of(layer_norm, layer_norm, moments)) if d.chance(0.6) else _normed(d, y)
    y = d.let(f"{y}.transpose(0, 1).contiguous()") if d.chance(0.2) else y
    return d.let(f"F.linear({y}, {d.input([64, n], y.dtype, plain=True)})") if d.chance(0.7) else y


@step(2)
def alternating_gate(d):
    x, n = activations(d), d.one_of(16, 20, 48, 272)
    require(x.shape[-1] > 1)
    both = d.let(f"F.linear({x}, {weights(d, [n, x.shape[-1]])})")
    gate, up = (d.let(f"{both}[..., {start}::2]") for start in d.rng.sample(range(2), 2))
    return d.let(f"{activated(d, gate)} * {up}" + (f" + {_table(d, up)}" if d.chance(0.3) else ""))


def _mask(d, x):
    """Causal, or nearly so. A NaN among the hidden keys is a known difference."""
    require(not d.special)
    at = f"torch.arange({x}.shape[1], device={x}.device)"
    causal = f"({at}[:, None] + {d.one_of(0, 0, 0, 1)} >= {at})"
    more = d.one_of(f" & ({at}[:, None] - {at} < {d.one_of(2, 5, 1000)})", f" | ({at} < 2)", ".T", "", "")
    return f"({causal}{more}).contiguous()"


@step(2)
def grouped_attention(d):
    """The copies of each head of keys are adjacent, or only seem to be."""
    x, count = activations(d, 3), d.one_of(2, 3)
    q, k, v = (
        d.let(
            f"F.linear({x}, {d.input([heads * 16, x.shape[-1]], plain=True)}).unflatten(-1, (-1, 16)).transpose(1, 2)"
        )
        for heads in (2 * count, 2, 2)
    )
    adjacent = f"{{}}[:, :, None].expand(-1, -1, {count}, -1, -1).flatten(1, 2)"
    spelled = d.one_of(adjacent, adjacent, f"{{}}.repeat_interleave({count}, 1)", f"{{}}.repeat(1, {count}, 1, 1)")
    k, v = (d.let(spelled.format(each)) for each in (k, v))
    mask = _mask(d, x) if d.chance(0.6) else f"is_causal={d.chance(0.5)}"
    return d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, scale=2**-12)")
