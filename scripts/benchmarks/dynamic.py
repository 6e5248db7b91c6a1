"""A GEMM with a symbolic M, tuned at one size and run at others: on the GPU alone, and with the host's time."""

import functools

import cases
import harness
import torch

_EXPRESSION, _TUNED, _N, _K = "gelu(linear(x, w, bias))", 4096, 3072, 768
_ROWS = (2, 30, 250, 1000, _TUNED, 5000, 50000)
_REPEATS = 20


def _repeated(run):
    for _ in range(_REPEATS):
        run()


def run(_, contenders):
    case = cases.dense(_EXPRESSION, _TUNED, _N, _K)
    x, w, bias = case.arguments().values()
    torch._dynamo.mark_dynamic(x, 0)
    eager = case.function()
    compiled = {c: torch.compile(case.function(), **harness.COMPILERS[c]) for c in contenders}
    for function in compiled.values():
        function(x, w, bias)
    for m in _ROWS:
        arguments = (torch.randn(m, _K, device="cuda").bfloat16(), w, bias)
        exact = eager(*(tensor.double() for tensor in arguments))
        runs = {contender: functools.partial(function, *arguments) for contender, function in compiled.items()}
        for contender, each in runs.items():
            with torch._dynamo.config.patch(error_on_recompile=True):
                error = harness.relative_error([each()], [exact])
            if not error <= 1.5 * harness.relative_error([eager(*arguments)], [exact]):
                raise SystemExit(f"{contender} is wrong at M = {m}")
        modes = {
            "cuda_graphs": {contender: harness.graphed(each, _REPEATS) for contender, each in runs.items()},
            "no_graphs": {contender: functools.partial(_repeated, each) for contender, each in runs.items()},
        }
        times = {mode: harness.interleaved(each).items() for mode, each in modes.items()}
        yield f"m={m}", {mode: {c: round(time / _REPEATS, 1) for c, time in row} for mode, row in times.items()}
