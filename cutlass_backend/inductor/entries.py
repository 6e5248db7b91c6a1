"""Describes, for the report, each GEMM with its fate, and the rewrites that were not raced."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.fx import Node

from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.task import INDUCTOR, Decision, Overhead
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.graph.edits import is_backward
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.report_data import Entry, Rewrite

_TORCH = str(Path(torch.__file__).parent)


def _module(node: Node) -> str:
    """Such as `blocks.0.mlp.fc1`, or the node's name if it is in no module."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = [*stack.values()][-1][0] if stack else ""
    module = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    return re.sub(r"^L\['(self|fn|args'\]\[0)'?\]\.?|^L\['(.*?)'\]", r"\2", module) or node.name


def _place(gemms: Sequence[Node]) -> str:
    """Such as `blocks.0.attention.q, k, v (model.py:42)`. A module in the same parent as the first is abbreviated."""
    node, (first, *others) = gemms[0], dict.fromkeys(map(_module, gemms))
    modules = ", ".join([first, *(other.removeprefix(first.rpartition(".")[0] + ".") for other in others)])
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"({Path(file).name}:{line})" for file, line in frames if not file.startswith(_TORCH)]
    backward = is_backward(node) or "fwd_nn_module_stack" in node.meta
    return " ".join(filter(None, [modules, "backward" * backward, *lines[-1:]]))


def describe(plan: GemmPlan, decision: Decision) -> Entry:
    variant = plan.task.variants[decision.variant or 0] if plan.task else None
    inputs = map(value_of, plan.gemm.all_input_nodes)
    return Entry(
        place=_place(plan.layouts[0].region.group.gemms if plan.layouts else [plan.gemm]),
        op=str(plan.gemm.target).split(".")[1],
        dtype=next((str(value.dtype) for value in inputs if isinstance(value, torch.Tensor)), "").removeprefix(
            "torch."
        ),
        sizes=plan.sizes,
        expression=str(variant.workloads[0].fusion.epilogue) if variant else None,
        winner=next((choice.winner for choice in decision.choices if choice.winner), INDUCTOR),
        speedup=decision.speedup,
        reason=decision.reason,
        variant=variant.label if variant else None,
        trials=decision.trials,
        workloads=tuple(w for each in plan.task.variants for w in each.workloads) if plan.task else (),
    )


def describe_rewrites(noted: Mapping[str, Sequence[Overhead]], gemms: Sequence[Node]) -> list[Rewrite]:
    """Their traffic is priced as in a race, on the card that the graph's GEMMs use."""
    card = next((value.device.index for value in map(value_of, gemms) if getattr(value, "is_cuda", False)), None)
    return [
        Rewrite(rewrite, len(each), 0 if card is None else round(Gpu(card).microseconds(sum(each, Overhead())), 2))
        for rewrite, each in noted.items()
    ]
