"""Adds up the verdicts of a run."""

from collections import Counter, defaultdict


class Tally:
    def __init__(self):
        self._seeds = defaultdict(set)  # by what is true of their programs
        self._variants = Counter()

    def add(self, seed, verdict):
        for fact in ("invalid", "fused", "ours", "stock"):
            if getattr(verdict, fact):
                self._seeds[fact].add(seed)
        if not verdict.invalid:
            self._seeds["compared"].add(seed)
        self._variants.update(part for label in verdict.variants for part in label.split(", "))

    def add_crash(self, seed):
        self._seeds["crashed"].add(seed)

    @property
    def passed(self):
        return bool(self._seeds["compared"]) and not self._seeds["ours"] and not self._seeds["crashed"]

    def _row(self, title, fact, listed=False):
        seeds = sorted(self._seeds[fact])
        return f"{title:<28}{len(seeds):>6}" + (f"  --seeds {','.join(map(str, seeds))}" if listed and seeds else "")

    def __str__(self):
        rows = [
            self._row("programs", "compared"),
            self._row("  with something fused", "fused"),
            self._row("  with faults of ours", "ours", listed=True),
            self._row("  with faults of Inductor's", "stock"),
            self._row("crashes and hangs", "crashed", listed=True),
            self._row("skipped, as eager fails", "invalid"),
            "variants taken: " + ", ".join(f"{name} {count}" for name, count in self._variants.most_common()),
        ]
        return "\n".join(rows)
