"""A launch takes the norm before it and the write to a cache after it, unless anything else could tell."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.joint import norms
from cutlass_backend.inductor.plan.baseline import _Extraction
from cutlass_backend.ir import interpreter
from tests.support import cpu, decoding, launches
from tests.support.cases import r
from tests.support.decoding import HEAD, WIDTH, cache, positions, read, written
from tests.support.forms import with_gradients
from tests.support.heads import by_halves, normed, project
from tests.support.numerics import assert_as_accurate, assert_right, clone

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


def deferred(fusion_pass):
    return [bool(fusion.product.norm and fusion.product.norm.is_deferred) for fusion in fusion_pass.fusions]


@pytest.mark.parametrize("name", decoding.DEFERRED)
def test_two_launches_share_the_norm_between_them(name):
    fusion_pass = fused(*decoding.DEFERRED[name](), codegen=name == "deferred, gated")
    assert (deferred(fusion_pass), fusion_pass.leftovers) == ([False, True], [])


@pytest.mark.parametrize("outlier", [1, 30, 3000])
@pytest.mark.parametrize("norm", [normed, decoding.gemma_normed, decoding.torch_normed])
def test_a_deferred_norm_is_as_accurate_as_eager_even_where_eager_is_lucky(norm, outlier):
    """With 1024 columns, a lone outlier's normalised value is 32, which eager need not round."""
    function, (x, residual, gain, *weights) = decoding.between(norm, torch.relu, (80,), outlier=outlier, k=1024)
    arguments, (compiled, fusion_pass) = (
        (x, residual + 20 * (outlier == 1), gain, *weights),
        cpu.compiled(function, codegen=False),
    )
    assert_as_accurate(
        compiled(*arguments), function(*arguments), function(*clone(arguments, torch.float64)), factor=1.45
    )
    assert deferred(fusion_pass) == [False, True]


@pytest.mark.parametrize(
    ("name", "options"), [("deferred", {"codegen": True}), ("deferred, gated", {}), ("deferred", {"tune_sizes": [200]})]
)
def test_training_defers_the_norm_and_saves_only_its_input_and_its_factors(monkeypatch, name, options):
    monkeypatch.setattr(norms, "_LEAST_BYTES", 0)
    function, arguments = decoding.DEFERRED[name]()
    compiled, fusion_pass = cpu.compiled(function, **{"codegen": False} | options)

    def marked(*tensors):
        for tensor in tensors[:2] if "tune_sizes" in options else ():
            torch._dynamo.mark_dynamic(tensor, 1)
        return compiled(*tensors)

    assert_right(with_gradients(function), with_gradients(marked), arguments)
    assert fusion_pass.plans[0].task.dynamic == ("tune_sizes" in options)
    assert deferred(fusion_pass)[:2] == [False, True]
    values = [
        node.meta["val"]
        for node in fusion_pass.graphs[0].nodes
        if node.op == "call_function" and "aten" in str(node.target) and not node.target.is_view
    ]
    assert [value.shape for value in values if value.shape[-1] == arguments[0].shape[-1]] == []


@pytest.mark.parametrize(("options", "defers"), [({"tune_sizes": [100]}, True), ({}, False)])
def test_dynamic_rows_defer_a_norm_at_named_sizes(options, defers):
    function, (x, residual, *weights) = decoding.between(normed, torch.relu, (100,))
    compiled, fusion_pass = cpu.compiled(function, **options)
    for rows in (100, 33):
        arguments = x[:rows].clone(), residual[:rows].clone(), *weights
        for tensor in arguments[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_right(function, compiled, arguments)
    assert deferred(fusion_pass) == [False, defers]


def _losing(monkeypatch, loses):
    decide = cpu.CpuPass.decide

    def deciding(self, plans, options):
        self.plans.clear()
        pairs = zip(plans, decide(self, plans, options), strict=True)
        return [Decision(reason="it lost") if loses(plan.layouts[0].fusion) else each for plan, each in pairs]

    monkeypatch.setattr(cpu.CpuPass, "decide", deciding)


@pytest.mark.parametrize("loses", [lambda fusion: fusion.product.norm, lambda fusion: len(fusion.outputs) > 1])
def test_a_norm_is_not_deferred_if_either_launch_loses_its_race(monkeypatch, loses):
    _losing(monkeypatch, loses)
    fusion_pass = fused(*decoding.DEFERRED["deferred"]())
    assert [fusion.product.norm for fusion in fusion_pass.fusions] == [None] * 2
    assert not any(output.reduction for fusion in fusion_pass.fusions for output in fusion.outputs)


def test_a_fused_weight_races_inductors_one_gemm_and_is_put_back_if_it_loses(monkeypatch):
    gemms = []

    def loses(fusion):
        return fusion.copies > 1

    def deciding(self, plans, options, decide=cpu.CpuPass.decide):
        gemms.extend(_Extraction(plan.baseline_region, {}).module.code.count("aten.addmm") for plan in plans)
        return decide(self, plans, options)

    monkeypatch.setattr(cpu.CpuPass, "decide", deciding)
    _losing(monkeypatch, loses)
    fusion_pass = fused(*decoding.CASES["norm, split qkv and cache"](), codegen=True)
    assert (gemms, [(plan.sizes.n, plan.layouts[0].fusion.copies) for plan in fusion_pass.plans]) == (
        [1, 1],
        [(8 * HEAD, 1)],
    )


def _rotated(q):
    return by_halves(q.unflatten(-1, (-1, HEAD)), 0.5, 2)


NOT_PIECES = {
    "no heads": lambda y: [piece.sin() for piece in decoding.sliced(y)],
    "also read whole": lambda y: [*map(_rotated, decoding.sliced(y)), y.cumsum(0)],
    "a piece is returned": lambda y: [*map(_rotated, decoding.sliced(y)[:2]), decoding.sliced(y)[2]],
    "overlapping": lambda y: [_rotated(y[:, start : start + 4 * HEAD]) for start in (0, HEAD, 4 * HEAD)],
    "of rows": lambda y: [*map(_rotated, y.split(2))],
}


@pytest.mark.parametrize("name", NOT_PIECES)
def test_a_near_miss_of_a_fused_weight_stays_one_gemm(name):
    fusion_pass = fused(lambda x, w: NOT_PIECES[name](F.linear(x, w)), (r(6, WIDTH), r(8 * HEAD, WIDTH)))
    assert [(plan.sizes.n, plan.layouts[0].fusion.copies) for plan in fusion_pass.plans] == [(8 * HEAD, 1)]


NOT_DEFERRED = {
    "in fp16": lambda function, xs: (function, [x.half() / 16 for x in xs]),
    "computed weights": lambda function, xs: (lambda x, y, gain, *ws: function(x, y, gain.flip(0), *ws), xs),
    "also returned": lambda _, xs: (
        lambda x, y, gain, v, w: (z := normed(y + F.linear(x, v), gain), F.linear(z, w)),
        xs,
    ),
    "of other rows": lambda _, xs: (
        lambda x, y, gain, v, w: F.linear(normed(F.linear(x, v).view(-1, 64), gain[:64]), w[:, :64]),
        xs,
    ),
}


@pytest.mark.parametrize("name", NOT_DEFERRED)
def test_a_near_miss_of_a_deferred_norm_is_left_alone(name):
    fusion_pass = fused(*NOT_DEFERRED[name](*decoding.DEFERRED["deferred"]()))
    assert not any(deferred(fusion_pass))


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
