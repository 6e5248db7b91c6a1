"""The estimate of a graph's memory."""

import pytest

from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.inductor.trace import trace
from tests.support import cpu
from tests.support.cases import r


@pytest.mark.parametrize(("first_input", "freed"), [("primals_1", False), ("permute", False), ("relu", True)])
def test_a_backward_graph_frees_saved_activations_and_no_weights(first_input, freed):
    graph = trace(lambda x, gradient: x @ gradient @ gradient, (r(64, 64), r(64, 64))).graph
    x, gradient = graph.find_nodes(op="placeholder")
    x.name, gradient.name = first_input, "tangents_1"
    memory, last_product = GraphInfo(graph).memory, len(graph.nodes) - 2
    assert (last_product not in memory.lifetime(x)) == freed


def test_launches_share_the_allowance():
    def function(x, w, ballast):
        products = [x @ w, x.T @ w]
        extras = [y.exp() * y.sin() for y in products]  # Inductor would compute them only after the peak
        peak = (ballast @ ballast).cumsum(0)[:64, :64] @ w
        return *products, *(peak * extra.softmax(1) for extra in extras)

    # One extra result is under 2% of the peak, and two are over it.
    _, fusion_pass = cpu.rewritten(function, (r(64, 64), r(64, 64), r(320, 320)), contenders="sm80")
    assert [len(fusion.outputs) for fusion in fusion_pass.fusions[:2]] == [1, 2]
