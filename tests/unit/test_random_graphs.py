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
]


def random_function(seed, length):
    def function(*values):
        rng, values = random.Random(seed), list(values)
        for step in [STEPS[0], *rng.choices(STEPS, k=length)]:
            values.append(step(rng, rng.choice(values[-2:] * 3 + values), rng.choice(values)))
        return [values[-1], *rng.sample(values[3:], min(3, length))]

    return function


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), length=st.integers(1, 16), variant=st.integers(0, 5))
def test_rewriting_keeps_the_meaning(seed, length, variant):
    function = random_function(seed, length)
    generator = torch.Generator().manual_seed(seed)
    arguments = [torch.randint(-3, 4, (SIDE, SIDE), generator=generator).bfloat16() for _ in range(3)]
    module, fusion_pass = cpu.rewritten(function, arguments, variant=variant, max_autotune=True)
    torch.testing.assert_close(module(*arguments), function(*arguments), rtol=0, atol=0)
    assert all(plan.task or "16 bytes" in plan.reason for plan in fusion_pass.plans)
