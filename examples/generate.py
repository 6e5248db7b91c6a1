"""Generates tokens with a Llama whose decoding step is compiled. Needs transformers.

The weights are random, so nothing is downloaded. Without a GPU the model is tiny, and stays with Inductor.
"""

import torch
import transformers

import cutlass_backend

device, width, layers = ("cuda", 4096, 2) if torch.cuda.is_available() else ("cpu", 128, 1)
config = transformers.LlamaConfig(
    vocab_size=4 * width,
    hidden_size=width,
    intermediate_size=4 * width,
    num_attention_heads=width // 64,
    num_hidden_layers=layers,
    eos_token_id=None,
)
with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompts = torch.randint(config.vocab_size, (2, 8))

# With a static cache, `generate` compiles the step that follows the prompt.
compile_config = transformers.CompileConfig(backend="cutlass", mode="reduce-overhead")
compile_config._compile_all_devices = True  # or it would not compile on a CPU
tokens = model.generate(prompts, max_new_tokens=16, cache_implementation="static", compile_config=compile_config)

print(cutlass_backend.report())
print("New tokens:", tokens[:, prompts.shape[1] :].tolist())
