"""Random graphs of GEMMs, views and pointwise ops: the rewritten graph must compute what the original does."""

import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import cpu

SIDE = 8  # every length is a multiple or a divisor of it, so that lengths tell nothing about indexing


def matrix(x):
    return x.reshape(-1, SIDE)[:SIDE]


def like(rng, x, other):
    """`other`, viewed in some way that broadcasts against `x`."""
    if other.numel() == x.numel() and rng.random() < 0.7:
        return other.reshape(x.shape)
    shape = [size if rng.random() < 0.6 else 1 for size in x.shape]
    order = rng.sample(range(x.dim()), x.dim())
    flat = other.flatten()[: torch.Size(shape).numel()]
    view = flat.reshape([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(x.dim())])
    return view.expand(x.shape) if rng.random() < 0.2 else view


def products(x, *others):
    a = matrix(x).sign()
    return [a.view(SIDE, SIDE) @ matrix(b).sign().contiguous() for b in others]


def shown(rng, x):
    """Some values are wanted outside the region too."""
    if rng.random() < 0.3:
        rng.shown.append(x)
    return x


def gated(rng, x, y):
    gate, up = products(x.contiguous(), y, x)
    return (shown(rng, shown(rng, gate).relu()) * shown(rng, up)).clamp(-9, 9)


def summed(rng, x, y):
    total = like(rng, matrix(x), y) if rng.random() < 0.3 else shown(rng, matrix(y).sign() @ matrix(y).sign())
    for _ in range(rng.randint(1, 3)):
        a, b = (matrix(rng.choice([x, y, x, y, total.expand(SIDE, SIDE)])).sign().contiguous() for _ in "ab")
        total = (
            torch.addmm(total, a, b) if rng.random() < 0.4 else torch.add(a @ b, total, alpha=rng.choice([1, 1, -1]))
        )
    return total.clamp(-9, 9)


def siblings(rng, x, y):
    first, *others = products(x.contiguous(), *rng.choices([x, y], k=rng.randint(2, 4)))
    rng.shown += others
    return first


def chunked(rng, x, y):
    wide = matrix(x).sign() @ torch.cat([matrix(y), matrix(x)], 1).sign()
    wide = wide.reshape(rng.choice([(8, 16), (2, 4, 16), (2, 4, 16), (4, 2, 16), (4, 32)]))
    wide = shown(rng, wide + like(rng, wide, torch.cat([x.flatten(), y.flatten()])) if rng.random() < 0.5 else wide)
    width = wide.shape[-1] // 2
    left, right = wide.chunk(2, -1) if rng.random() < 0.5 else (wide[..., width:], wide[..., :width])
    return (shown(rng, left) * right.sign()).clamp(-9, 9)


def joined(rng, x, y):
    product = products(x, y)[0].reshape(rng.choice([(8, 8), (2, 4, 8), (4, 16)]))
    wide = torch.cat([shown(rng, product.relu()), -product], rng.choice([-1, -1, 0]))
    rng.shown += [wide.reshape(8, 16) + 1, wide.sum(rng.choice([0, -1]))][: rng.randint(1, 2)]
    return product


# Each step keeps 64 elements and small whole numbers, on which bf16 and fp32 agree exactly.
STEPS = [
    lambda rng, x, y: matrix(x).sign() @ matrix(y).sign(),
    lambda rng, x, y: torch.addmm(like(rng, matrix(x), y), matrix(x).sign().T, matrix(y).sign()).clamp(-9, 9),
    lambda rng, x, y: x.sign().reshape(2, 4, 8) @ matrix(y).sign().expand(2, 8, 8),
    lambda rng, x, y: x.reshape(rng.choice([(8, 8), (2, 4, 8), (8, 2, 4), (2, 4, 4, 2), (64,), (4, 16), (1, 8, 8)])),
    lambda rng, x, y: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x, y: x.contiguous(),
    lambda rng, x, y: (x + like(rng, x, y)).clamp(-9, 9),
    lambda rng, x, y: (like(rng, x, y) * x).clamp(-9, 9),
    lambda rng, x, y: torch.where(like(rng, x, y) > 0, x, -x),
    lambda rng, x, y: torch.maximum(x.float(), like(rng, x, y)).bfloat16(),
    lambda rng, x, y: x.relu(),
    lambda rng, x, y: x.flip(0),
    lambda rng, x, y: (x - x.amax(-1, keepdim=True)).clamp(-9, 9),
    lambda rng, x, y: (x + x.sign().sum(rng.choice([0, -1, None]), keepdim=True)).clamp(-9, 9),
    lambda rng, x, y: (y + x.float().abs().amin().bfloat16()).clamp(-9, 9),
    gated,
    summed,
    siblings,
    chunked,
    joined,
]


def random_function(seed, length):
    def function(*values):
        rng, values = random.Random(seed), list(values)
        rng.shown = []
        for step in [STEPS[0], *rng.choices(STEPS, k=length)]:
            values.append(step(rng, rng.choice(values[-2:] * 3 + values), rng.choice(values)))
        return [values[-1], *rng.sample(values[3:], min(3, length)), *rng.shown]

    return function


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), length=st.integers(1, 10), variant=st.integers(0, 5), raced=st.booleans())
def test_rewriting_keeps_the_meaning(seed, length, variant, raced):
    function = random_function(seed, length)
    generator = torch.Generator().manual_seed(seed)
    arguments = [torch.randint(-3, 4, (SIDE, SIDE), generator=generator).bfloat16() for _ in range(3)]
    contenders = ["lean", "inductor"][: 1 + raced]
    module, fusion_pass = cpu.rewritten(function, arguments, variant=variant, max_autotune=True, contenders=contenders)
    torch.testing.assert_close(module(*arguments), function(*arguments), rtol=0, atol=0)
    assert all(plan.task for plan in fusion_pass.plans)
    assert {"mm", "addmm", "bmm"}.isdisjoint(fusion_pass.leftovers)
