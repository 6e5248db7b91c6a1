"""What the suites share: the contenders, the models, and interleaved timing."""

import functools
import statistics

import peers
import torch
import workloads

# name: arguments of torch.compile. CUDA graphs are applied, or not, to all contenders alike.
COMPILERS = {
    "inductor": {},
    "max_autotune": {"mode": "max-autotune-no-cudagraphs"},
    "ours": {"backend": "cutlass"},
    "ours_max_autotune": {"backend": "cutlass", "mode": "max-autotune-no-cudagraphs"},
    "ours_low_memory": {"backend": "cutlass", "options": {"loss_memory": "low"}},
    **{name: {"backend": "cutlass", "options": {"contenders": [name]}} for name in ("lean", "collective", "sm80")},
    "lean_exhaustive": {"backend": "cutlass", "options": {"contenders": ["lean"], "max_candidates": "all"}},
    "lean_heuristics": {"backend": "cutlass", "options": {"contenders": ["lean"], "ranker": "nvmatmulheuristics"}},
    "torch_cutlass": {"options": peers.TORCH_CUTLASS},
}


def compile_with(contender, function):
    # Dynamo counts all our functions as one. Past its limit it would run them eagerly, under the contender's name.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    if contender == "torch_cutlass":
        peers.set_up_torch_cutlass()
    if contender == "aot_eager":  # it generates no code, which makes it quick for a rehearsal
        return torch.compile(function, dynamic=False, backend=contender)
    return function if contender == "eager" else torch.compile(function, dynamic=False, **COMPILERS[contender])


def build_model(name):
    """The model in bf16 with random weights, an input, and whether it is trained."""
    library, architecture, overrides, shape, training = workloads.MODELS[name]
    torch.manual_seed(0)
    with torch.device("cuda"):
        if library == "timm":
            import timm

            model, example = timm.create_model(architecture, **overrides), torch.randn(shape).bfloat16()
        else:
            import transformers

            kind = getattr(transformers, architecture)
            model = kind(kind.config_class(**overrides))
            example = torch.randint(model.config.vocab_size, shape)
    return model.to("cuda", torch.bfloat16).train(training), example, training


def step(model, example, training):
    """One forward pass, and for training one backward pass. Returns the output, then the gradients."""
    with torch.set_grad_enabled(training):
        output = model(example)
        output = getattr(output, "last_hidden_state", output)
        if not training:
            return [output]
        direction = torch.linspace(-1, 1, output.shape[-1], device="cuda").bfloat16().to(output.dtype)
        return [output.detach(), *torch.autograd.grad(output, list(model.parameters()), direction.expand_as(output))]


def relative_error(got, exact):
    """In the L2 norm, over lists of tensors."""
    error = sum((a.double() - b.double()).square_().sum() for a, b in zip(got, exact, strict=True))
    return float((error / sum(b.double().square().sum() for b in exact)).sqrt())


def _peak_megabytes(run):
    """Beyond what is held before the run."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return round((torch.cuda.max_memory_allocated() - before) / 1e6)


def checked(runs, exact):
    """A row with each run's worst error, memory and GEMMs. The first run sets the standard of accuracy."""
    row = {"error": {}, "peak_megabytes": {}, "gemms": {}}
    for name, run in runs.items():
        errors = [relative_error([got], [right]) for got, right in zip(run(), exact, strict=True)]
        row["error"][name], row["gemms"][name] = round(max(errors), 6), outcomes()
        if exact[0].is_cuda:
            row["peak_megabytes"][name] = _peak_megabytes(run)
    standard = next(iter(row["error"].values()))
    is_right = all(error <= 1.5 * standard for error in row["error"].values())
    return row if is_right else row | {"failures": {"accuracy": row["error"]}}


def graphed(run, repeats):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            run()
    return graph.replay


def interleaved(runs, rounds=21):
    """Each run's median time in microseconds. The order rotates from round to round."""
    names, events = list(runs), {name: [] for name in runs}
    for lap in range(-3, rounds):  # three rounds to warm the card up
        for name in names[lap % len(names) :] + names[: lap % len(names)]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            runs[name]()
            end.record()
            events[name] += [(start, end)] * (lap >= 0)
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) * 1000 for name, pairs in events.items()}


@functools.cache
def copy_bandwidth():
    """Bytes read and written in a microsecond by a device-to-device copy."""
    source, target = (torch.randn(2**28, device="cuda") for _ in range(2))
    return 2 * source.nbytes / interleaved({"copy": lambda: target.copy_(source)})["copy"]


def outcomes():
    """What the backend did since the last call."""
    import cutlass_backend

    fields = ("place", "expression", "winner", "variant", "speedup", "reason")
    entries = cutlass_backend.report(clear=True)
    return [{"sizes": str(entry.sizes), **{field: getattr(entry, field) for field in fields}} for entry in entries]


def describe(outcome):
    return f"{outcome['winner'].removeprefix('cutlass_backend_')} ({outcome['reason'] or outcome['variant']})"


def table(lines):
    """Dicts with the same keys, as aligned text under a heading."""
    if not lines:
        return ""
    cells = [list(lines[0]), *(["-" if cell is None else str(cell) for cell in line.values()] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
