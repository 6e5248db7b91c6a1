"""Pointwise steps and reductions."""

import torch

from tests.fuzz.steps.parts import activated, beside, step


@step(6)
def activation(d):
    return activated(d, d.pick())


@step(9)
def binary(d):
    x = d.pick()
    a, b = d.rng.sample([x, beside(d, x)], 2)
    forms = ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "torch.add({}, {}, alpha=2)"]
    return d.let(d.one_of(*forms, "torch.where({0} > {1}, {0}, -{1})").format(a, b))


@step(2)
def two_results(d):
    """Joins any two values that have one shape."""
    x = d.pick(recent=0.3)
    other = d.pick(lambda other: other != x and other.shape == x.shape)
    return d.let(f"{x} {d.one_of('+', '*', '-')} {other}")


@step(2)
def stepwise(d):
    forms = ["{0}.sign()", "({0} * 0.5).floor()", "{0} > 0", "{0}.isnan()", "{0}.nan_to_num(1, 2, -2)"]
    return d.let(d.one_of(*forms, "{0}.masked_fill({0} < 1, 2)", "{0} + {0}.shape[0]").format(d.pick()))


@step(2)
def cast(d):
    x = d.pick()
    narrow = [torch.int32, torch.float8_e4m3fn] if x.is_whole and not x.tensor.requires_grad else []
    return d.let(f"{x}.to({d.one_of(torch.float32, torch.float32, torch.bfloat16, torch.float16, *narrow)})")


@step(5)
def reduction(d):
    x = d.pick(lambda x: x.dim > 0)
    dims = d.one_of([-1], [0], list(range(x.dim)), list(range(max(x.dim - 1, 1))))
    # The gradient of a maximum goes to the elements that equal it, which rounding can change.
    names = ["sum", "sum", "mean", *["amax", "amin"] * (x.is_whole or not x.tensor.requires_grad)]
    return d.let(f"{x}.{d.one_of(*names)}({dims}, keepdim={d.chance(0.5)})")


@step(1)
def block_reduction(d):
    """Over runs of a product's rows. Only those of 16 or 32 are whole groups."""
    rows, run = d.one_of(96, 192), d.one_of(16, 16, 32, 24)
    y = d.let(f"({d.input([rows, 32], peak=2)} @ {d.input([32, 48])}).view(-1, {run}, 3, 16)")
    return d.let(f"{y}.{d.one_of('sum', 'mean')}({d.one_of([1], [1, 3], [0, 1, 2], [0])}, keepdim={d.chance(0.5)})")


@step(1)
def variance(d):
    x = d.pick(lambda x: x.dim > 1 and min(x.shape) > 1 and x.is_finite)
    return d.let(f"torch.stack(torch.var_mean({x}, {d.one_of(0, -1)}, correction={d.one_of(0, 1)}))")


@step(1)
def normalisation(d):
    x = d.pick(lambda x: x.dim > 0 and x.is_finite)
    return d.let(d.one_of(f"{x}.softmax(-1)", f"F.layer_norm({x}, {x}.shape[-1:], eps=0.1)"))


@step(2)
def shuffle(d):
    x = d.pick(lambda x: x.dim > 0)
    forms = ["{0}.flip(0)", "{0}.roll(1, -1)", "torch.cat([{0}.relu(), -{0}], -1)", "torch.cat([{0}, {0}])"]
    return d.let(d.one_of(*forms, "F.pad({0}, (1, 2))", "{0}.clone()", "{0}.contiguous()").format(x))
