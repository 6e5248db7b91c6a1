"""Functions that are one GEMM and its epilogue, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from cutlass_backend import reporting
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.pointwise import constant_of
from cutlass_backend.inductor.aten.views import is_view
from cutlass_backend.inductor.entries import describe
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.graph_pass import decide
from cutlass_backend.inductor.lower.rewrite import Rewriter
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.inductor.trace import trace
from cutlass_backend.jit.cache import Cache
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Program


def plan_whole(module: GraphModule, options: Options, any_device: bool = False) -> GemmPlan:
    """Raises UnsupportedError unless one kernel can do all of the graph's work."""
    plans = plan_graph(module.graph, options, Rules(forms=frozenset(), reductions=False), any_device)
    plans = [plan for plan in plans if not any(plan in other.instead_of for other in plans)]
    if len(plans) != 1:
        raise UnsupportedError(f"the function must have exactly one matmul, and has {len(plans)}")
    (plan,) = plans
    if not plan.task:
        raise UnsupportedError(f"no kernel can run this matmul: {plan.reason}")
    choice = plan.layouts[0]
    if choice.relayouts:
        raise UnsupportedError("an operand's pitch is not a multiple of 16 bytes, or its type needs it to be K-major")
    region = choice.region
    for node in module.graph.nodes:
        fused = node in region.members or node in region.absorbed or node in region.group.prologue
        if node.op == "call_function" and not fused and not is_view(node) and constant_of(node) is None:
            raise UnsupportedError(f"{node.target} cannot be fused into the matmul")
    return plan


def fuse_whole(function: Callable[..., Any], examples: Sequence[Any], options: Options) -> tuple[GraphModule, Program]:
    """The function as a graph that calls one tuned kernel."""
    module = trace(function, examples)
    plan = plan_whole(module, options)
    (decision,) = decide([plan], options)
    reporting.record([describe(plan, decision)], Cache(options.cache_dir))
    if decision.variant is None:
        raise UnsupportedError(f"no kernel can run this matmul: {decision.reason}")
    choice = plan.layouts[decision.variant]
    program = Program(choice.fusion, decision.choices, decision.pointwise, options)
    rewriter = Rewriter(module.graph)
    rewriter.replace(choice, program)
    rewriter.finish()
    module.recompile()
    return module, program
