"""Grouped, gathering and scattering kernels on the CPU emulator, which also watches every access to memory."""

import pytest
import torch

from cutlass_backend.autotune.measure import check
from cutlass_backend.ir import interpreter
from tests import emulator
from tests.gpu.test_sweep import assert_agrees
from tests.support import routed


@pytest.mark.parametrize("seed", range(len(routed.KINDS)))
def test_awkward_routing_agrees_with_float64(seed):
    trial = routed.trial(seed, launches=3, largest=400)
    for index, routing in enumerate(routed.ROUTINGS):
        workload, order = trial.runs[index % len(trial.runs)]
        fusion, arguments = workload.fusion, routed.arguments(workload, routing, "cpu")
        outputs = fusion.arguments(arguments).outputs
        check.poison(outputs)
        emulator.run(trial.spec, workload, order, arguments, sm_count=4 + 2 * (index % 2), seed=index)
        for output, exact in zip(outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
            assert_agrees(output, exact, fusion.product)
        assert check.mismatch(fusion, arguments) is None
