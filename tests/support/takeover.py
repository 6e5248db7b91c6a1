"""Makes the real pass take GEMMs on the CPU, however it was installed. The interpreter stands in for the kernel."""

from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.graph_pass import FusionPass, rules_for
from cutlass_backend.inductor.plan.planner import plan_graph


def take_every_gemm(monkeypatch):
    """Returns a list that gains the plans of each graph that the pass runs on."""
    graphs = []

    def plan(self, graph, options):
        return plan_graph(graph, options, rules_for(options), any_device=True)

    def decide(self, plans, options):
        graphs.append(plans)
        return [Decision(0) if each.task else Decision(reason=each.reason) for each in plans]

    monkeypatch.setattr(FusionPass, "plan", plan)
    monkeypatch.setattr(FusionPass, "decide", decide)
    return graphs
