"""Every row of the op table, as device code, against eager."""

import pytest
import torch

from cutlass_backend import config, kernels
from cutlass_backend.ir.problem import classify, measure
from cutlass_backend.runtime import fallback, kernel
from cutlass_backend.runtime.dispatch import allocate_outputs, describe_device, layout_of
from tests.support import table
from tests.support.gpu import loaded


@pytest.mark.parametrize(("name", "dtype"), table.ROWS, ids=lambda value: getattr(value, "value", value))
def test_row_matches_eager(name, dtype):
    operands = table.operands(name, dtype, "cuda")
    fusion = table.fusion(name, dtype, operands)
    a = torch.zeros(1, 8, dtype=torch.bfloat16, device="cuda")
    b = a.new_zeros(8, operands[0].shape[1])
    arguments = [a, b, *operands, *allocate_outputs(fusion, [a, b])]
    layouts = [layout_of(argument) for argument in arguments]
    spec = kernels.pointwise(
        classify(fusion, measure(fusion, layouts), check_operands=False), describe_device(0), config.current()
    )
    fallback._with_kernel(fusion, layouts, loaded(spec))(arguments, kernel.data_of(fusion, arguments))

    got, expected = arguments[-1], table.eager(name, operands)
    tolerance = {"rtol": 0, "atol": 0}
    if got.is_floating_point() and name != "nextafter":
        tolerance = {"rtol": max(2 * torch.finfo(got.dtype).eps, 2e-6), "atol": 1e-4 if name == "gelu_tanh" else 1e-6}
    close = torch.isclose(got.double(), expected.double(), equal_nan=True, **tolerance)
    assert bool(close.all()), [x[~close][:4].tolist() for x in (*operands, got, expected)]
