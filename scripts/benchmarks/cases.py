"""The workloads as functions of named tensors, in groups."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import workloads

_FP8 = torch.float8_e4m3fn


def _fp8(x, w, x_scale, w_scale, bias=None, fast=False):
    return torch._scaled_mm(x, w.T, x_scale, w_scale, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _int8(x, w, x_scale, w_scale, bias=None):
    product = (torch._int_mm(x, w.T) * x_scale * w_scale).bfloat16()
    return product if bias is None else product + bias


def _dequantised(x, w, x_scale, w_scale, bias=None):
    return F.linear(x * x_scale, w * w_scale.T, bias)


def _swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


_NAMES = {"linear": F.linear, "gelu": F.gelu, "silu": F.silu, "rms_norm": F.rms_norm, "swiglu": _swiglu}
_QUANTISED = {"fp8": _fp8, "fp8_fast": functools.partial(_fp8, fast=True), "int8": _int8}


def _random(shape, dtype=torch.bfloat16, scale=1.0):
    """Scales, which are the fp32 tensors, are positive. Quantised values have a deviation of 32."""
    values = torch.randn(shape, device="cuda")
    if dtype is torch.float32:
        return (1 + values.tanh() / 4) * scale
    return (values * 32).round().clamp(-127, 127).to(dtype) if dtype.itemsize == 1 else (values * scale).to(dtype)


@dataclass(frozen=True)
class Case:
    expression: str
    tensors: dict  # name: the arguments of _random
    volume: int  # multiply-adds
    bare: str | None = None  # the GEMM alone, for cuBLAS
    rotating: bool = False  # whether `w` has to come from memory on every call

    def function(self, expression=None, exact=False):
        """A new function each time, so that Dynamo shares nothing between contenders. An exact one takes float64."""
        names = _NAMES | (dict.fromkeys(_QUANTISED, _dequantised) if exact else _QUANTISED)
        return eval(f"lambda {', '.join(self.tensors)}: {expression or self.expression}", names)

    def arguments(self):
        return {name: _random(*how) for name, how in self.tensors.items()}


def dense(expression, m, n, k):
    tensors = {"x": ((m, k),), "w": ((n, k), torch.bfloat16, k**-0.5), "bias": ((n,),), "aux": ((m, n),)}
    used = {name: how for name, how in tensors.items() if name in expression}
    return Case(expression, used, m * n * k, "linear(x, w)", rotating=m <= 256)


def _quantised(name, dtype, expression, m, n, k):
    tensors = dense(expression, m, n, k).tensors | {"x": ((m, k), dtype), "w": ((n, k), dtype)}
    tensors |= {"x_scale": ((m, 1), torch.float32, 1 / 32), "w_scale": ((1, n), torch.float32, k**-0.5 / 32)}
    return Case(expression.replace("linear(x, w", f"{name}(x, w, x_scale, w_scale"), tensors, m * n * k)


def _mixed(m, n, k):
    tensors = {"x": ((m, k),), "w": ((n, k), torch.int8), "scale": ((n,), torch.bfloat16, k**-0.5 / 32)}
    return Case("linear(x, w.to(x.dtype)) * scale", tensors, m * n * k, rotating=True)


def _shared(expression, m, widths, k):
    weights = {f"w{index}": ((n, k), torch.bfloat16, k**-0.5) for index, n in enumerate(widths, 1)}
    return Case(expression, {"x": ((m, k),), **weights}, m * sum(widths) * k)


def _normed(m, width, hidden):
    """A Llama's output projection, RMSNorm and gate."""
    tensors = _shared("", m, (width, hidden, hidden), width).tensors | {"aux": ((m, width),), "gain": ((width,),)}
    norm = f"y := rms_norm(stream, [{width}], gain, 1e-6)"
    expression = f"(stream := linear(x, w1) + aux, silu(linear({norm}, w2)) * linear(y, w3))"
    return Case(expression, tensors, m * width * (width + 2 * hidden))


def _wgrad(m, n, k):
    return Case("dy.T @ x", {"dy": ((k, m), torch.bfloat16, k**-0.5), "x": ((k, n),)}, m * n * k, "dy.T @ x")


def _by_size(group, make, sizes):
    return {f"{group}_{m}x{n}x{k}": make(m, n, k) for m, n, k in sizes}


_linear = functools.partial(dense, "linear(x, w)")
_GATE = "silu(linear(x, w1)) * linear(x, w2)"

GROUPS = {
    "fused": {name: dense(*row) for name, row in workloads.FUSED.items()},
    "plain": _by_size("plain", _linear, workloads.PLAIN),
    "gated": _by_size("gated", lambda m, n, k: _shared(_GATE, m, (n, n), k), workloads.GATED),
    "shared": {
        "chunked": _shared("swiglu(linear(x, w1))", 8192, (16384,), 2048),
        "normed": _normed(8192, 2048, 8192),
        "qkv": _shared("(linear(x, w1), linear(x, w2), linear(x, w3))", 8192, (2048, 512, 512), 2048),
    },
    "decode": _by_size("decode", _linear, workloads.DECODE),
    **{
        group: {f"{group}_{name}": _quantised(group, dtype, *row) for name, row in workloads.FUSED.items()}
        for group, dtype in (("fp8", _FP8), ("fp8_fast", _FP8), ("int8", torch.int8))
    },
    "mixed": _by_size("mixed", _mixed, workloads.DECODE),
    # ViT-B's weight gradients, for 128 images of 197 tokens.
    "wgrad": _by_size("wgrad", _wgrad, [(768, 768, 25216), (2304, 768, 25216), (768, 3072, 25216)]),
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def select(names):
    """The cases that these names of cases and of groups stand for. `gated` brings `shared` with it."""
    chosen = {}
    for name in names:
        if name not in GROUPS and name not in CASES:
            raise SystemExit(f"{name} is neither a group ({', '.join(GROUPS)}) nor a workload ({', '.join(CASES)})")
        chosen |= (GROUPS.get(name) or {name: CASES[name]}) | (GROUPS["shared"] if name == "gated" else {})
    return chosen
