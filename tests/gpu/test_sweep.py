"""Kernels alone, with no tuner to drop a wrong one: random sizes, layouts and epilogues against float64."""

import pytest
import torch

from cutlass_backend import config, kernels
from cutlass_backend.autotune.measure.check import bits
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.runtime import fallback, kernel
from cutlass_backend.runtime.dispatch import describe_device
from tests.support import launches, sweep
from tests.support.gpu import loaded
from tests.support.numerics import kernels_run_by

GUARD = 512  # bytes


def guarded(like):
    """A poisoned tensor, and the poisoned bytes that it lies in."""
    raw = torch.full((like.untyped_storage().nbytes() + 15 + 2 * GUARD,), 0xFF, dtype=torch.uint8, device="cuda")
    inner = raw[GUARD : GUARD + like.untyped_storage().nbytes()].view(like.dtype)
    return inner.as_strided(like.shape, like.stride()), raw


def with_line_ends(output):
    """TMA stores whole 16 bytes, so it also writes the start of an aligned line's padding."""
    inner, unit = output.stride().index(1), 16 // output.element_size()
    if any(stride % unit for stride in output.stride() if stride != 1):
        return output
    shape = [-(-size // unit) * unit if dim == inner else size for dim, size in enumerate(output.shape)]
    return output.as_strided(shape, output.stride())


def assert_guards_intact(outputs, raws):
    for output, raw in zip(outputs, raws, strict=True):
        bits(with_line_ends(output)).fill_(-1)
        assert raw.ne(0xFF).sum().item() == 0, "bytes outside the output were written"


def assert_agrees(output, exact, product):
    if not output.is_floating_point():
        assert (bits(output) != bits(exact.to(output.dtype))).sum().item() == 0
        return
    # The test data sums exactly, but not on FP8 tensor cores. Inputs and reductions can magnify what those drop.
    slack = 3e-2 * max(1, exact.abs().max().item() / 8) if product.multiplied.is_fp8 else 2e-3
    slack *= 8 if product.norm else 1  # a few of its operand's values are rounded the other way
    finfo = torch.finfo(output.dtype)
    torch.testing.assert_close(output.double(), exact, rtol=max(finfo.eps * 2, 1e-5), atol=slack + finfo.tiny)


@pytest.mark.parametrize(("family", "seed", "launches"), sweep.LEAN + sweep.COLLECTIVE + sweep.SM80)
def test_kernel_agrees_with_float64(family, seed, launches):
    trial = sweep.trial(family, seed, launches)
    for workload, order in trial.runs:
        fusion, count = workload.fusion, len(workload.layouts)
        arguments = Tensors(torch.device("cuda", 0)).arguments(workload)
        outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
        launch = loaded(trial.spec).bind(fusion, geometry_of(workload), order)
        data = kernel.data_of(fusion, [*arguments[:count], *outputs])
        launch(data)

        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            assert_agrees(output, exact, fusion.product)

        first = [bits(output).clone() for output in outputs]
        for _ in range(3):
            launch(data)
        assert all(map(torch.equal, map(bits, outputs), first)), "repeated runs differ"
        assert_guards_intact(outputs, raws)


@pytest.mark.any_gpu
@pytest.mark.parametrize("seed", sweep.POINTWISE)
def test_the_pointwise_kernel_agrees_with_the_interpreter(seed):
    """Both start from cuBLAS's product."""
    workload, _ = sweep.trial("sm80", seed, 1).runs[0]
    fusion, count, layouts = workload.fusion, len(workload.layouts), (*workload.layouts, *workload.output_layouts)
    spec = kernels.pointwise(fallback.pointwise_problem(workload), describe_device(0), config.current())
    arguments = Tensors(torch.device("cuda", 0)).arguments(workload)
    fallback.runner(fusion, layouts, None)(arguments, ())

    outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
    ours = [*arguments[:count], *outputs]
    run = fallback.runner(fusion, layouts, loaded(spec))
    assert spec.name in kernels_run_by(run, ours, kernel.data_of(fusion, ours))
    for output, expected in zip(outputs, arguments[count:], strict=True):
        assert_agrees(output, expected.double(), fusion.product)
    assert_guards_intact(outputs, raws)


FROM_FUNCTIONS = [(name, seed, "lean") for name in launches.FUNCTIONS for seed in range(2)]
FROM_FUNCTIONS += [("dropout", 0, "sm80"), ("dropout", 0, "collective"), ("loss", 0, "collective")]


@pytest.mark.parametrize(("name", "seed", "family"), FROM_FUNCTIONS)
def test_the_kernel_for_a_function_agrees_with_float64(name, seed, family):
    trial = launches.trial(name, seed, family)
    ((workload, order),) = trial.runs
    fusion, count = workload.fusion, len(workload.layouts)
    arguments = Tensors(torch.device("cuda:0")).arguments(workload)
    outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
    launch = loaded(trial.spec).bind(fusion, geometry_of(workload), order)
    launch(kernel.data_of(fusion, [*arguments[:count], *outputs]))
    for output, exact in zip(outputs, launches.expected(fusion, arguments), strict=True):
        assert_agrees(output, exact, fusion.product)
    assert_guards_intact(outputs, raws)
