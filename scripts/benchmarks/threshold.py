"""Small GEMMs, to see from which size on we are worth the tuning time: the evidence for min_gemm_size."""

from dataclasses import replace

import cases
import gemms

from cutlass_backend import config

_SIZES = [(128, 256, 256), (256, 512, 512), (512, 1024, 512), (1024, 1024, 1024), (2048, 2048, 1024)]


def run(names, contenders):
    with config.patch(min_gemm_size=0):
        for m, n, k in _SIZES:
            case = replace(cases.dense("gelu(linear(x, w, bias))", m, n, k), rotating=False)
            yield f"{m}x{n}x{k}", gemms.measure(case, contenders)
