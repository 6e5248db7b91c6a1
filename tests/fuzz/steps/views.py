"""Steps that make views, or whose results depend on strides."""

import torch

from tests.fuzz.steps.parts import require, step


@step(3)
def reshape(d):
    x = d.pick(lambda x: x.dim > 0)
    dim = d.rng.randrange(x.dim)
    factor = d.one_of(1, *(factor for factor in (2, 2, 4, 5) if x.shape[dim] % factor == 0))
    forms = [f"unflatten({dim}, ({factor}, -1))", f"unflatten({dim}, (-1, {factor}))", f"reshape(-1, {x}.shape[-1])"]
    return d.let(f"{x}.{d.one_of(*forms, 'view(-1)', 'flatten(0, 1)', 'flatten(-2)')}")


@step(3)
def permute(d):
    x = d.pick(lambda x: x.dim > 1)
    return d.let(f"{x}.mT" if d.chance(0.6) else f"{x}.permute({d.rng.sample(range(x.dim), x.dim)})")


@step(3)
def part(d):
    x = d.pick(lambda x: x.dim > 0 and x.shape[-1] > 2)
    forms = ["[..., :8]", "[..., 2:]", "[..., ::2]", "[1:]", "[0]", "[..., 1]", ".split(4, -1)[0]", ".chunk(2)[-1]"]
    result = d.let(x + d.one_of(*forms, ".diagonal(0, -2, -1)", ".unfold(-1, 2, 2)"))
    require(result.tensor.numel())
    return result


@step(1)
def expand(d):
    x = d.pick(lambda x: x.dim < 3)
    return d.let(f"{x}.expand(2, *{x}.shape)")


@step(3)
def as_strided(d):
    """Any matrix within the memory that the tensor spans."""
    x = d.pick(lambda x: x.tensor.numel() > 8)
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.tensor.shape, x.tensor.stride(), strict=True))
    columns = d.one_of(int(x.shape[-1]), 4, 8)
    pitch, offset = d.one_of(columns, columns, columns + 1, 2), d.one_of(0, 0, 1, 8)
    rows = min((span - offset - columns) // pitch + 1, 32)
    require(rows > 0)
    shape, strides = d.one_of(([rows, columns], [pitch, 1]), ([columns, rows], [1, pitch]))
    return d.let(f"{x}.as_strided({shape}, {strides}{f', {x.tensor.storage_offset() + offset}' if offset else ''})")


@step(2)
def bits(d):
    """The signs are masked, since zero may have either."""
    x = d.pick(lambda x: x.dim > 0 and x.is_whole)
    dtype = d.one_of(torch.int16, torch.int32, torch.int32)
    mask = 0x7FFF if dtype is torch.int16 else 0x7FFF7FFF
    return d.let(f"{d.let(f'{x}.detach().view({dtype})')} & {mask:#x}")


@step(2)
def reads_strides(d):
    x = d.pick()
    return d.let(f"ops.{d.one_of('by_strides', 'by_strides', 'strides_outside')}({x}.detach())")


@step(0.5)
def aliased_argument(d):
    x = d.pick(lambda x: x.startswith("x") and x.dim > 1 and not x.tensor.requires_grad, recent=0)
    return d.alias(x + d.one_of("", ".mT", "[:]", "[-1:]"))
