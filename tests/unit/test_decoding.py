"""A launch takes the norm before it and the write to a cache after it, unless anything else could tell."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.ir import interpreter
from tests.support import cpu, decoding, launches
from tests.support.cases import r
from tests.support.decoding import HEAD, WIDTH, cache, positions, read, written
from tests.support.heads import normed, project
from tests.support.numerics import assert_right

# What reads the cache, counts the tokens, and makes a rotary embedding's tables or the index of Q.
_OTHER_OPS = {"cumsum", "add", "copy_", "iota", "repeat", "clone", "full", "empty_strided"}


def fused(function, arguments, **options):
    compiled, fusion_pass = cpu.compiled(function, **{"codegen": False} | options)
    assert_right(function, compiled, arguments)
    return fusion_pass


def taken(fusion_pass):
    norms = any(fusion.product.norm for fusion in fusion_pass.fusions)
    return ["_norm"] * norms + ["_cache"] * any(fusion.outputs[0].cached for fusion in fusion_pass.fusions)


@pytest.mark.parametrize("name", decoding.CASES)
def test_it_is_one_launch(name):
    fusion_pass = fused(*decoding.CASES[name]())
    assert (len(fusion_pass.fusions), taken(fusion_pass)) == (1, decoding.words(name))
    assert set(fusion_pass.leftovers) <= _OTHER_OPS


@pytest.mark.parametrize("name", ["gemma's norm", "cache from a counter", "norm, qkv and cache, batched"])
def test_inductor_generates_code_around_the_call(name):
    assert taken(fused(*decoding.CASES[name](), codegen=True)) == decoding.words(name)


def test_every_variant_of_the_launch_is_right():
    function, arguments = decoding.CASES["norm, qkv and cache, batched"]()
    plan = max(fused(function, arguments).plans, key=lambda plan: plan.sizes.volume)
    assert {bool(choice.fusion.product.norm) for choice in plan.layouts} == {True, False}
    for variant in range(1, len(plan.layouts)):
        torch._dynamo.reset()
        fused(function, arguments, variant=variant)


@pytest.mark.parametrize("name", ["gemma's norm", "cache in any order"])
def test_the_check_finds_a_wrong_result(name):
    ((workload, _),) = launches.trial(name).runs
    fusion, arguments = workload.fusion, Tensors(torch.device("cpu")).arguments(workload)
    named = fusion.arguments(arguments)
    named.outputs[0].copy_(launches.expected(fusion, arguments)[0])
    assert check.mismatch(fusion, arguments) is None
    if fusion.product.norm:
        named.parts[0].a.norm.add_(1)
    else:
        index = interpreter.positions(fusion.outputs[0], named.inputs)
        index.copy_(index.roll(1))
    assert "wrong result" in check.mismatch(fusion, arguments)


def _scaled_by(statistic):
    return lambda x, gain, w: F.linear(gain * (x.float() * torch.rsqrt(statistic(x.float()) + 1e-6)).to(x.dtype), w)


def _changed_meanwhile(x, gain, w):
    y = normed(x, gain)
    x.mul_(2)
    gain.add_(1)
    return F.linear(y, w)


NOT_NORMS = {
    "also returned": lambda x, gain, w: (F.linear(y := normed(x, gain), w), y),
    "also the residual": lambda x, gain, w: F.linear(y := normed(x, gain), w) + y[:, :64],
    "the other operand": lambda x, gain, w: F.linear(w, normed(x, gain)),
    "transposed": lambda x, gain, w: normed(x, gain).T @ w[:8],
    "in shorter rows": lambda x, gain, w: F.linear(normed(x, gain).view(-1, WIDTH // 2), w[:, : WIDTH // 2]),
    "of many rows": lambda x, gain, w: F.linear(normed(x.repeat(9, 1), gain), w),
    "with a gain for each row": lambda x, gain, w: F.linear(normed(x, gain[:8, None]), w),
    "over the rows": _scaled_by(lambda x: x.pow(2).mean(0, keepdim=True)),
    "by a sum": _scaled_by(lambda x: x.pow(2).sum(-1, keepdim=True)),
    "by a fourth power": _scaled_by(lambda x: x.pow(4).mean(-1, keepdim=True)),
    "by another tensor": _scaled_by(lambda x: x.flip(0).pow(2).mean(-1, keepdim=True)),
    "centred": lambda x, gain, w: F.linear(F.layer_norm(x, gain.shape, gain), w),
}


@pytest.mark.parametrize("name", NOT_NORMS)
def test_a_near_miss_of_a_norm_is_left_alone(name):
    assert taken(fused(NOT_NORMS[name], (r(8, WIDTH), r(WIDTH), r(64, WIDTH)))) == []


def test_a_norm_reads_its_arguments_before_they_change():
    fused(_changed_meanwhile, (r(8, WIDTH), r(WIDTH), r(64, WIDTH)), codegen=True)


def _read_before(x, w, kept, at):
    return read(kept) + written(x, w, kept, at)


def _returned_too(x, w, kept, at):
    return read(kept.index_copy_(2, at, new := project(x, w, HEAD))), new


def _accumulated(x, w, kept, at):
    return read(torch.ops.aten.index_put_(kept, [None, None, at], project(x, w, HEAD), accumulate=True))


def _written_twice(x, w, kept, at):
    return written(x, w, kept, at) + read(kept.index_fill_(2, at - 1, 0))


NOT_CACHES = {
    "read before": _read_before,
    "returned too": _returned_too,
    "accumulated": _accumulated,
    "written twice": _written_twice,
    "a copy": lambda x, w, kept, at: written(x, w, kept.clone(), at),
    "part of it": lambda x, w, kept, at: written(x, w, kept[:, :, 2:], at),
    "along the batch": lambda x, w, kept, at: read(kept[:, :, :2].index_copy_(0, at % 2, project(x, w, HEAD))),
    "at positions from the product": lambda x, w, kept, at: read(
        kept.index_copy_(2, at + (new := project(x, w, HEAD)).isnan().any(), new)
    ),
}


@pytest.mark.parametrize("name", NOT_CACHES)
def test_a_near_miss_of_a_cache_is_left_alone(name):
    arguments = r(2, 2, WIDTH), r(2 * HEAD, WIDTH), cache(2, 2), positions(6, 3)
    assert taken(fused(NOT_CACHES[name], arguments)) == []


def test_a_step_may_change_the_positions_after_it_has_used_them():
    def function(x, w, kept, at):
        result = written(x, w, kept, at)
        at.add_(2)
        return result

    arguments = r(2, 2, WIDTH), r(2 * HEAD, WIDTH), cache(2, 2), positions(6, 3)
    assert taken(fused(function, arguments, codegen=True)) == ["_cache"]


@pytest.mark.parametrize("name", sorted(decoding.CASES.keys() & launches.FUNCTIONS.keys()))
def test_the_kernel_that_is_tried_alone_has_the_feature(name):
    words = [*decoding.words(name), *[f"_i{bits}x" for bits in "48" if f"int{bits}" in name]]
    assert [word for word in words if word not in launches.trial(name).spec.name] == []
