"""transformers' `generate` with a static cache, whose decoding step is compiled and runs under CUDA graphs."""

import copy
import functools
import statistics
import time

import harness
import real_models
import torch

_MODELS = {"bf16": real_models.llama_decode_1, "int4": real_models.llama_int4_decode}
_PROMPT, _ROUNDS = 16, 5


def _generate(model, prompts, settings, count):
    tokens = model.generate(prompts, max_new_tokens=count, cache_implementation="static", compile_config=settings)
    return tokens[:, prompts.shape[1] :].cpu()


def measure(job, contenders, count=256):
    """Random weights give near ties, so greedy decoding may part ways early. The `real` suite checks the errors."""
    import transformers

    prompts = torch.randint(job.model.config.vocab_size, (len(job.inputs[0]), _PROMPT), device=job.inputs[0].device)
    job.model.generation_config.eos_token_id = None
    row, runs = {"gemms": {}}, {}
    for name in contenders:
        backend = harness.COMPILERS.get(name, {"backend": name}).get("backend", "inductor")
        settings = transformers.CompileConfig(backend=backend, mode="reduce-overhead" if prompts.is_cuda else None)
        settings._compile_all_devices = True  # for a rehearsal
        runs[name] = functools.partial(_generate, copy.deepcopy(job.model), prompts, settings, count)
        for _ in range(2):  # the second call records the CUDA graph
            runs[name]()
        row["gemms"][name] = harness.outcomes()
    rates = {name: [] for name in runs}
    for lap in range(_ROUNDS):
        for name in contenders[:: -1 if lap % 2 else 1]:
            start = time.perf_counter()
            rates[name].append(runs[name]().numel() / (time.perf_counter() - start))
    return row | {"tokens_per_second": {name: round(statistics.median(each), 1) for name, each in rates.items()}}


def run(names, contenders):
    for name in names or _MODELS:
        torch._dynamo.reset()
        yield name, measure(_MODELS[name](), contenders)
