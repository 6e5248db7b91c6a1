"""Say what happened to each GEMM: what was fused, who won, or why it was declined.

Give a script to run it and explain its GEMMs, a saved `--json` report to show it again, or nothing for the graphs that
this cache has seen most recently. Put our own options before the script; what follows it is the script's.
"""

import argparse
import contextlib
import runpy
import sys
from pathlib import Path

from cutlass_backend import config
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page with charts")
    parser.add_argument("--last", type=int, default=10, metavar="N", help="graphs to show from the cache (default: 10)")
    parser.add_argument("source", nargs="?", type=Path, metavar="SCRIPT | REPORT.json")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's")


def _run_script(path: Path, arguments: list[str]) -> int:
    """As `python path arguments...` would, and returns its exit status."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


def run(arguments: argparse.Namespace) -> int:
    from cutlass_backend import reporting

    status = 0
    if arguments.source is None:
        cache = Cache(config.current().cache_dir)
        keys = [item.path.name for item in housekeeping.items(cache) if item.path.parent.name == Kind.REPORT.value]
        graphs = [cache.load(Kind.REPORT, key, reporting.Report) for key in keys[max(len(keys) - arguments.last, 0) :]]
        report = reporting.Report(tuple(entry for graph in graphs for entry in graph or ()))
    elif arguments.source.suffix.lower() == ".json":
        report = reporting.read(arguments.source)
    else:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            status = _run_script(arguments.source, arguments.arguments)
        report = reporting.report()
    print(report.to_json() if arguments.json else report)
    if arguments.html:
        arguments.html.write_text(report.to_html(), encoding="utf-8")
    return status
