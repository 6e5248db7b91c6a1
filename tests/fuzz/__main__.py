"""Compiles random programs with our pass, and compares them with eager. See docs/fuzzing.md."""

import argparse
import os
import sys
import time
from collections import deque
from dataclasses import replace

from tests.fuzz import workers
from tests.fuzz.tally import Tally
from tests.fuzz.tasks import Check, Shrink
from tests.fuzz.tiers import TIERS

_HANG_SECONDS = 600


def seeds(text):
    """Such as 3,10-19."""
    spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("tier", nargs="?", choices=TIERS, default="interpreted")
    add("--seeds", type=seeds, help="a list, such as 3,10-19; with --count, the first seed")
    add("--count", type=positive, help="the number of programs (default: 100)")
    add("--jobs", type=positive, default=1, help="the number of processes")
    add("--seconds", type=float, default=float("inf"), help="start no program after this time")
    add("--family", choices=["lean", "collective", "sm80"], help="the only kernel family (default: lean, then sm80)")
    add("--every-variant", action="store_true", help="run each program again with each variant that it offers")
    add("--shrink", type=float, default=30, metavar="SECONDS", help="the time to shrink each failure (default: 30)")
    add("--show", action="store_true", help="print the programs, and do not run them")
    options = parser.parse_args(arguments)
    if options.count and options.seeds and len(options.seeds) > 1:
        parser.error("with --count, --seeds takes only the first seed")
    if options.count or not options.seeds:
        first = options.seeds[0] if options.seeds else 0
        options.seeds = range(first, first + (options.count or 100))
    return options


def _outcome(verdict):
    if verdict.invalid:
        return f"skipped: {verdict.invalid}"
    faults = [f"OURS: {name}: {how}" for name, how in verdict.ours.items()]
    faults += [f"Inductor's: {name}: {how}" for name, how in verdict.stock.items()]
    return "\n    ".join(["fused" if verdict.fused else "not fused", *faults])


def _follow_ups(check, verdict, options):
    if verdict.ours and options.shrink:
        yield Shrink(check, next(iter(verdict.ours.items())), options.shrink)
    if options.every_variant and check.variant is None and not verdict.ours:
        yield from (replace(check, variant=variant) for variant in range(verdict.most_variants))


def main(arguments=None):
    options, tally, start = _parse(arguments), Tally(), time.monotonic()
    queue = deque(Check(seed, options.tier, options.family) for seed in options.seeds)
    if options.show:
        print("\n".join(f"# {check}\n{check.program().reproducer(check.tier)}" for check in queue))
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tensors this small, more threads only wait for each other
    for task, result in workers.results(queue, options.jobs, _HANG_SECONDS + options.shrink):
        if time.monotonic() - start > options.seconds:
            queue.clear()
        if isinstance(task, Shrink):
            print(f"# {task.check}, shrunk\n{result}", flush=True)
        elif isinstance(result, workers.Crash):
            tally.add_crash(task.seed)
            print(f"{task}: CRASHED: {result.cause}", flush=True)
        else:
            tally.add(task.seed, result)
            print(f"{task}: {_outcome(result)}", flush=True)
            queue.extendleft(_follow_ups(task, result, options))
    print(f"\n{tally}\n{options.tier}, {time.monotonic() - start:.0f} s")
    return 0 if tally.passed else 1


if __name__ == "__main__":
    sys.exit(main())
