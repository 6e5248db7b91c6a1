"""Says why a task has no stored decision, by comparing it with the nearest one that is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_backend.autotune.task import Decision, Fact, Task, conditions
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import Device
from cutlass_backend.options import Options
from cutlass_backend.runtime.program import Choice

# How far a difference in each fact puts a stored decision from the task. Any other fact counts 1.
_DISTANCES = {"operands": 100, "epilogue": 20, "sizes": 10, "strides": 10}


def facts(task: Task, options: Options, device: Device) -> tuple[Fact, ...]:
    """What the key of the task's decision is made from, in words."""
    workloads = task.variants[0].workloads
    fusion = workloads[0].fusion
    return (
        Fact("operands", f"{fusion.product} ({fusion.product.form.name.lower()})"),
        Fact("epilogue", str(fusion.epilogue)),
        Fact("sizes", " and ".join(str(geometry_of(workload).sizes) for workload in workloads)),
        Fact("strides", str([layout.strides for layout in workloads[0].layouts])),
        Fact("shapes", "dynamic" if task.dynamic else "static"),
        *conditions(options, device),
    )


@dataclass(frozen=True)
class Miss:
    kinds: str  # equal for two misses in which the same facts differ
    reason: str


def _differences(wanted: Sequence[Fact], stored: Decision) -> dict[str, str]:
    """A phrase for each fact that differs, by its name."""
    theirs = {fact.name: fact.value for fact in stored.facts}
    differing = [fact for fact in wanted if theirs.get(fact.name) != fact.value]
    names = {fact.name for fact in differing}
    return {
        fact.name: f"{fact.name} ({theirs.get(fact.name, 'unknown')} there, {fact.value} here)"
        for fact in differing
        if fact.name != "strides" or not names & {"sizes", "epilogue", "operands"}  # it follows from those
    }


class Misses:
    def __init__(self, options: Options, device: Device) -> None:
        self._options, self._device, cache = options, device, Cache(options.cache_dir)
        self._stored = [cache.load(Kind.DECISION, key, Decision) for key in cache.keys(Kind.DECISION)]

    def explain(self, task: Task) -> Miss:
        comparable = [stored for stored in self._stored if stored and stored.facts]
        if not comparable:
            held = "only decisions that are damaged or from another version" if self._stored else "no decision at all"
            return Miss(held, f"the cache at {self._options.cache_dir} holds {held}")
        wanted = facts(task, self._options, self._device)
        here = Choice(geometry_of(task.variants[0].workloads[0]).sizes)

        def distance(stored: Decision) -> tuple[int, float]:
            in_size = min((here.distance(trial.sizes) for trial in stored.trials), default=math.inf)
            return sum(_DISTANCES.get(name, 1) for name in _differences(wanted, stored)), in_size

        differences = _differences(wanted, min(comparable, key=distance))
        listed = ", ".join(differences.values()) or "the ops around the GEMM, or its tensors' types or alignment"
        return Miss(f"differs in {list(differences)}", f"the nearest stored decision differs in {listed}")
