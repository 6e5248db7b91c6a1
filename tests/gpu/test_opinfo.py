"""PyTorch's own samples for its matrix products. All go into one graph, so that their kernels build together."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import cutlass_backend
from tests.support.cases import r
from tests.support.gpu import forced
from tests.support.numerics import clone, kernels_run_by

pytestmark = pytest.mark.any_gpu

OPS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "nn.functional.linear")
HALVES = [torch.float16, torch.bfloat16]


def graph_of(dtype, device="cuda", with_large=False):
    """A function that computes every sample of the ops, and its argument."""
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    samples = [(info.op, each) for info in op_db if info.name in OPS for each in info.sample_inputs(device, dtype)]
    calls = [(op, dict(each.kwargs)) for op, each in samples]

    arguments = [(each.input, *each.args) for _, each in samples]
    if with_large:  # the samples are all too small to be tuned by default
        a, b, bias = r(2, 4096, 256, dtype=dtype), r(2, 256, 4096, dtype=dtype), r(4096, dtype=dtype)
        calls += [(lambda *xs, op=op: op(*xs).abs(), {}) for op in (torch.addmm, torch.baddbmm)]
        arguments += [(bias, a[0], b[0]), (bias, a, b)]

    def function(arguments):
        return [op(*tensors, **keywords) for (op, keywords), tensors in zip(calls, arguments, strict=True)]

    return function, arguments


def wrong_samples(function, compiled, arguments):
    """The error may be a few roundings of the sum of the terms' magnitudes."""
    wide = clone(arguments, torch.float64)
    magnitudes = function(tree_map_only(torch.Tensor, torch.abs, wide))
    results = zip(arguments, compiled(arguments), function(wide), magnitudes, strict=True)
    return [
        [tuple(tensor.shape) for tensor in tensors]
        for tensors, got, exact, magnitude in results
        if (got.dtype, got.shape) != (tensors[0].dtype, exact.shape)
        or not ((got - exact).abs() <= 4 * torch.finfo(got.dtype).eps * magnitude + 1e-6).all()
    ]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_sm80_takes_nine_in_ten(dtype):
    function, arguments = graph_of(dtype)
    compiled = forced(function, "sm80", dynamic=False)
    assert wrong_samples(function, compiled, arguments) == []
    gemms = [entry for entry in cutlass_backend.report() if not entry.sizes or entry.sizes.volume]
    ours = sum(name.startswith("cutlass_backend_sm80") for name in kernels_run_by(compiled, arguments))
    assert len(gemms) >= 30
    assert ours >= 0.9 * len(gemms), [(entry.sizes, entry.reason) for entry in gemms if not entry.taken]
    assert [trial.failure for entry in gemms for trial in entry.trials if trial.failure] == []


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_samples_pass_with_the_default_options(dtype):
    function, arguments = graph_of(dtype, with_large=dtype in HALVES)
    compiled = torch.compile(function, backend="cutlass", dynamic=False)
    assert wrong_samples(function, compiled, arguments) == []
    ours = sum(name.startswith("cutlass_backend_") for name in kernels_run_by(compiled, arguments))
    assert ours == (2 if dtype in HALVES else 0), str(cutlass_backend.report())
