import pytest
import torch

import cutlass_backend
from tests.support.cases import r
from tests.support.gpu import ffn, ffn_arguments, forced
from tests.support.numerics import assert_ours, assert_right, kernels_run_by


@pytest.fixture(autouse=True)
def no_recompiles():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_every_size_is_symbolic(family):
    def function(a, b, c):
        return (a @ b + c).relu() / a.shape[1]

    compiled = forced(function, family, dynamic=True)
    for batch, m, n, k in ((3, 200, 136, 64), (5, 77, 512, 328), (2, 1000, 24, 8)):
        arguments = (r(batch, m, k), r(batch, k, n), r(m, n))
        assert_right(function, compiled, arguments)
        assert_ours(kernels_run_by(compiled, *arguments), family, alone=True)
    for batch, m, n, k in ((3, 200, 137, 64), (3, 200, 136, 65)):  # TMA cannot take these
        arguments = (r(batch, m, k), r(batch, k, n), r(m, n))
        assert_right(function, compiled, arguments)
        assert_ours(kernels_run_by(compiled, *arguments), "pointwise")


def test_calls_dispatch_among_the_named_sizes():
    x, w, bias = ffn_arguments(4096, 3072, 256)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(ffn, backend="cutlass", options={"tune_sizes": [256, 8192], "max_candidates": 2})
    compiled(x, w, bias)
    (entry,) = cutlass_backend.report()
    assert {trial.sizes.m for trial in entry.trials} == {256, 8192}
    best = min((t for t in entry.trials if t.final and t.sizes.m == 8192), key=lambda trial: trial.microseconds)
    for m, expected in ((8192, best.contender), (40000, best.contender), (3, "cutlass_backend_pointwise")):
        arguments = (r(m, 256), w, bias)
        assert_right(ffn, compiled, arguments)
        assert any(name.startswith(expected) for name in kernels_run_by(compiled, *arguments))


def test_a_python_float_is_an_argument():
    def function(a, b, scale):
        return (a @ b * scale).tanh()

    compiled, a, b = forced(function, dynamic=True), r(256, 64), r(64, 128)
    for scale in (0.5, 2.0, -3.25):
        assert_right(function, compiled, (a, b, scale))
        assert_ours(kernels_run_by(compiled, a, b, scale), alone=True)
