"""Norms after a GEMM, and their gradients: functions that read reductions of whole rows."""

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from tests.support.cases import r

BATCH, TOKENS, WIDTH, INNER = 5, 32, 336, 96


def layer_norm(x, gain, shift):
    return F.layer_norm(x, x.shape[-1:], gain, shift)


def rms_norm(x, gain, _):
    """As transformers writes it."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def torchs_rms_norm(x, gain, _):
    return F.rms_norm(x, x.shape[-1:], gain, 1e-6)


NORMS = {norm.__name__: norm for norm in (layer_norm, rms_norm, torchs_rms_norm)}


def sublayer(norm):
    """The norm's input comes from a GEMM, and so does the gradient of its result."""

    def function(hidden, down, residual, parameters, up):
        x = residual + F.linear(hidden, down)
        return x, F.linear(norm(x, parameters[0], parameters[1]), up)

    return function


def sublayer_arguments(tokens=TOKENS, width=WIDTH, dtype=torch.bfloat16):
    hidden, down, residual = r(BATCH, tokens, INNER), r(width, INNER), r(BATCH, tokens, width)
    return [x.to(dtype) for x in (hidden, down, residual, r(2, width) + 1, r(8 * width, width) / 8)]


def with_dynamic_tokens(compiled):
    def run(hidden, down, residual, *others):
        for each in (hidden, residual):
            torch._dynamo.mark_dynamic(each, 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            return compiled(hidden, down, residual, *others)

    return run


def with_large_means(hidden, down, residual, *others):
    return [hidden, down, residual + 200 * r(*residual.shape[:-1], 1).to(residual.dtype), *others]


def with_outliers(hidden, down, residual, *others):
    return [hidden, down, residual.index_fill(-1, torch.tensor([3, 77], device=residual.device), 3000), *others]


def _after_a_residual(norm):
    def function(hidden, down, residual, parameters):
        x = residual + F.linear(hidden, down)
        return x, norm(x, *parameters)

    return lambda: (function, sublayer_arguments()[:-1])


def _tokens_first():
    """As around `nn.MultiheadAttention` under autocast, with the statistics that a backward pass needs."""

    def function(hidden, down, residual, gain, shift):
        y = F.linear(hidden, down)
        seed = inductor_prims.lookup_seed(inductor_prims.seeds(1, y.device), 0)
        mask = (inductor_prims.random(y.shape, seed, "rand").transpose(0, 1)) > 0.2
        x = residual + y.transpose(0, 1) * mask
        return *torch.native_layer_norm(x, x.shape[-1:], gain, shift, 1e-5), mask

    hidden, down, residual, (gain, shift), _ = sublayer_arguments()
    return function, [hidden, down, residual.transpose(0, 1).contiguous().float(), gain.float(), shift.float()]


def _gradient():
    def function(a, b, c, d, x, mean, factor, gain, residual):
        grad = (F.linear(a, b) + F.linear(c, d)).to(gain.dtype)
        of_x, of_gain, of_shift = torch.ops.aten.native_layer_norm_backward(
            grad, x.to(gain.dtype), x.shape[-1:], mean, factor, gain, gain, [True] * 3
        )
        return of_x.to(x.dtype) + residual, of_gain, of_shift

    hidden, down, x, (gain, _), _ = sublayer_arguments()
    mean, factor = r(2, BATCH, TOKENS, 1).float()
    return function, [hidden, down, hidden.flip(0), down.flip(0), x, mean, factor, gain.float(), x.flip(0)]


def _scaled_rows():
    def function(a, b):
        y = torch.bmm(a, b)
        largest = y.abs().amax(-1, keepdim=True)
        return y / largest, largest

    return function, [r(3, 70, 64), r(3, 64, 1040)]


# name: what makes a function and its arguments
CASES = {
    "layer norm": _after_a_residual(layer_norm),
    "layer norm, tokens first": _tokens_first,
    "layer norm's gradient": _gradient,
    "rms norm": _after_a_residual(rms_norm),
    "rows scaled by their amax": _scaled_rows,
}
