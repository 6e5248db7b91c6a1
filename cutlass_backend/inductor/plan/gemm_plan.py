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
    """For one launch: a task with an choice for each of its variants, or a reason."""

    gemm: Node
    sizes: Sizes | None = None
    reason: str | None = None
    task: Task | None = None
    layouts: list[LayoutChoice] = field(default_factory=list)
    rival: BaselineRegion | None = None
    tuned_at: Sequence[Values] = ()
    instead_of: Sequence["GemmPlan"] = ()  # either it is carried out, or they are

    @property
    def baseline(self) -> Baseline | None:
        rival = self.rival
        return (lambda index: compile_baseline(rival, self.tuned_at[index])) if rival else None
