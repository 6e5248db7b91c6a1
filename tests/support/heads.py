"""Rotary embeddings, norms over heads and gates over alternating columns, in the ways that libraries write them."""

import torch
import torch.nn.functional as F

from tests.support.cases import r
from tests.support.forms import to

BATCH, TOKENS, WIDTH = 2, 48, 96


def project(x, w, head, bias=None):
    """In attention's order of dimensions."""
    return F.linear(x, w, bias).unflatten(-1, (-1, head)).transpose(1, 2)


def by_halves(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), -1) * sin


def by_chunks(q, cos, sin):
    (first, second), cos, sin = q.chunk(2, -1), cos[..., : q.shape[-1] // 2], sin[..., : q.shape[-1] // 2]
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)


def by_alternate_columns(q, cos, sin):
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def by_pairs(q, cos, sin):
    (real, imaginary), cos, sin = q.unflatten(-1, (-1, 2)).unbind(-1), cos[..., ::2], sin[..., 1::2]
    return torch.stack((real * cos - imaginary * sin, imaginary * cos + real * sin), -1).flatten(-2)


def in_part(rotate, width=32):
    def rotated(q, cos, sin):
        return torch.cat((rotate(q[..., :width], cos[..., :width], sin[..., :width]), q[..., width:]), -1)

    return rotated


def normed(q, gain):
    wide = to(q, torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(q.dtype)


def centred(q, gain):
    q = q - q.mean(-1, keepdim=True)
    return normed(q, gain)


def rotary(rotate, head, norm=None, bias=False, heads=3):
    """A function and its arguments."""

    def function(x, w, cos, sin, gain, offset):
        q = project(x, w, head, offset if bias else None)
        return rotate(norm(q, gain) if norm else q, cos, sin)

    tables = (r(1, 1, TOKENS, head) for _ in "cs")
    return function, (r(BATCH, TOKENS, WIDTH), r(heads * head, WIDTH) / 8, *tables, r(head), r(heads * head))


def before_a_gemm(rotate, norm, head=64):
    """The gradient that its backward pass rotates is a product."""

    def function(q, cos, sin, gain, w):
        return F.linear(rotate(norm(q, gain) if norm else q, cos, sin).flatten(-2), w)

    tables = (r(TOKENS, 1, head) for _ in "cs")
    return function, (r(BATCH, TOKENS, 3, head), *tables, r(head), r(WIDTH, 3 * head) / 8)


def with_gradient(function):
    """Of its first argument."""

    def step(q, *others):
        result = function(q := q.detach().requires_grad_(), *others)
        return result.detach(), *torch.autograd.grad(result, q, torch.ones_like(result).cumsum(-1).remainder(5) - 2)

    return step


BACKWARD = {
    "halves": (by_halves, None),
    "chunks": (by_chunks, None),
    "alternate columns": (by_alternate_columns, None),
    "pairs": (by_pairs, None),
    "part by halves": (in_part(by_halves), None),
    "norm": (by_halves, normed),
}


def attention_inputs(norm=None, bias=False, head=64):
    def function(x, cos, sin, weights, gains, biases):
        q, k, v = (project(x, w, head, b if bias else None) for w, b in zip(weights, biases, strict=True))
        q, k = (by_halves(norm(y, gain) if norm else y, cos, sin) for y, gain in zip((q, k), gains, strict=True))
        return q, k, v

    widths = [4 * head, 2 * head, 2 * head]
    tensors = [r(n, WIDTH) / 8 for n in widths], [r(head), r(head)], [r(n) for n in widths]

    def flat(x, cos, sin, *others):
        return function(x, cos, sin, others[:3], others[3:5], others[5:])

    tables = (r(1, 1, TOKENS, head) for _ in "cs")
    return flat, (r(BATCH, TOKENS, WIDTH), *tables, *(x for each in tensors for x in each))


def alternating_gate(n=640):
    def function(x, w, bias):
        both = F.linear(x, w, bias)
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(gate * 1.702)

    return function, (r(BATCH, TOKENS, WIDTH), r(n, WIDTH) / 8, r(n))


def quantised_in_blocks(block=128):
    def function(x, w):
        blocks = to(F.linear(x, w).relu(), torch.float32).unflatten(-1, (-1, block))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        return to(blocks / scales, torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)

    return function, (r(BATCH * TOKENS, WIDTH), r(3 * block, WIDTH) / 8)


def quantised_both_ways(rows):
    """The second copy is the one that a weight's gradient reads."""
    quantise, _ = quantised_in_blocks()

    def function(x, w):
        data, scales = quantise(x, w)
        return data, scales, data.T.contiguous()

    return function, (r(rows, WIDTH), r(256, WIDTH) / 8)


def largest_of_each_head():
    return lambda x, w: project(x, w, 32).amax(-1), (r(BATCH, TOKENS, WIDTH), r(160, WIDTH) / 8)


def contiguous_heads(tokens):
    return lambda x, w: project(x, w, 80).contiguous(), (r(BATCH, tokens, WIDTH), r(240, WIDTH) / 8)


def with_tokens(arguments, batch, tokens):
    """The arguments for another batch size and number of tokens, with both marked as dynamic."""

    def resized(x):
        sizes = {3: {0: batch, 1: tokens}, 4: {2: tokens}}.get(x.dim(), {})
        x = r(*(sizes.get(dim, size) for dim, size in enumerate(x.shape))) if sizes else x
        for dim in sizes:
            torch._dynamo.mark_dynamic(x, dim)
        return x

    return tuple(map(resized, arguments))


# The cases that are also fused with a dynamic number of tokens.
DYNAMIC = ("halves with a bias", "alternate columns", "qkv with norms", "alternating gate")

# name: what makes the function and its arguments, and the ops across columns that its one epilogue must have
CASES = {
    "halves": (lambda: rotary(by_halves, 128), {"roll", "within"}),
    "halves with a bias": (lambda: rotary(by_halves, 96, bias=True), {"roll", "within"}),
    "chunks": (lambda: rotary(by_chunks, 64, bias=True), {"roll", "within"}),
    "alternate columns": (lambda: rotary(by_alternate_columns, 80), {"roll", "within"}),
    "pairs": (lambda: rotary(by_pairs, 64), {"roll", "within"}),
    "part by halves": (lambda: rotary(in_part(by_halves), 80), {"roll", "within"}),
    "part by pairs": (lambda: rotary(in_part(by_pairs), 128), {"roll", "within"}),
    "norm": (lambda: rotary(by_halves, 128, normed), {"roll", "within", "head_sum"}),
    "centred norm": (lambda: rotary(by_pairs, 32, centred, bias=True), {"roll", "within", "head_sum"}),
    "qkv": (attention_inputs, {"roll", "within"}),
    "qkv with norms": (lambda: attention_inputs(normed, bias=True), {"roll", "within", "head_sum"}),
    "alternating gate": (alternating_gate, {"roll"}),
    "quantised in blocks": (quantised_in_blocks, {"head_amax"}),
    "quantised and transposed": (lambda: quantised_both_ways(208), {"head_amax"}),
    "largest of each head": (largest_of_each_head, {"head_amax"}),
    "contiguous heads": (lambda: contiguous_heads(TOKENS), set()),
    "contiguous heads, odd length": (lambda: contiguous_heads(37), set()),
}
