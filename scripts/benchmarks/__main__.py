"""Runs one benchmark suite, prints each row as it comes, and writes them all as JSON. See docs/performance.md."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import harness
import torch

SUITES = ("gemms", "models", "startup", "host", "dynamic", "threshold", "shortlist")
CONTENDERS = (*harness.COMPILERS, "eager", "cublaslt")


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="workloads, or for gemms also groups of them")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["inductor", "ours"])
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--keep", type=Path, help="startup: a folder in which to leave the caches")
    parser.add_argument("--cold-only", action="store_true", help="startup: skip the warm start")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")

    startup = {"keep": arguments.keep, "warm": not arguments.cold_only}
    extra = startup if arguments.suite == "startup" else {}
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "command": sys.argv[1:], "rows": {}}
    for name, row in importlib.import_module(arguments.suite).run(arguments.names, arguments.contenders, **extra):
        results["rows"][name] = row
        print(name, {k: v for k, v in row.items() if k != "gemms"} if isinstance(row, dict) else row, flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if failed := [name for name, row in results["rows"].items() if "failures" in row]:
        sys.exit(f"there were failures in {', '.join(failed)}")


if __name__ == "__main__":
    main()
