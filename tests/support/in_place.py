"""Functions that store a product in their first argument."""

from tests.support.cases import r
from tests.support.numerics import assert_right

M, N, K = 72, 72, 96

CASES = {
    "added": lambda total, a, b: total.add_(a @ b),
    "with momentum": lambda total, a, b: total.mul_(0.5).add_(2 * (a @ b)),
    "overwritten": lambda total, a, b: total.copy_((a @ b).relu().to(total.dtype)),
    "two products": lambda total, a, b: total.add_(a @ b + a[:, :32] @ b[32:64]),
}


def arguments(dtype):
    return r(M, N).to(dtype), r(M, K), r(K, N)


def assert_same_effect(function, compiled, given):
    def observed(run):
        def observe(total, *others):
            total = total.clone()
            return run(total, *others), total

        return observe

    assert_right(observed(function), observed(compiled), given)
