import torch
import torch.nn.functional as F

from cutlass_backend import config
from cutlass_backend.kernels.spec import Binary
from cutlass_backend.runtime import kernel
from tests.support.cases import r


def forced(function, family="lean", dynamic=None, **options):
    """The function compiled so that one family takes every GEMM that it can. Inductor would pad by timing."""
    options = {"min_gemm_size": 0, "contenders": [family], "max_candidates": 1, "shape_padding": False} | options
    return torch.compile(function, backend="cutlass", dynamic=dynamic, options=options)


def loaded(spec):
    """The kernel, with no tuner in between. No entry of the cache has these keys, so it is found by its source."""
    return kernel.load(Binary(spec, "0" * 32, "0" * 32), config.current(), 0)


def ffn(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def ffn_arguments(m=512, n=512, k=256, dtype=torch.bfloat16):
    return r(m, k, dtype=dtype), r(n, k, dtype=dtype), r(n, dtype=dtype)
