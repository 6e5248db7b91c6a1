"""Runs the real pass on CPU graphs. It takes every GEMM that it can, and the interpreter stands in for the kernel."""

from dataclasses import dataclass, field

import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from cutlass_backend import config
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.graph_pass import FusionPass, rules_for
from cutlass_backend.inductor.hook import JOINT_HOOK
from cutlass_backend.inductor.joint_pass import JointPass
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import interpreter


@dataclass(frozen=True)
class CpuPass(FusionPass):
    variant: int = 0  # taken modulo the number that there are
    plans: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    def plan(self, graph, options):
        self.graphs.append(graph)
        return plan_graph(graph, options, rules_for(options), any_device=True)

    def decide(self, plans, options):
        self.plans.extend(plans)
        return [Decision(self.variant % len(p.layouts)) if p.task else Decision(reason=p.reason) for p in plans]

    def uuid(self):
        return None

    def __deepcopy__(self, memo):
        return self

    @property
    def kept(self):
        """The plans that became launches."""
        replaced = {part for plan in self.plans for part in plan.instead_of}
        return [plan for plan in self.plans if plan.task and plan not in replaced]

    @property
    def fusions(self):
        return [plan.layouts[0].fusion for plan in self.kept]

    @property
    def leftovers(self):
        """The names of the ops that compute something and are not ours."""
        targets = [node.target for graph in self.graphs for node in graph.nodes]
        ops = [target for target in targets if isinstance(target, torch._ops.OpOverload) and not target.is_view]
        return [op.overloadpacket.__name__ for op in ops if op.namespace != "cutlass_backend"]


class CpuJointPass(JointPass):
    def arch(self, graph):
        return 90

    def uuid(self):
        return None


def cpu_pass(variant=0, **options):
    return CpuPass(config.current(**{"min_gemm_size": 0} | options), variant=variant)


def rewritten(function, arguments, dynamic=False, **options):
    """The function's graph after the pass, and the pass."""
    module, fusion_pass = trace(function, arguments, dynamic), cpu_pass(**options)
    fusion_pass(module.graph)
    module.graph.lint()
    module.recompile()
    return module, fusion_pass


def _untracked(output):
    """Autograd does not know that an output of generated code is a view, so the caller may change it in place."""
    return output if output._base is None else output.detach()


def _without_codegen(module, examples, is_inference=False, **_):
    view_to_reshape(module)
    with V.set_fake_mode(detect_fake_mode(examples)):
        post_grad_passes(module, is_inference)
    return make_boxed_func(lambda *inputs: tree_map_only(torch.Tensor, _untracked, module.forward(*inputs)))


def compiled(function, dynamic=None, codegen=True, inductor=None, **options):
    """The function under Dynamo and Inductor with the pass, and the pass. Without `codegen`, graphs are interpreted."""
    fusion_pass = cpu_pass(**options)

    def backend(module, examples):
        patches = {"post_grad_custom_post_pass": fusion_pass, JOINT_HOOK: CpuJointPass(fusion_pass.options)}
        patches |= inductor or {}
        inner = {} if codegen else {"inner_compile": _without_codegen}
        return compile_fx(module, examples, config_patches=patches, **inner)

    return torch.compile(function, backend=backend, dynamic=dynamic), fusion_pass


def interpreted(workload, tensors):
    return interpreter.run(workload.fusion, tensors.arguments(workload), torch.float64)
