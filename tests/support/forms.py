"""A small function for each operand type, form of product and reduction, for the CPU's tests and the GPU's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch._inductor.inductor_prims import prepare_softmax_online
from torch.utils._pytree import tree_leaves

from tests.support import cases
from tests.support.cases import r

BF16, F32, E4M3, E5M2 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
M, N, K = 208, 160, 96  # ragged for every tile


@dataclass(frozen=True)
class Case:
    """Each of `words` must be in the name of one of our kernels. `arguments` takes the number of rows."""

    name: str
    function: Callable
    arguments: Callable
    words: tuple[str, ...]
    backward: bool = False
    alone: bool = False  # nothing is left for Inductor to compute


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8, device=cases.DEVICE)


def scales(*shape):
    return torch.rand(shape, device=cases.DEVICE) + 0.5


def scaled_mm(x, w, x_scale, w_scale, bias=None, dtype=BF16, fast=False):
    if x.dtype is torch.float64:
        return (x @ w.T) * x_scale * w_scale + (0 if bias is None else bias)
    if x.is_cpu and x_scale.dim() and type(x) is torch.Tensor and not torch.compiler.is_compiling():  # it has no kernel
        return scaled_mm(x.double(), w.double(), x_scale, w_scale, bias).to(dtype)
    return torch._scaled_mm(x, w.T, x_scale, w_scale, bias, out_dtype=dtype, use_fast_accum=fast)


def fp8(m, rows=True, a=E4M3):
    both = (scales(m, 1), scales(1, N)) if rows else (scales(), scales())
    return r(m, K, dtype=a), r(N, K, dtype=E4M3), *both


def to(y, dtype):
    """The float64 reference is not rounded."""
    return y if y.dtype is torch.float64 else y.to(dtype)


def dequantised(x, w, x_scale, w_scale):
    return to(torch._int_mm(x, w.T) * x_scale * w_scale, BF16)


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def geglu(x, gate, up, gate_bias, up_bias):
    return F.gelu(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias)


def chunked(x, w, bias):
    gate, up = F.linear(x, w, bias).chunk(2, -1)
    return F.silu(gate) * up


def lora(x, w, down, up, scale=1.5):
    """As peft writes it. The adapter may have a type of its own."""
    return (F.linear(x, w) + F.linear(F.linear(x.to(down.dtype), down), up) * scale).to(x.dtype)


def lora_swiglu(x, *weights, scale=1.5):
    return F.silu(lora(x, *weights[:3], scale)) * lora(x, *weights[3:], scale)


def lora_projections(x, *weights):
    return [lora(x, *weights[i : i + 3]) for i in range(0, len(weights), 3)]


def several_adapted(m, count, dtype=BF16):
    return r(2, m // 2, K), *(weight / 4 for _ in range(count) for weight in adapted(m, dtype)[1:])


def adapted(m, dtype=BF16):
    return *linear(m), r(16, K, dtype=dtype), r(N, 16, dtype=dtype)


def loss(x, w, target):
    """Inductor puts this op in place of a softmax's two reductions, but only on a GPU."""
    logits = to(F.linear(x, w), F32).flatten(0, 1)
    largest, total = prepare_softmax_online(logits, 1)
    return (total.log() - (logits - largest).gather(1, target[:, None])).mean(), largest, total


def projections(x, *weights):
    return [F.linear(x, w) for w in weights]


def quantised_with_amax(x, w):
    y = F.linear(x, w).relu()
    return to(y, E4M3), y.abs().amax()


def reduced(reduce):
    return lambda x, w: (y := F.linear(x, w), reduce(y))


def rms_norm(x, w, residual):
    y = F.linear(x, w) + residual
    wide = to(y, F32)
    return y, (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(y.dtype)


def linear(m):
    return r(2, m // 2, K), r(N, K)


def gated(m):
    return *linear(m), r(N, K)


CASES = [
    Case("fp8_rows", lambda *xs: F.gelu(scaled_mm(*xs)), lambda m: (*fp8(m), r(N)), ("e4m3",), alone=True),
    Case("fp8_tensor_fast", lambda *xs: scaled_mm(*xs, fast=True), lambda m: fp8(m, False), ("e4m3",), alone=True),
    Case("fp8_e5m2", scaled_mm, lambda m: fp8(m, False, E5M2), ("e5m2xe4m3",), alone=True),
    Case("fp8_output", lambda *xs: scaled_mm(*xs, dtype=E4M3), lambda m: fp8(m, False), ("e4m3",), alone=True),
    Case("int8", dequantised, lambda m: (int8(m, K), int8(N, K), scales(m, 1), scales(N)), ("i8",), alone=True),
    Case("int8_n_major", lambda x, w: torch._int_mm(x, w), lambda m: (int8(m, K), int8(K, N)), ("i8",)),
    Case(
        "int8_weights",
        lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale,
        lambda m: (r(2, m // 2, K), int8(N, K), r(N)),
        ("i8xbf16",),
        alone=True,
    ),
    Case(
        "fp8_weights",
        lambda x, w: F.linear(x, w.to(x.dtype)).relu(),
        lambda m: (r(m, K, dtype=torch.float16), r(N, K, dtype=E4M3)),
        ("e4m3xf16",),
        alone=True,
    ),
    Case("swiglu", swiglu, gated, ("gated",), alone=True),
    Case("geglu", geglu, lambda m: (*gated(m), r(N), r(N)), ("gated",), alone=True),
    Case("chunked", chunked, lambda m: (r(2, m // 2, K), r(2 * N, K), r(2 * N)), ("gated",), alone=True),
    Case("glu", lambda x, w: F.glu(x @ w), lambda m: (r(m, K), r(K, 2 * N)), ("gated",), alone=True),
    Case(
        "swiglu_training",
        lambda x, gate, up, down: F.linear(swiglu(x, gate, up), down),
        lambda m: (r(2, m // 2, 32), r(N, 32), r(N, 32), r(4 * N, N)),
        ("gated", "summed"),
        backward=True,
        alone=True,
    ),
    Case(
        "chunked_training",
        lambda x, w, bias, down: F.linear(chunked(x, w, bias), down),
        lambda m: (r(2, m // 2, K), r(2 * N, K), r(2 * N), r(4 * N, N)),
        ("gated", "_sum"),
        backward=True,
    ),
    Case(
        "glu_training",
        lambda x, w, down: F.linear(F.glu(F.linear(x, w)), down),
        lambda m: (r(2, m // 2, K), r(2 * N, K), r(4 * N, N)),
        ("gated",),
        backward=True,
        alone=True,
    ),
    Case(
        "summed",
        lambda a, b, c, d: (a @ b + c @ d).tanh(),
        lambda m: (r(m, K), r(K, N), r(m, 40), r(40, N)),
        ("summed",),
        alone=True,
    ),
    Case(
        "addmm_chain",
        lambda a, b, c, d, bias: torch.addmm(torch.addmm(torch.addmm(bias, a, b), c, d), a, b * 2),
        lambda m: (r(m, K), r(K, N), r(m, 200), r(200, N), r(N)),
        ("summed",),
    ),
    Case(
        "concatenated",
        lambda x, w, other, down: F.linear(torch.cat([other, F.gelu(F.linear(x, w))], -1), down),
        lambda m: (*linear(m), r(2, m // 2, 40), r(4 * N, 40 + N)),
        ("summed", "normal_cdf"),
        alone=True,
    ),
    Case("lora", lambda *xs: lora(*xs).tanh(), adapted, ("summed",)),
    Case("lora_training", lora, adapted, ("summed",), backward=True),
    Case("siblings", projections, lambda m: (*linear(m), r(64, K), r(72, K)), ("siblings",), alone=True),
    Case(
        "siblings_with_biases",
        lambda x, w, v, b, c: (F.linear(x, w, b).relu(), F.linear(x, v, c).relu()),
        lambda m: (*linear(m), r(64, K), r(N), r(64)),
        ("siblings",),
        alone=True,
    ),
    Case("siblings_training", projections, lambda m: (*gated(m), r(64, K)), ("siblings", "summed"), backward=True),
    Case(
        "bias_gradient",
        lambda x, w, bias, down: F.linear(F.gelu(F.linear(x, w, bias)), down),
        lambda m: (*linear(m), r(N), r(4 * N, N)),
        ("_sum",),
        backward=True,
    ),
    Case("row_max", reduced(lambda y: y.max(-1).values), linear, ("_amax",)),
    Case("column_min", reduced(lambda y: y.amin((0, 1), keepdim=True)), linear, ("_amin",)),
    Case("column_block_amax", reduced(lambda y: y.view(-1, 128, N).abs().amax(1)), lambda _: linear(384), ("_amax",)),
    Case("square_block_amax", reduced(lambda y: y.view(-1, 32, 5, 32).amax((1, 3))), lambda _: linear(192), ("_amax",)),
    Case("mean_of_each_sample", lambda x, w: F.linear(x, w).relu().mean(1), lambda _: linear(96), ("_sum",)),
    Case("row_product", reduced(lambda y: (1 + to(y, F32) / 64).prod(-1)), linear, ("_prod",)),
    Case("mean_alone", lambda x, w: F.linear(x, w).square().mean(), linear, ("_sum",)),
    Case("fp8_amax", quantised_with_amax, linear, ("_amax",)),
    Case("loss", loss, lambda m: (r(2, m // 2, K), r(1001, K), scales(m).mul(600).long()), ("_sumexp",)),
    Case("rms_norm", rms_norm, lambda m: (*linear(m), r(2, m // 2, N)), ("_rows",), alone=True),
    Case("layer_norm", reduced(lambda y: F.layer_norm(y, (N,))), linear, ("_rows",), alone=True),
    Case("row_variance", reduced(lambda y: sum(torch.var_mean(to(y, F32), -1))), linear, ("_sum", "_m2")),
]
BY_NAME = {case.name: case for case in CASES}


def with_gradients(function):
    def run(*arguments):
        leaves = [argument.detach().requires_grad_() for argument in arguments]
        results = tree_leaves(function(*leaves))
        seeds = [torch.arange(y.numel(), device=y.device).remainder(7).sub(3).view(y.shape).to(y) for y in results]
        return *(y.detach() for y in results), *torch.autograd.grad(results, leaves, seeds)

    return run
