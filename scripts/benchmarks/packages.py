"""An AOTInductor package beside `torch.compile`, both with our kernels and a dynamic batch.

Both are tuned at the size that is timed. A row fails if the package is more than 2% slower.
"""

import copy
import functools
import tempfile

import harness
import torch
from torch import nn

import cutlass_backend

_SHAPE = (16, 512, 1024)
_REPEATS, _ALLOWED = 10, 1.02


def _mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class _Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.mlp = nn.Linear(width, 3 * width), nn.Linear(width, width), _mlp(width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


_MODELS = {"mlp": _mlp, "layer": _Layer}


def _repeated(run):
    for _ in range(_REPEATS):
        run()


def _packaged(model, x, options):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=1024)},))
    with tempfile.TemporaryDirectory() as folder:
        settings = cutlass_backend.aoti_configs(**options)
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=f"{folder}/a.pt2", inductor_configs=settings
        )
        return torch._inductor.aoti_load_package(path, run_single_threaded=True)


@torch.no_grad()
def measure(name):
    torch.manual_seed(0)
    model, x = _MODELS[name](_SHAPE[-1]).to("cuda", torch.bfloat16), torch.randn(_SHAPE, device="cuda").bfloat16()
    options, marked = {"tune_sizes": [_SHAPE[0] * _SHAPE[1]]}, x.clone()
    torch._dynamo.mark_dynamic(marked, 0)
    runs = {"package": functools.partial(_packaged(model, x, options), x)}
    gemms = {"package": harness.outcomes()}
    runs["compile"] = functools.partial(torch.compile(model, backend="cutlass", options=options), marked)

    exact = [copy.deepcopy(model).float()(x.float())]
    for contender, run in runs.items():
        if not harness.relative_error([run()], exact) <= 1.5 * harness.relative_error([model(x)], exact):
            raise SystemExit(f"{contender} is wrong on {name}")
    row = {"gemms": gemms | {"compile": harness.outcomes()}}
    modes = {
        "cuda_graphs": {contender: harness.graphed(run, _REPEATS) for contender, run in runs.items()},
        "no_graphs": {contender: functools.partial(_repeated, run) for contender, run in runs.items()},
    }
    for mode, each in modes.items():
        times = harness.interleaved(each, rounds=101)
        ratio = times["package"] / times["compile"]
        row[mode] = {contender: round(time / _REPEATS, 1) for contender, time in times.items()}
        row[mode]["ratio"] = round(ratio, 3)
        if ratio > _ALLOWED:
            row.setdefault("failures", {})[mode] = f"the package takes {ratio:.3f} times as long"
    return row


def run(names, _):
    if unknown := set(names) - _MODELS.keys():
        raise SystemExit(f"{', '.join(unknown)}: the names are {' and '.join(_MODELS)}")
    for name in names or _MODELS:
        yield name, measure(name)
