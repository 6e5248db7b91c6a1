import torch
import torch.nn.functional as F

from tests.support.cases import r


def forced(function, family="lean", dynamic=None, **options):
    """The function compiled so that one family takes every GEMM that it can. Inductor would pad by timing."""
    options = {"min_gemm_size": 0, "contenders": [family], "max_candidates": 1, "shape_padding": False} | options
    return torch.compile(function, backend="cutlass", dynamic=dynamic, options=options)


def ffn(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def ffn_arguments(m=512, n=512, k=256, dtype=torch.bfloat16):
    return r(m, k, dtype=dtype), r(n, k, dtype=dtype), r(n, dtype=dtype)
