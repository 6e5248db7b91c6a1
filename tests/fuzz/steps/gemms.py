"""Steps that multiply matrices."""

import torch

from tests.fuzz.steps.parts import activated, activations, beside, require, step, weights


def _project(d, x, n, bias=False):
    k = x.shape[-1]
    if bias:
        return d.let(f"F.linear({x}, {weights(d, [n, k])}, {weights(d, [n])})")
    return d.let(f"F.linear({x}, {weights(d, [n, k])})" if d.chance(0.5) else f"{x} @ {weights(d, [k, n])}")


def _alike(d, x, sizes):
    """Projections of one tensor that are written in the same way."""
    k, bias = x.shape[-1], d.chance(0.3)
    for n in sizes:
        yield d.let(f"F.linear({x}, {d.input([n, k], plain=True)}{f', {d.input([n])}' if bias else ''})")


@step(10)
def linear(d):
    return _project(d, activations(d), d.size(), bias=d.chance(0.3))


@step(2)
def addmm(d):
    x, n = activations(d, d.one_of(2, 2, 3)), d.size()
    *batch, m, k = x.shape
    addend = weights(d, d.one_of([n], [m, n], [m, 1], [*batch, m, n], []))
    factors = d.one_of("", "", ", alpha=2", ", beta=-1", ", alpha=-0.5, beta=2", ", beta=0")
    return d.let(f"torch.{'baddbmm' if batch else 'addmm'}({addend}, {x}, {weights(d, [*batch, k, n])}{factors})")


@step(2)
def bmm(d):
    x, n = activations(d, 3), d.size()
    batch, _, k = x.shape
    w = weights(d, [batch, k, n]) if d.chance(0.7) else d.let(f"{weights(d, [k, n])}.expand({x}.shape[0], -1, -1)")
    return d.let(f"torch.bmm({x}, {w})")


@step(2)
def second_operand(d):
    x = activations(d)
    return d.let(d.one_of(f"{x} @ {x}.mT", f"{x}.mT @ {x}") if d.chance(0.3) else f"{_left_of(d, x)} @ {x}")


def _left_of(d, x):
    return weights(d, [d.size(), x.shape[-2]])


@step(2)
def gated(d):
    n = d.size()
    gate, up = _alike(d, activations(d), [n, n])
    return d.let(f"{activated(d, gate)} * {up}")


@step(2)
def chunked(d):
    wide = _project(d, activations(d), d.size().times(2), bias=d.chance(0.3))
    if d.chance(0.2):
        return d.let(f"F.glu({wide})")
    gate, up = (d.let(f"{wide}.chunk(2, -1)[{half}]") for half in d.rng.sample(range(2), 2))
    return d.let(f"{activated(d, gate)} * {up}")


@step(2)
def summed(d):
    x, n = activations(d), d.size()
    (total,) = _alike(d, x, [n])
    for _ in range(d.one_of(1, 1, 2)):
        (term,) = _alike(d, x if d.chance(0.3) else d.input([*x.shape[:-1], d.size()], plain=True), [n])
        total = d.let(f"{total} {d.one_of('+', '+', '+', '-')} {term}")
    return total


@step(2)
def siblings(d):
    n = d.size()
    *_, last = _alike(d, activations(d), [n if d.chance(0.7) else d.size() for _ in range(d.one_of(2, 3))])
    return last


@step(1)
def eight_bit(d):
    """The sizes and layouts are those that cuBLAS takes."""
    m, n, k = d.one_of(24, 32), d.one_of(16, 32), d.one_of(16, 32)
    dtype = d.one_of(torch.int8, torch.float8_e4m3fn)
    a, b = (d.input([rows, k], dtype, plain=True) for rows in (m, n))
    if dtype is torch.int8:
        product = d.let(f"torch._int_mm({a}, {b}.T)")
        return d.let(f"({product} * {d.input([n], torch.float32)}).to({d.dtype})")
    require(not d.training and not d.special)
    # On a CPU, eager scales before it sums. With other scales than positive ones, a zero could get the other sign.
    scales = ", ".join(f"{d.input([], torch.float32, peak=3)}.abs() + 1" for _ in "ab")
    return d.let(f"torch._scaled_mm({a}, {b}.T, {scales}, out_dtype={d.dtype})")


@step(1)
def norm_between_gemms(d):
    x = _project(d, activations(d), d.one_of(16, 32))
    x = d.let(f"{x} + {beside(d, x)}") if d.chance(0.6) else x
    require(x.dtype == d.dtype)
    gain = d.input(x.shape[-1:], peak=2)
    if d.chance(0.5):
        normed = d.let(f"F.rms_norm({x}, {d.spell(x.shape[-1:])}, {gain}, 1e-2)")
    else:
        wide = d.let(f"{x}.float()")
        normed = d.let(f"{gain} * ({wide} * torch.rsqrt({wide}.pow(2).mean(-1, keepdim=True) + 1e-2)).to({x.dtype})")
    return _project(d, normed, d.size())


@step(2)
def overflow(d):
    """A product that fp16 cannot hold, and an op that can tell."""
    require(d.dtype is torch.float16 and not d.training and not d.special)
    x = activations(d)
    require(x.is_whole)
    y = d.let(f"({x} * 128) @ ({weights(d, [x.shape[-1], d.size()])} * 128)")
    looks = ["{0}.nan_to_num()", "{0}.nan_to_num(0, 3, -3)", "{0}.clamp(-60000, 9)", "{0}.isinf()", "{0} == torch.inf"]
    return d.let(d.one_of(*looks, "torch.where({0}.isfinite(), {0}, 1)", "{0}.isneginf()", "{0}.tanh()").format(y))


@step(1)
def large_mean(d):
    """Statistics of values near 1536, whose steps of 8 even bfloat16 can hold."""
    require(not d.training and not d.special)
    x = activations(d, 2)
    y = d.let(f"{_project(d, x, d.size())}.clamp(-2, 2) * 8 + 1536")
    dim = d.one_of(0, 1)
    require(y.shape[dim] > 1)
    return d.let(f"torch.stack(torch.var_mean({y}{d.one_of('', '.float()')}, {dim}))")


def _adapted(d, x, n, rank):
    """LoRA, with the adapter in the model's type or in fp32."""
    dtype, (y,) = d.one_of(d.dtype, d.dtype, torch.float32), _alike(d, x, [n])
    down = d.let(f"F.linear({x}.to({dtype}), {d.input([rank, x.shape[-1]], dtype)})")
    term = d.let(f"F.linear({down}, {d.input([n, rank], dtype)}) * {d.one_of(2, 0.5, -1, 1, 3)}")
    return d.let(f"({d.one_of(f'{y} + {term}', f'{term} + {y}')}).to({d.dtype})")


@step(2)
def adapted(d):
    return _adapted(d, activations(d), d.size(), d.one_of(8, 8, 16, 3))


@step(2)
def adapted_together(d):
    """A gate's adapters meet each other's zeros, so special values would spread further."""
    require(not d.special)
    x, n = activations(d), d.size()
    first, second = (_adapted(d, x, n, d.one_of(8, 8, 8, 16)) for _ in "gu")
    return d.let(f"{activated(d, first)} * {second}") if d.chance(0.6) else second


@step(1)
def softmax_statistics(d):
    """With the op that Inductor uses for them on a GPU."""
    require(not d.training)
    y = _project(d, activations(d), d.one_of(20, 72, 136))
    both = f"torch.ops.prims.prepare_softmax_online({y}.float(), {d.one_of(-1, -1, -1, 0)})"
    return d.let(f"torch.stack({both})")


@step(2)
def concatenated(d):
    x = activations(d)
    pieces = [x, *(weights(d, [*x.shape[:-1], d.size()]) for _ in range(d.one_of(1, 1, 2, 3)))]
    d.rng.shuffle(pieces)
    return _project(d, d.let(f"torch.cat([{', '.join(pieces)}], -1)"), d.size(), bias=d.chance(0.3))


@step(3)
def piece_of_a_cat(d):
    x, n = activations(d), d.size()
    y = _project(d, x, n, bias=d.chance(0.3))
    y = activated(d, y) if d.chance(0.5) else y
    others = [_project(d, x, n) if d.chance(0.4) else weights(d, y.shape) for _ in range(d.one_of(1, 1, 2))]
    pieces = d.rng.sample([y, *others], 1 + len(others))
    return d.let(f"torch.cat([{', '.join(pieces)}], {d.one_of(-1, -1, 0, -2)})")


@step(2)
def loss(d):
    require(not d.special)
    x, vocabulary = activations(d, 2), d.one_of(300, 520)
    bias = f", {d.input([vocabulary])}" if d.chance(0.3) else ""
    logits = f"(F.linear({x}, {d.input([vocabulary, x.shape[-1]])}{bias}).float() / 16)"
    logits = f"({logits}.tanh() * 4)" if d.chance(0.2) else logits
    logits = d.let(logits) if d.chance(0.2) else logits  # a value with a name may have other readers
    target = d.let(f"{d.input(x.shape[:1], torch.int64, peak=vocabulary - 1)}.abs()")
    options = d.one_of("", ", reduction='none'", ", label_smoothing=0.25", ", reduction='sum', ignore_index=3")
    picked = f"{logits}.log_softmax(-1).gather(1, {target}[:, None])"
    result = d.one_of(f"F.cross_entropy({logits}, {target}{options})", picked)
    is_rounded = d.training and d.dtype is torch.bfloat16  # as the stored exponentials are, which a row's sum adds up
    return d.let(result + ".bfloat16()" * is_rounded)
