"""A head that stores exponentials: no kernel of Inductor's is as wide as the logits, and all results stay right."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.joint import exponentials
from cutlass_backend.inductor.ops import stored
from tests.support import cpu, losses
from tests.support.losses import VOCABULARY, WIDTH
from tests.support.numerics import assert_right


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    losses.take_any_size(monkeypatch, exponentials)


def checked(function, arguments, **options):
    compiled, fusion_pass = cpu.compiled(function, **{"codegen": False} | options)
    assert_right(losses.with_gradients(function), losses.with_gradients(compiled), arguments)
    return fusion_pass


def lose_every_race(monkeypatch):
    monkeypatch.setattr(cpu.CpuPass, "decide", lambda _, plans, options: [Decision(reason="lost")] * len(plans))


def is_rewritten(fusion_pass, graph=1):
    return any("add_rows" in str((node.target, node.args)) for node in fusion_pass.graphs[graph].nodes)


def wide_ops(fusion_pass, tokens):
    """Those of Inductor's that make a tensor of the logits' size."""
    nodes = [
        node for graph in fusion_pass.graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)
    ]
    nodes = [node for node in nodes if node.target.namespace != "cutlass_backend" and not node.target.is_view]
    return [
        node.name
        for node in nodes
        if isinstance(x := node.meta.get("val"), torch.Tensor) and x.numel() >= tokens * VOCABULARY
    ]


@pytest.mark.parametrize("name", losses.CASES)
def test_nothing_passes_over_the_logits(name):
    fusion_pass = checked(*losses.CASES[name](), codegen=name == "odd vocabulary with a bias")
    assert (is_rewritten(fusion_pass), wide_ops(fusion_pass, losses.TOKENS)) == (True, [])
    assert not any(node.target is stored.OP for graph in fusion_pass.graphs for node in graph.nodes)


@pytest.mark.parametrize("name", ["overflowing", "soft-capped"])
def test_a_head_whose_gemms_stay_with_inductor_is_right(monkeypatch, name):
    lose_every_race(monkeypatch)
    fusion_pass = checked(*losses.CASES[name](), codegen=True)
    assert is_rewritten(fusion_pass)
    (shared,) = fusion_pass.graphs[0].find_nodes(op="call_function", target=stored.OP)
    assert len(shared.users) > 1  # the sum, and what then overwrites the logits


@pytest.mark.parametrize("name", ["sum", "odd vocabulary with a bias"])
@pytest.mark.parametrize("launch", ["cutlass_backend_", "extern_kernels.mm"])
def test_the_scaled_input_is_freed_before_the_inputs_gradient_is_made(monkeypatch, name, launch):
    if launch != "cutlass_backend_":
        lose_every_race(monkeypatch)
    _, (_, backward) = run_and_get_code(checked, *losses.CASES[name](), codegen=True)
    before_the_last_gemm, _ = backward.rsplit(f"    {launch}", 1)
    scaled = re.search(rf"(buf\d+) = empty_strided_cpu\(\({losses.TOKENS}, {WIDTH}\)", backward)[1]
    assert re.search(rf"del {scaled}\b", before_the_last_gemm)


def test_the_number_of_tokens_may_be_dynamic():
    compiled, fusion_pass = cpu.compiled(losses.mean, codegen=False)
    for tokens in (120, 72, 56):
        x, w, targets = losses.head(tokens)
        assert_right(losses.with_gradients(losses.mean), losses.with_gradients(compiled), (x, w, targets))
    assert (is_rewritten(fusion_pass, graph=3), len(fusion_pass.graphs)) == (True, 4)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_gives_what_eager_gives(special):
    def function(x, w, targets, bias):
        return F.cross_entropy(F.linear(x, w, bias).float(), targets, reduction="none")

    arguments = *losses.head(), torch.zeros(VOCABULARY).bfloat16().index_fill(0, torch.tensor([0, 9]), special)
    arguments[2][3] = 9
    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    got, expected = (losses.with_gradients(each)(*arguments) for each in (compiled, function))
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.05, equal_nan=True)
    assert is_rewritten(fusion_pass)


NEAR_MISSES = {
    "logits with a gradient of their own": lambda y, t: (F.cross_entropy(y, t), y),
    "accuracy": lambda y, t: F.cross_entropy(y, t) + (y.argmax(1) == t).float().mean(),
    "smoothed and soft-capped": lambda y, t: F.cross_entropy((y / 3).tanh() * 3, t, label_smoothing=0.1),
    "with a high cap": lambda y, t: F.cross_entropy((y / 3).tanh() * 90, t),
    "weighted and smoothed": lambda y, t: F.cross_entropy(y, t, y.new_ones(VOCABULARY).cumsum(0), label_smoothing=0.1),
    "negated": lambda y, t: F.cross_entropy(y * -2, t),
    "two targets": lambda y, t: (
        (z := y.log_softmax(1)).gather(1, t.abs()[:, None]) + z.gather(1, t.abs()[:, None] // 2)
    ),
    "over the tokens": lambda y, t: y.log_softmax(0).gather(1, t.abs()[:, None]),
    "in shorter rows": lambda y, t: F.cross_entropy(y.view(-1, VOCABULARY // 2), t.abs().repeat(2) // 2),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert not is_rewritten(checked(lambda x, w, t: NEAR_MISSES[name](F.linear(x, w).float(), t), losses.head()))


def test_fp16_a_checkpoint_and_deterministic_algorithms_are_left_alone():
    x, w, targets = losses.head()
    assert not is_rewritten(checked(losses.mean, (x.half(), w.half(), targets)))
    assert not is_rewritten(
        checked(lambda *xs: torch.utils.checkpoint.checkpoint(losses.mean, *xs, use_reentrant=False), (x, w, targets))
    )
    assert not is_rewritten(checked(lambda *xs: losses.mean(*xs), (x, w, targets), inductor={"deterministic": True}))


def test_a_small_vocabulary_is_left_alone(monkeypatch):
    monkeypatch.setattr(exponentials, "_NARROW_PASSES", 2 * VOCABULARY // WIDTH)
    assert not is_rewritten(checked(losses.mean, losses.head()))
