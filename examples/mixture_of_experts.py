"""Runs a Qwen3 mixture of experts, and compares it with eager. Needs transformers.

The weights are random, so nothing is downloaded. Without a GPU the model is tiny, and stays with Inductor.
"""

import torch
import transformers

import cutlass_backend

device, width, experts, length = ("cuda", 2048, 32, 2048) if torch.cuda.is_available() else ("cpu", 128, 4, 16)
config = transformers.Qwen3MoeConfig(
    vocab_size=2 * width,
    hidden_size=width,
    moe_intermediate_size=width // 2,
    num_experts=experts,
    num_experts_per_tok=2,
    num_attention_heads=width // 64,
    num_key_value_heads=2,
    num_hidden_layers=1,
    use_cache=False,
)
with torch.device(device):
    # With grouped_mm the experts need no Python loop, so the whole model is one graph.
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
    ).eval()
    tokens = torch.randint(config.vocab_size, (4, length))

with torch.no_grad():
    logits = torch.compile(model, backend="cutlass")(tokens).logits
    eager = model(tokens).logits

# Rounding sends a few tokens to other experts, so the median says more than the mean.
error = ((logits - eager).norm(dim=-1) / eager.norm(dim=-1)).median().item()
print(cutlass_backend.report())
print(f"A token's logits differ from eager's by a median of {error:.2%}.")
