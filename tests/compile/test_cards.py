"""Kernels for the cards other than Hopper."""

import pytest

from cutlass_backend.ir.product import Product
from cutlass_backend.jit.job import Job
from tests.compile.test_build import build
from tests.support.samples import BF16, E4M3, F16, F32, I8, ODD, specs, workload

WORKLOADS = {
    75: workload(Product(F16, F16), layout="tt"),
    80: workload(Product(F32, F32), layout="nt", output=F32),
    86: workload(Product(BF16, BF16), ODD, "nn", padded=False),
    89: workload(Product(I8, I8), output=E4M3),
    100: workload(Product(BF16, I8)),
    120: workload(Product(F16, F16), (302, 202, 78), padded=False),
}


@pytest.mark.parametrize("arch", WORKLOADS)
def test_sm80_builds_for(arch):
    spec = specs("sm80", WORKLOADS[arch], arch)[0]
    (image,) = build([Job.kernel(spec)])[1]
    assert (spec.name.encode() in image, f"-arch sm_{arch} ".encode() in image) == (True, True)
