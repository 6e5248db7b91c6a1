"""Kernels alone, with no tuner to drop a wrong one: random sizes, layouts and epilogues against float64."""

import pytest
import torch

from cutlass_backend import config
from cutlass_backend.autotune.check import bits
from cutlass_backend.autotune.tensors import Tensors
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.kernels.spec import Binary
from cutlass_backend.runtime import kernel
from tests.support import sweep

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


@pytest.mark.parametrize(("family", "seed", "launches"), sweep.LEAN + sweep.COLLECTIVE)
def test_kernel_agrees_with_float64(family, seed, launches):
    trial = sweep.trial(family, seed, launches)
    loaded = kernel.load(Binary(trial.spec, "0" * 32, "0" * 32), config.current(), 0)
    for workload, walk in trial.runs:
        fusion, count = workload.fusion, len(workload.layouts)
        arguments = Tensors(torch.device("cuda", 0)).arguments(workload)
        outputs, raws = zip(*map(guarded, arguments[count:]), strict=True)
        launch = loaded.bind(fusion, geometry_of(workload), walk)
        data = kernel.data_of(fusion, [*arguments[:count], *outputs])
        launch(data)

        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            if output.is_floating_point():
                torch.testing.assert_close(output.double(), exact, rtol=torch.finfo(output.dtype).eps * 2, atol=1e-3)
            else:
                assert torch.equal(bits(output), bits(exact.to(output.dtype)))

        first = [raw.clone() for raw in raws]
        for _ in range(3):
            launch(data)
        assert all(map(torch.equal, raws, first)), "repeated runs differ"
        for output, raw in zip(outputs, raws, strict=True):
            bits(with_line_ends(output)).fill_(-1)
            assert raw.ne(0xFF).sum().item() == 0, "bytes outside the output were written"
