"""Compile a transformer MLP, check it against eager, and print what was fused and the speed-up."""

import argparse
import copy
from typing import Any

from cutlass_backend import config, report
from cutlass_backend.errors import CutlassBackendError

TOKENS, WIDTH = 16384, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _model(device: str) -> tuple[Any, Any]:
    import torch
    from torch import Tensor, nn

    class Mlp(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x: Tensor) -> Tensor:
            y: Tensor = x + self.down(nn.functional.gelu(self.up(x)))
            return y

    torch.manual_seed(0)
    return Mlp().to(device, torch.bfloat16).requires_grad_(False), torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16)


def _without_gpu() -> None:
    import torch

    from cutlass_backend.autotune import ahead
    from cutlass_backend.inductor.graph.region import Rules
    from cutlass_backend.inductor.plan.planner import plan_graph
    from cutlass_backend.inductor.trace import trace
    from cutlass_backend.ir.fusion import Workload

    print(
        "No GPU with bfloat16 was found, so nothing is run or timed. Matching, rendering and building for sm_90 only."
    )
    model, x = _model("cpu")
    module = trace(
        lambda weights, x: torch.func.functional_call(model, weights, x), (dict(model.named_parameters()), x)
    )
    options = config.current()
    workloads: list[Workload] = []
    for plan in plan_graph(module.graph, options, Rules(epilogues=options.epilogue_fusion), any_device=True):
        workloads += plan.task.variants[0].workloads if plan.task else []
        print(f"  {plan.sizes}: {plan.reason or workloads[-1].fusion.epilogue}")
    print("Building each family's best guess; nvcc takes about a minute for a collective kernel.")
    for build in ahead.build(workloads, config.current(max_candidates=1, max_autotune=True), ahead.device_for(90)):
        print(f"  {build.name}  {build.seconds:.1f} s")
    print(f"The kernels are in {options.cache_dir}.")


def _with_gpu() -> None:
    import torch

    from cutlass_backend.autotune.measure.race import Race

    model, x = _model("cuda")
    print(f"Compiling x + down(gelu(up(x))) for {TOKENS} tokens of width {WIDTH} on {torch.cuda.get_device_name()}.")
    ours, inductor = torch.compile(model, backend="cutlass"), torch.compile(model)
    exact = copy.deepcopy(model).double()(x.double())
    our_error, eager_error = (float((run(x) - exact).norm() / exact.norm()) for run in (ours, model))
    print(f"\n{report()}\n")
    print(f"Relative error against float64: {our_error:.2e} (eager: {eager_error:.2e}).")
    if not our_error <= 1.5 * eager_error:
        raise CutlassBackendError("the compiled model does not match eager")
    times = Race([lambda: ours(x), lambda: inductor(x), lambda: model(x)]).in_bursts(21, burst_microseconds=2000)
    print(f"cutlass {times[0]:.0f} us, Inductor {times[1]:.0f} us, eager {times[2]:.0f} us.")
    print(f"Speed-up: {times[1] / times[0]:.2f}x over Inductor, {times[2] / times[0]:.2f}x over eager.")


def run(arguments: argparse.Namespace) -> None:
    import torch

    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        _with_gpu()
    else:
        _without_gpu()
