"""The work that is done for a seed: judging its program, and shrinking it if it fails."""

import re
from dataclasses import dataclass, replace

from tests.fuzz.generator import draw
from tests.fuzz.judge import judge
from tests.fuzz.shrink import shrink


@dataclass(frozen=True)
class Check:
    """Calling it gives a Verdict."""

    seed: int
    tier: str
    family: str | None = None  # the only one that may take a GEMM
    variant: int | None = None  # for all GEMMs, in place of the variants that the seed draws

    def program(self):
        program = draw(self.seed)
        settings = program.settings
        if self.family:
            settings = replace(settings, families=(self.family,))
        if self.variant is not None:
            settings = replace(settings, choices=(self.variant,))
        return replace(program, settings=settings)

    def __call__(self):
        return judge(self.program().load(), self.tier)

    def __str__(self):
        return f"seed {self.seed}" + (f", variant {self.variant}" if self.variant is not None else "")


def _kind(name, how):
    """What stays the same about a fault while its program shrinks."""
    return how.partition(":")[0] if name.startswith("exception") else re.sub(r" \d+| in the second call", "", name)


@dataclass(frozen=True)
class Shrink:
    """Calling it gives a script with a small program that has the same kind of fault."""

    check: Check
    fault: tuple[str, str]  # its name and its description
    seconds: float

    def _fails(self, program):
        faults = judge(program.load(), self.check.tier).ours
        return _kind(*self.fault) in {_kind(*fault) for fault in faults.items()}

    def __call__(self):
        return shrink(self.check.program(), self._fails, self.seconds).reproducer(self.check.tier)
