"""One layer of several of transformers' models: the same fusions apply to all, and outputs and gradients are right."""

import copy

import pytest
import torch

import cutlass_backend
from tests.support.gpu import forced
from tests.support.numerics import kernels_run_by, relative_error

transformers = pytest.importorskip("transformers")

_SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "pad_token_id": 0}
_HEADS = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# Every token goes to every expert, so that no rounding can change the routing.
EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 8},
}


def build(family, dtype=torch.bfloat16, **more):
    config = transformers.AutoConfig.for_model(family, **_SIZES, **_HEADS, **more)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), torch.randint(1, 1024, (2, 128))


def step(model, ids, training):
    """The logits, and the gradients of the matrices."""
    with torch.set_grad_enabled(training):
        result = model(input_ids=ids, labels=ids, use_cache=False)
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "bias" not in name]
    return [result.logits, *(torch.autograd.grad(result.loss, matrices) if training else ())]


def our_kernels(model, ids, training):
    """Their names, once the results have proved as accurate as eager's."""
    precise, compiled = copy.deepcopy(model).float(), forced(model)
    precise.set_experts_implementation("eager")
    for ours, theirs, exact in zip(*(step(each, ids, training) for each in (compiled, model, precise)), strict=True):
        assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact) + 1e-4
    assert [trial.failure for entry in cutlass_backend.report() for trial in entry.trials if trial.failure] == []
    return [name for name in kernels_run_by(step, compiled, ids, training) if name.startswith("cutlass_backend_lean")]


@pytest.mark.parametrize("family", EXPERTS)
def test_all_six_expert_gemms_of_a_training_step_are_ours(family):
    names = our_kernels(*build(family, **EXPERTS[family]), training=True)
    assert sum("_grouped" in name for name in names) == 6


def test_experts_in_fp16_are_ours_in_inference():
    names = our_kernels(*build("mixtral", torch.float16, **EXPERTS["mixtral"]), training=False)
    assert sum("_grouped" in name for name in names) == 2


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2"])
def test_a_dense_model_gets_its_heads_its_gate_its_norms_and_its_loss_fused(family):
    names = " ".join(our_kernels(*build(family), training=True))
    assert [word for word in ("_heads", "_gated", "_rows", "_sumexp") if word not in names] == []


@pytest.mark.parametrize("family", ["starcoder2", "stablelm", "nemotron"])
def test_a_model_with_layer_norms_gets_them_fused_forward_and_backward(family):
    our_kernels(*build(family), training=True)
    norms = [entry for entry in cutlass_backend.report() if entry.taken and "whole rows" in entry.variant]
    assert {"backward" in entry.place for entry in norms} == {False, True}
