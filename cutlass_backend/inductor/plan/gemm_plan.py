"""What the planner makes of a GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from cutlass_backend.autotune.task import Baseline, Task
from cutlass_backend.inductor.aten.symbolic import Values
from cutlass_backend.inductor.graph.region import BaselineRegion
from cutlass_backend.inductor.plan.baseline import compile_baseline
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.ir.problem import Sizes


@dataclass(eq=False)
class GemmPlan:
    """For one launch: a task for the tuner, or the reason why there is none."""

    gemm: Node
    sizes: Sizes | None = None
    reason: str | None = None
    task: Task | None = None
    layouts: list[LayoutChoice] = field(default_factory=list)  # one for each of the task's variants
    baseline_region: BaselineRegion | None = None
    tuned_at: Sequence[Values] = ()
    instead_of: Sequence["GemmPlan"] = ()  # the plans that this one is an alternative to
    has_small_call: bool = False  # whether the last of `tuned_at` is there only because it has no fast fallback
    defers: Sequence[Node] = ()  # the results of the norms that it shares with another plan

    @property
    def main_calls(self) -> Sequence[Values]:
        return self.tuned_at[:-1] if self.has_small_call else self.tuned_at

    @property
    def baseline(self) -> Baseline | None:
        region = self.baseline_region
        return (lambda index: compile_baseline(region, self.tuned_at[index])) if region else None
