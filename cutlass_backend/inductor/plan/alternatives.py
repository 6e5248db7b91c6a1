"""A plan may be an alternative to others, as one launch for Q, K and V is to three. All race, and one side stays."""

from collections.abc import Sequence
from dataclasses import replace

from cutlass_backend.autotune.task import INDUCTOR, MARGIN, Decision
from cutlass_backend.errors import log
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan


def _inductors_time(decision: Decision) -> float:
    times = (trial.microseconds for trial in decision.trials if trial.final and trial.contender == INDUCTOR)
    return next(times, None) or 0


def _speedup_of_all(decisions: Sequence[Decision], alternative: Decision) -> float:
    """Over Inductor. The clock drifts between races, so their times only weigh each race's own ratio.

    The alternative's race gives the total if it covers more: a norm, or a GEMM that was too small for a race.
    """
    times = [_inductors_time(decision) for decision in decisions]
    total = max(sum(times), _inductors_time(alternative))
    taken = [(time, each) for time, each in zip(times, decisions, strict=True) if each.variant is not None]
    saved = sum(time * (1 - 1 / (decision.speedup or 1)) for time, decision in taken)
    return total / (total - saved) if total else 1


def keep_best(decided: dict[GemmPlan, Decision]) -> dict[GemmPlan, Decision]:
    """Drops either each alternative, or the plans that it would replace. Its failed candidates stay on record."""
    kept = dict(decided)
    for plan, decision in decided.items():
        if others := [other for other in plan.instead_of if other in decided]:
            theirs = _speedup_of_all([decided[other] for other in others], decision)
            wins = decision.variant is not None and (decision.speedup is None or decision.speedup >= theirs * MARGIN)
            log.debug(
                "%s: a speedup of %s with the alternative, and of %.3f without", plan.gemm, decision.speedup, theirs
            )
            failed = tuple(trial for trial in decision.trials if trial.failure)
            kept[others[0]] = replace(decided[others[0]], trials=decided[others[0]].trials + failed)
            for each in others if wins else [plan]:
                del kept[each]
    return kept
