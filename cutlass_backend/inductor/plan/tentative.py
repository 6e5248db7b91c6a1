"""Some changes pay only if certain launches become ours. If those do not, the changes are withdrawn.

The graph must then be planned again. Decisions are cached, so only the launches that have changed are tuned again.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch.fx import Graph, Node

from cutlass_backend.inductor.aten.symbolic import bytes_of, value_of
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.layouts import LayoutChoice
from cutlass_backend.inductor.prepare import pieces, streams
from cutlass_backend.ir.fusion import Output

_KEEPS_ITS_NORM = "cutlass_backend_keeps_its_norm"


def may_defer(result: Node) -> bool:
    """False for the result of a norm whose deferral has been withdrawn."""
    return _KEEPS_ITS_NORM not in result.meta


def _uses_its_pieces(plan: GemmPlan) -> bool:
    fusion, cut = plan.layouts[0].fusion, pieces.cut_of(plan.gemm)
    needs_siblings = fusion.has_heads or any(output.cached for output in fusion.outputs)
    return needs_siblings and cut is not None and set(cut.gemms) == set(plan.layouts[0].region.group.gemms)


def _stored_in_cats(choice: LayoutChoice) -> list[Node]:
    outputs = choice.region.outputs_by_result(choice.fusion)
    return [result for result in choice.region.pieces if outputs[result] == Output(outputs[result].dtype)]


def _withdraw_moves(graph: Graph, choices: Iterable[LayoutChoice]) -> bool:
    """The longest stream decides. For each of the others, Inductor needs only one kernel, as it did before."""
    stored = {result for choice in choices for result in _stored_in_cats(choice)}
    moves = dict.fromkeys(move for move in map(streams.move_of, graph.nodes) if move)
    unused = [move for move in moves if max(move.results, key=lambda x: bytes_of(value_of(x))) not in stored]
    for move in unused:
        streams.put_back(move)
    return bool(unused)


def withdraw(graph: Graph, plans: Iterable[GemmPlan], taken: Mapping[GemmPlan, Sequence[LayoutChoice]]) -> bool:
    """Withdraws each change that needs a plan which is not taken. Returns whether there was any.

    Each plan that is taken comes with the variant that won, or before the race with all that could.
    """
    if _withdraw_moves(graph, (choice for choices in taken.values() for choice in choices)):
        return True
    used = {pieces.cut_of(plan.gemm) for plan in taken if _uses_its_pieces(plan)}
    cuts = dict.fromkeys(cut for node in graph.nodes if (cut := pieces.cut_of(node)) and cut not in used)
    for cut in cuts:
        pieces.put_back(cut)
    if cuts:  # the norms around them may be deferred yet
        return True
    ends = Counter(result for plan in taken for result in plan.defers)
    halves = {result for plan in plans for result in plan.defers if ends[result] < 2}
    for result in halves:
        result.meta[_KEEPS_ITS_NORM] = True
    return bool(halves)
