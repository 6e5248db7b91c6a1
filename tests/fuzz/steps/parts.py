"""What steps have in common: their register, and ways to come by a tensor of a given shape."""

import torch

from tests.fuzz.draft import Size, Unfit, count

WEIGHTS = {}


def step(weight):
    """Registers a step. It is drawn in proportion to its weight."""

    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


def require(condition):
    if not condition:
        raise Unfit


def activations(d, dim=None):
    """The first operand of a GEMM: mostly an earlier result."""
    if d.chance(0.75):
        try:
            x = d.pick(lambda x: x.dim in ([dim] if dim else [2, 3]) and x.shape[-1] <= 80, recent=0.5)
            return x if x.dtype == d.dtype else d.let(f"{x}.to({d.dtype})")
        except Unfit:
            pass
    batch = [d.one_of(2, 3)] * ((dim or d.one_of(2, 2, 3)) - 2)
    return d.input([*batch, d.size(varying=0.9), d.size()], peak=2)


def weights(d, shape, dtype=None):
    """A tensor of this shape: one that the program has, an input, or an input behind some views and a cast."""
    dtype = dtype or d.dtype
    if d.chance(0.15) and (found := d.existing(shape, dtype)):
        return found
    if len(shape) > 1 and dtype.itemsize == 2 and d.chance(0.2):
        narrow = d.one_of(torch.int8, torch.int8, torch.float8_e4m3fn)
        return _viewed(d, shape, 0.5, lambda shape: d.let(f"{_viewed_input(d, shape, narrow, 0.5)}.to({dtype})"))
    return _viewed_input(d, shape, dtype, 0.2)


def _viewed_input(d, shape, dtype, probability):
    return _viewed(d, shape, probability, lambda shape: d.input(shape, dtype))


def _viewed(d, shape, probability, source):
    """`source(shape)`, or with the given probability a view that has this shape, of a source that has another."""
    if len(shape) < 2 or not d.chance(probability):
        return source(shape)
    *batch, rows, columns = shape
    kind = d.one_of("transposed", "sliced", "sliced", "flat", "strided", "strided")
    if kind == "transposed":
        return d.let(f"{source([*batch, columns, rows])}.mT")
    if kind == "sliced":
        wider = source([*batch, rows, Size(columns, getattr(columns, "later", None)).times(1, plus=16)])
        return d.let(f"{wider}[..., {d.one_of(':-16', '16:', '1:-15')}]")
    if kind == "flat":
        return d.let(f"{source([count(shape)])}.view({d.spell(shape)})")
    whole = source(shape)
    strides = d.one_of([columns, 1], [1, rows])
    return d.let(f"{whole}.as_strided({d.spell(shape)}, {d.spell([count(shape[-2:])] * len(batch) + strides)})")


def beside(d, x):
    """A tensor that broadcasts against `x`."""
    if d.chance(0.4) and (found := d.existing(x.shape)) and found != x:
        return found
    shape = d.one_of(x.shape, x.shape[-1:], x.shape[1:], [size if d.chance(0.5) else 1 for size in x.shape], [])
    return weights(d, shape, torch.float32 if d.chance(0.1) else x.dtype)


def activated(d, x):
    exact = ["{}.relu()", "{}.relu()", "{}.clamp(-3, 4)", "{}.abs()", "-{}", "F.leaky_relu({}, 0.5)", "{} * 0.5"]
    rounded = ["F.silu({})", "F.gelu({})", "F.gelu({}, approximate='tanh')", "{}.tanh()", "{}.sigmoid()"]
    return d.let(d.rng.choice(exact if d.chance(0.7) else rounded).format(x))
