"""Describes a GEMM and its fate for the report."""

import re
from pathlib import Path

import torch
from torch.fx import Node

from cutlass_backend.autotune.task import INDUCTOR, Decision
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.reporting import Entry

_TORCH = str(Path(torch.__file__).parent)


def _place(node: Node) -> str:
    """Such as `blocks.0.mlp.fc1 (model.py:42)`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = [*stack.values()][-1][0] if stack else ""
    module = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    module = re.sub(r"^L\['(self|fn|args'\]\[0)'?\]\.?|^L\['(.*?)'\]", r"\2", module)
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"({Path(file).name}:{line})" for file, line in frames if not file.startswith(_TORCH)]
    backward = node.meta.get("partitioner_tag") == "is_backward" or "fwd_nn_module_stack" in node.meta
    return " ".join(filter(None, [module or node.name, "backward" * backward, *lines[-1:]]))


def describe(plan: GemmPlan, decision: Decision) -> Entry:
    variant = plan.task.variants[decision.variant or 0] if plan.task else None
    return Entry(
        place=_place(plan.gemm),
        op=str(plan.gemm.target).split(".")[1],
        dtype=str(value_of(plan.gemm.all_input_nodes[0]).dtype).removeprefix("torch."),
        sizes=plan.sizes,
        expression=str(variant.workloads[0].fusion.epilogue) if variant else None,
        winner=next((choice.winner for choice in decision.choices if choice.winner), INDUCTOR),
        speedup=decision.speedup,
        reason=decision.reason,
        variant=variant.label if variant else None,
        trials=decision.trials,
        workloads=tuple(w for each in plan.task.variants for w in each.workloads) if plan.task else (),
    )
