"""Steps whose place in the program matters: mutation, random numbers, collectives and graph breaks."""

from dataclasses import replace

import torch

from tests.fuzz.steps import views
from tests.fuzz.steps.parts import beside, require, step


def _target(d):
    """An input, a result, or a view of one. Autograd would refuse most writes to what it has saved."""
    x = d.pick(lambda x: not x.tensor.requires_grad or d.chance(0.2), recent=0.5)
    if d.chance(0.5):
        x = d.one_of(views.part, views.reshape, views.permute)(d)
    require(x.is_writable)
    return x


def _new_then_old(d):
    """Arguments for one or two ops. The second seldom depends on the first, so only their effects order them."""
    new, old = d.pick(recent=0.8), d.pick(lambda x: x.startswith("x") or d.chance(0.2), recent=0)
    return [new, old] if d.chance(0.75) else [new]


@step(4)
def mutation(d):
    x = _target(d)
    if d.chance(0.4):
        return d.do(f"{x}.{d.one_of('mul_(2)', 'add_(1)', 'relu_()', 'zero_()', 'clamp_(-1, 1)')}")
    other = beside(d, x) if d.chance(0.5) else d.pick(lambda other: other.shape == x.shape and other != x)
    require(not other.shares_memory(x))
    return d.do(f"{x}.{d.one_of('add_', 'copy_', 'mul_')}({other})")


@step(3)
def accumulated(d):
    """A result is stored in an input, which the program may read before or afterwards."""
    x = d.pick(lambda x: x.dim >= 2 and not x.tensor.requires_grad and x.dtype.is_floating_point, recent=0.9)
    total = d.input(x.shape, d.one_of(x.dtype, torch.float32), plain=d.chance(0.7))
    require(total.is_writable and not total.tensor.requires_grad and not total.shares_memory(x))
    d.let(d.one_of(f"{total}.add_({x})", f"{total}.mul_(2).sub_({x})", f"{total}.copy_({x})"))


@step(3)
def custom_mutation(d):
    x = _target(d)
    require(not x.tensor.requires_grad)
    d.do(f"ops.double_({x})")


@step(3)
def random_ops(d):
    d.settings = replace(d.settings, reorder=False)  # or stock Inductor would not give eager's numbers either
    for x in _new_then_old(d):
        fresh = f"torch.randint(-2, 3, {x}.shape, device={x}.device).to({x.dtype})"
        result = d.let(d.one_of(fresh, f"torch.randint_like({x}, -2, 3)", f"F.dropout({x}, 0.5)"))
    return result


@step(3)
def collectives(d):
    for x in _new_then_old(d):
        result = d.let(f"ops.all_reduce({x}.detach().contiguous(), {d.tag()})")
    return result


@step(1)
def effects(d):
    for x in _new_then_old(d):
        result = d.let(f"ops.effect({x}.detach(), {d.tag()})")
    return result


@step(1)
def graph_break(d):
    d.do("torch._dynamo.graph_break()")
