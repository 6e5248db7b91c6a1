"""A plan may be an alternative to others, as one launch for Q, K and V is to three. All race, and one side stays."""

from collections.abc import Sequence

from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Decision
from cutlass_backend.errors import log
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan


def _speedup_of_all(decisions: Sequence[Decision]) -> float:
    """Over Inductor. The clock drifts between races, so their times are not compared: they only weigh each ratio."""
    theirs = [next((t.microseconds for t in d.trials if t.contender == INDUCTOR), None) or 1 for d in decisions]
    speedups = [d.speedup or 1 if d.variant is not None else 1 for d in decisions]
    return sum(theirs) / sum(time / speedup for time, speedup in zip(theirs, speedups, strict=True))


def keep_best(decided: dict[GemmPlan, Decision]) -> dict[GemmPlan, Decision]:
    """Drops either each alternative, or the plans that it would replace."""
    dropped: set[GemmPlan] = set()
    for plan, decision in decided.items():
        if others := [other for other in plan.instead_of if other in decided]:
            theirs = _speedup_of_all([decided[other] for other in others])
            wins = decision.variant is not None and (decision.speedup is None or decision.speedup >= theirs * MARGIN)
            log.debug(
                "%s: a speedup of %s with the alternative, and of %.3f without", plan.gemm, decision.speedup, theirs
            )
            dropped.update(others if wins else [plan])
    return {plan: decision for plan, decision in decided.items() if plan not in dropped}
