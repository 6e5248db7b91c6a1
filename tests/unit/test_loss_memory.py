"""`loss_memory="low"`: losses and gradients stay right, and no tensor is as large as the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_backend
from tests.fuzz.contact import watching
from tests.support import cpu, language_model
from tests.support.cases import r
from tests.support.losses import gradient_errors, mean, with_gradients
from tests.support.numerics import assert_right

TOKENS, VOCABULARY, WIDTH = 96, 801, 32
TARGET = torch.randint(VOCABULARY, (2, TOKENS // 2), generator=torch.Generator().manual_seed(0))
IGNORED = TARGET.masked_fill(TARGET % 7 == 0, -100)


def logits(x, w, bias=None):
    y = F.linear(x, w, bias)
    return y if y.dtype is torch.float64 else y.float()


def entropy(z, target=IGNORED, **options):
    return F.cross_entropy(z.flatten(0, 1), target.flatten(), **options)


LOSSES = {
    "mean": lambda x, w, b: entropy(logits(x, w)) + 0 * b.sum(),
    "a bias, and no reduction": lambda x, w, b: entropy(logits(x, w, b), reduction="none"),
    "soft-capped and smoothed": lambda x, w, b: entropy((logits(x, w, b) / 3).tanh() * 3, label_smoothing=0.1),
    "scaled, with tied weights": lambda x, w, b: entropy(logits(x + w[TARGET], w, b) * 0.5, reduction="sum"),
    "a chunk of -inf": lambda x, w, b: entropy(
        logits(x, w, b).masked_fill(torch.arange(VOCABULARY) // 256 == 1, -torch.inf), TARGET % 256
    ),
    "log-probabilities": lambda x, w, b: logits(x, w, b).log_softmax(-1).gather(-1, TARGET[..., None]),
    "logsumexp": lambda x, w, b: (z := logits(x, w, b)).gather(-1, TARGET[..., None])[..., 0] - z.logsumexp(-1),
    "weights by column": lambda x, w, b: entropy(logits(x, w.T.contiguous().T, b)),
}


def arguments():
    return r(2, TOKENS // 2, WIDTH), r(VOCABULARY, WIDTH), r(VOCABULARY)


def largest(fusion_pass):
    """The elements of the largest tensor that any graph makes."""
    values = (node.meta.get("val") for graph in fusion_pass.graphs for node in graph.nodes)
    return max(value.numel() for value in values if isinstance(value, Tensor) and 0 not in value.stride())


def saved(fusion_pass):
    return sum(node.meta["val"].numel() for node in fusion_pass.graphs[0].output_node().all_input_nodes)


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_never_exist_whole(name):
    compiled, fusion_pass = cpu.compiled(LOSSES[name], codegen=name == "mean", loss_memory="low")
    assert_right(with_gradients(LOSSES[name]), with_gradients(compiled), arguments())
    assert largest(fusion_pass) <= TOKENS * VOCABULARY / 2
    assert saved(fusion_pass) <= TOKENS * VOCABULARY / 2


@pytest.mark.parametrize("is_fused", [True, False])
def test_each_chunk_is_added_to_the_inputs_gradient_at_once(is_fused):
    compiled, fusion_pass = cpu.compiled(LOSSES["mean"], codegen=False, loss_memory="low", epilogue_fusion=is_fused)
    with_gradients(compiled)(*arguments())
    by_aten = sum("should_fallback" in node.meta for node in fusion_pass.graphs[1].nodes)
    in_epilogues = sum(
        plan.sizes.n == WIDTH and "add" in plan.layouts[0].fusion.epilogue.ops for plan in fusion_pass.plans
    )
    assert (in_epilogues, by_aten) == ((3, 0) if is_fused else (0, 3))


@pytest.mark.parametrize(("contender", "terms"), [("lean", 12), ("inductor", 0)])
def test_the_inputs_gradient_is_rounded_only_once(contender, terms):
    """Rounding each chunk's term too gives 1.4 times eager's error."""
    compiled, _ = cpu.compiled(mean, codegen=False, loss_memory="low", contenders=[contender])
    with watching():  # the interpreter then stands in for our kernels, and like them does not round the product
        assert max(gradient_errors(compiled)) < 1.05
    reasons = [entry.reason for entry in cutlass_backend.report() if "wide_mm" in entry.place]
    assert (len(reasons), reasons.count(None)) == (12, terms)


def test_by_default_they_do():
    compiled, fusion_pass = cpu.compiled(LOSSES["mean"], codegen=False)
    with_gradients(compiled)(*arguments())
    assert largest(fusion_pass) == TOKENS * VOCABULARY


def test_a_chunks_gradient_is_formed_in_its_gemm():
    compiled, fusion_pass = cpu.compiled(LOSSES["mean"], codegen=False, loss_memory="low")
    with_gradients(compiled)(*arguments())
    assert sum("exp" in fusion.epilogue.ops and "where" in fusion.epilogue.ops for fusion in fusion_pass.fusions) > 1


def test_any_number_of_tokens_and_no_gradient():
    def function(x, w, target):
        return F.cross_entropy(logits(x, w), target)

    compiled, fusion_pass = cpu.compiled(function, codegen=False, loss_memory="low")
    for tokens in (TOKENS, 70):
        x, target = r(tokens, WIDTH), TARGET.flatten()[:tokens].clone()
        for tensor in (x, target):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_right(function, compiled, (x, r(VOCABULARY, WIDTH), target))
    assert len(fusion_pass.graphs) == 1
    assert sum(not plan.instead_of for plan in fusion_pass.plans) == 4


@pytest.mark.parametrize(
    ("other", "reason"), [(lambda z: z, "are returned"), (lambda z: z.argmax(-1), "read by aten.argmax")]
)
def test_logits_that_are_needed_whole_stay_whole_and_the_user_is_told(other, reason, caplog):
    def function(x, w, bias):
        return entropy(z := logits(x, w, bias)), other(z)

    compiled, fusion_pass = cpu.compiled(function, codegen=False, loss_memory="low")
    assert_right(function, compiled, arguments())
    assert (len(fusion_pass.plans), reason in caplog.text) == (1, True)


@pytest.mark.parametrize("way", ["backend", "enable"])
def test_the_option_reaches_the_joint_graph_after_the_users_own_pass(way):
    seen, sizes = [], []

    def count(graph):
        sizes.extend(
            node.meta["val"].shape[1] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        )

    inductor = {"joint_custom_pre_pass": seen.append, "post_grad_custom_pre_pass": count}
    if way == "enable":
        cutlass_backend.enable(every_mode=True, loss_memory=" Low")
    chosen = (
        {"backend": "cutlass", "options": inductor | {"loss_memory": "low"}}
        if way == "backend"
        else {"options": inductor}
    )
    try:
        torch.compile(LOSSES["mean"], **chosen)(*arguments())
    finally:
        cutlass_backend.disable()
    assert (len(seen), sizes) == (1, [256, 256, 256, 33])


def test_a_language_model_with_dropout_trains_as_it_does_with_whole_logits():
    def losses(loss_memory):
        def compile_loss(loss):
            return cpu.compiled(loss, codegen=False, loss_memory=loss_memory)[0]

        torch._dynamo.reset()
        return language_model.losses(compile_loss, steps=4, device="cpu")

    torch.testing.assert_close(losses("low"), losses("default"), rtol=0.01, atol=0)
