"""Models as their users run them, at real widths and few layers, with random weights. Each builder returns a Job."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = bool(os.environ.get("TINY_MODELS"))  # set by --tiny, for a rehearsal


@dataclass
class Job:
    model: torch.nn.Module
    forward: Callable  # what is compiled; it takes `inputs` and returns one tensor
    inputs: tuple
    training: bool = False  # a step is then forward and backward
    graphs: bool = False  # timed under CUDA graphs
    before: Callable = lambda: None  # runs before each step
    widen: Callable = lambda: None  # for the fp32 run: converts what `model.float()` does not reach


def size(real, tiny):
    return tiny if TINY else real


def tokens(batch, length, vocab):
    return torch.randint(0, vocab, (size(batch, min(batch, 2)), size(length, min(length, 16))), device=DEVICE)


def causal_lm(family, hidden, inner, heads, kv_heads, layers, vocab, **more):
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=size(vocab, 512),
        hidden_size=size(hidden, 128),
        intermediate_size=size(inner, 256),
        head_dim=size(hidden // heads, 32),
        num_attention_heads=size(heads, 4),
        num_key_value_heads=size(kv_heads, 2),
        num_hidden_layers=size(layers, 1),
        **more,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_loss(model, batch, length, widen=lambda: None):
    def forward(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    return Job(model.train(), forward, (tokens(batch, length, model.config.vocab_size),), training=True, widen=widen)


def decoding(model, batch, widen=lambda: None):
    """One token for each sequence, with a cache that is half full. The fp32 run starts from the same cache."""
    import transformers

    length, vocab = size(1024, 16), model.config.vocab_size
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    with torch.no_grad():
        model.eval()(input_ids=tokens(batch, length // 2, vocab)[:, : length // 2], past_key_values=cache)

    def forward(ids):
        return model(input_ids=ids, past_key_values=cache, use_cache=True).logits

    def rewind():
        for layer in cache.layers:
            layer.cumulative_length.fill_(length // 2)

    def widen_with_cache():
        widen()
        for layer in cache.layers:
            layer.keys, layer.values, layer.dtype = layer.keys.float(), layer.values.float(), torch.float32

    return Job(model, forward, (tokens(batch, 1, vocab),), graphs=True, before=rewind, widen=widen_with_cache)


def use_plain_linears(layers, weight_of):
    """Replaces each linear layer, none of which has a bias, with an ordinary one whose weight is `weight_of(layer)`."""
    for name, layer in list(layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = torch.nn.Parameter(weight_of(layer).detach().contiguous())
            layers.set_submodule(name, plain)


def llama_loss():
    return with_loss(causal_lm("llama", 2048, 8192, 32, 8, 4, 128256), 4, 2048)


def llama_prefill():
    model = causal_lm("llama", 4096, 14336, 32, 8, 4, 1024).model.eval()
    return Job(model, lambda ids: model(input_ids=ids, use_cache=False).last_hidden_state, (tokens(2, 2048, 512),))


def llama_lora():
    import peft

    model = causal_lm("llama", 4096, 14336, 32, 8, 2, 4096)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    return with_loss(peft.get_peft_model(model, config, autocast_adapter_dtype=False), 2, 2048)


def llama_decode_1():
    return decoding(causal_lm("llama", 4096, 14336, 32, 8, 4, 16384), 1)


def llama_fp8_train():
    """The fp32 run does not quantise, so every contender's error includes the rounding to FP8."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = causal_lm("llama", 4096, 14336, 32, 8, 2, 4096)
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=DEVICE == "cpu")
    convert_to_float8_training(model.model.layers, config=config)
    return with_loss(model, 4, 2048, widen=lambda: use_plain_linears(model.model.layers, lambda layer: layer.weight))


def llama_int4_decode():
    """The fp32 run has the quantised weights' values, so the errors leave out the rounding to int4."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    def dequantised(layer):
        return layer(torch.eye(layer.in_features, device=DEVICE, dtype=torch.bfloat16)).T

    model = causal_lm("llama", 4096, 14336, 32, 8, 4, 16384)
    config = Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d", set_inductor_config=False)
    if DEVICE == "cuda":  # this packing exists on a GPU only, so a rehearsal keeps the bf16 weights
        quantize_(model.model.layers, config)
    return decoding(model, 8, widen=lambda: use_plain_linears(model.model.layers, dequantised))


def moe_train():
    """The fp32 run sends a few tokens to other experts, which adds about the same to every contender's error."""
    more = {"num_experts": size(64, 4), "num_experts_per_tok": size(8, 2), "moe_intermediate_size": size(768, 64)}
    model = causal_lm("qwen3_moe", 2048, 6144, 16, 4, 2, 4096, **more)
    return with_loss(model, 4, 2048, widen=lambda: model.set_experts_implementation("eager"))


def encoder(dropout, finish):
    widths = size((1024, 16, 4096), (64, 2, 128))
    layer = torch.nn.TransformerEncoderLayer(*widths, dropout, activation="gelu", batch_first=True)
    model = torch.nn.TransformerEncoder(layer, size(4, 1)).to(DEVICE).train()

    def forward(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return finish(model(x).float())

    def widen():
        job.forward = lambda x: finish(model(x))

    example = torch.randn(size((32, 512, 1024), (2, 16, 64)), device=DEVICE)
    job = Job(model, forward, (example,), training=True, widen=widen)
    return job


def bert_train():
    return encoder(0.1, lambda output: output.square().mean())


def bert_no_dropout():
    """Stands in for bert_train in the comparison with fp32, as no fp32 run can draw the same dropout masks.

    It also leaves out the loss. After a LayerNorm the mean square is a constant, so most of its gradients are noise.
    """
    return encoder(0.0, lambda output: output)


def flux_infer():
    import diffusers

    def random(*shape):
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

    with torch.device(DEVICE):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=size(24, 1))
    model, image, text = model.bfloat16().eval(), size(4096, 16), size(512, 8)
    states = random(1, image, 64), random(1, text, 4096), random(1, 768)
    inputs = *states, random(1).abs(), random(image, 3), random(text, 3)
    return Job(model, lambda *tensors: model(*tensors, return_dict=False)[0], inputs)


_LLAMA = ("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama")

# Each builder, with the modules that it is slow to import.
_LIBRARIES = {
    llama_loss: _LLAMA,
    llama_prefill: _LLAMA,
    llama_lora: (*_LLAMA, "peft"),
    llama_decode_1: _LLAMA,
    llama_fp8_train: (*_LLAMA, "torchao.float8"),
    llama_int4_decode: (*_LLAMA, "torchao.quantization"),
    moe_train: (*_LLAMA, "transformers.models.qwen3_moe.modeling_qwen3_moe"),
    bert_train: (),
    flux_infer: ("diffusers.models.transformers.transformer_flux",),
    bert_no_dropout: (),
}
BUILDERS = {build.__name__: build for build in _LIBRARIES}
STAND_INS = {"bert_train": "bert_no_dropout"}  # for the comparison with fp32; a stand-in is not timed
REAL_MODELS = [name for name in BUILDERS if name not in STAND_INS.values()]


def import_libraries(name):
    for module in _LIBRARIES[BUILDERS[name]]:
        importlib.import_module(module)
