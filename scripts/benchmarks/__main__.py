"""Runs one benchmark suite, prints each row as it comes, and writes them all as JSON. See docs/performance.md."""

import argparse
import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

import gpu_lock
import harness
import torch

SUITES = (
    *("gemms", "models", "real", "experts", "power", "startup", "host", "dynamic", "threshold", "shortlist"),
    *("packages", "loss", "quantised", "generate", "first_call"),
)
CONTENDERS = (*harness.COMPILERS, "eager", "aot_eager", "cublaslt")
_TAKE_NO_TURNS = ("real", "startup", "first_call")  # they measure in processes of their own
_TOO_LONG_TO_PRINT = ("gemms", "profile")


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="workloads, or for gemms also groups of them")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["inductor", "ours"])
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--keep", type=Path, help="startup, real: a folder in which to leave the caches")
    parser.add_argument("--cold-only", action="store_true", help="startup, real: skip the warm start")
    parser.add_argument("--reuse", nargs="+", default=[], help="real: contenders that start from the caches in --keep")
    parser.add_argument("--seconds", type=float, default=1800, help="real: when to stop and report what there is")
    parser.add_argument("--tiny", action="store_true", help="real: rehearse with tiny models, which needs no GPU")
    arguments = parser.parse_args()
    if arguments.tiny and arguments.suite == "real":
        os.environ["TINY_MODELS"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")

    startup = {"keep": arguments.keep, "warm": not arguments.cold_only}
    logs = arguments.json and arguments.json.with_suffix(".logs.zip")
    real = startup | {"reuse": arguments.reuse, "seconds": arguments.seconds, "archive": logs}
    extra = {"startup": startup, "real": real}.get(arguments.suite, {})
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    results = {"gpu": gpu, "torch": torch.__version__, "command": sys.argv[1:], "rows": {}}
    suite = importlib.import_module(arguments.suite)
    with contextlib.nullcontext() if arguments.suite in _TAKE_NO_TURNS else gpu_lock.taking_turns():
        for name, row in suite.run(arguments.names, arguments.contenders, **extra):
            results["rows"].setdefault(name, {}).update(row)  # the `real` suite sends each row in parts
            print(name, {key: value for key, value in row.items() if key not in _TOO_LONG_TO_PRINT}, flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if failed := [name for name, row in results["rows"].items() if "failures" in row]:
        sys.exit(f"there were failures in {', '.join(failed)}")


if __name__ == "__main__":
    main()
