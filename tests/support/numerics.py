"""The project's standard of accuracy, and a way to see which kernels ran."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def clone(arguments, dtype=None):
    """Copies with the same strides and offsets; floats are converted to `dtype`."""

    def copy(x):
        flat = x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
        flat = flat.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
        return flat.as_strided(x.shape, x.stride(), x.storage_offset())

    return tree_map_only(torch.Tensor, copy, arguments)


def relative_error(got, exact):
    finite = exact.isfinite()
    difference = torch.where(finite, got.double() - exact.double(), 0)
    return float(difference.norm() / torch.where(finite, exact.double(), 0).norm().clamp_min(1e-30))


def assert_as_accurate(got, eager, exact, factor=1.5):
    """Types and shapes are eager's, NaN is where float64 has it, and the error is at most `factor` times eager's."""
    got, eager, exact = map(tree_leaves, (got, eager, exact))
    assert len(got) == len(eager)
    for ours, theirs, right in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.isnan(), right.isnan())
        assert relative_error(ours, right) <= factor * relative_error(theirs, right) + 1e-4


def assert_right(function, compiled, arguments):
    """Calls both, and compares their results and what they did to their arguments."""
    eager_arguments, exact_arguments = clone(arguments), clone(arguments, torch.float64)
    eager, exact = function(*eager_arguments), function(*exact_arguments)
    got = compiled(*arguments)

    def tensors(*values):
        return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]

    assert_as_accurate(tensors(got, arguments), tensors(eager, eager_arguments), tensors(exact, exact_arguments))
    return got


def kernels_run_by(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(*arguments)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def assert_ours(names, family="", alone=False):
    assert any(name.startswith(f"cutlass_backend_{family}") for name in names), names
    if alone:
        assert not any("triton" in name for name in names), names
