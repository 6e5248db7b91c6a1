"""Say what happened to each GEMM: what was fused, who won, or why it was declined.

Give a script to run it and explain its GEMMs, a saved `--json` report to show it again, or nothing for the graphs that
this cache has seen most recently. Put our own options before the script; what follows it is the script's.
"""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from cutlass_backend import config
from cutlass_backend.cli import parsing, script
from cutlass_backend.errors import FormatError, OptionError
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind

if TYPE_CHECKING:
    from cutlass_backend.reporting import Report

_LAST = 10
_FLAGS = {"--json", "--html", "--measure", "--every-mode"}
_PAGE_TITLE = b"<title>cutlass_backend report</title>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--html", type=parsing.path, metavar="FILE", help="also write a self-contained page with charts"
    )
    parser.add_argument("--last", type=int, metavar="N", help=f"graphs to show from the cache (default: {_LAST})")
    parser.add_argument(
        "--measure", action="store_true", help="after the script, time its compiled graphs beside Inductor's"
    )
    parser.add_argument(
        "--every-mode", action="store_true", help="join every torch.compile of the script's, as `run` does"
    )
    parser.add_argument("source", nargs="?", type=parsing.path, metavar="SCRIPT | REPORT.json")
    parsing.refuse_abbreviations(parser, "--h", meanings="--help or --html")


def _start_of(path: Path) -> bytes:
    """Empty for a file that does not exist, and for a stream such as /dev/stdout."""
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(1024)


def _check_page(path: Path) -> None:
    """Raises unless a page can go there with nothing lost but an earlier page of ours."""
    usage = "--html takes the page to write, as in `explain --html run.html train.py`"
    if path.is_dir() or path.suffix.lower() in (".py", ".json"):
        raise OptionError(f"{path} is not a name for a page; {usage}")
    if (start := _start_of(path)) and _PAGE_TITLE not in start:
        raise OptionError(f"{path} exists and is not a page that `explain` wrote; {usage}")
    if not path.parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")


def _write_page(report: "Report", path: Path) -> None:
    _check_page(path)  # a script may have written there since the first check
    earlier = path.read_bytes() if path.is_file() else b""
    page = report.to_html().encode()
    if not report and earlier not in (b"", page):
        raise OptionError(f"the report is empty, so the earlier page {path} is kept")
    path.write_bytes(page)


def _recorded(last: int) -> "Report":
    from cutlass_backend.reporting import Report, joined

    cache = Cache(config.current().cache_dir)
    keys = [item.path.name for item in housekeeping.items(cache) if item.path.parent.name == Kind.REPORT.value]
    if not keys:
        parsing.note(f"{cache.directory} holds no report")
    return joined(cache.load(Kind.REPORT, key, Report) or Report() for key in keys[-last:])


def _saved(path: Path) -> "Report":
    from cutlass_backend import reporting

    if path.is_dir() or (path.is_file() and path.suffix.lower() != ".json" and b"{" not in _start_of(path)[:8]):
        raise FormatError(
            f"{path} is neither the output of `explain --json` nor a Python script; "
            "a script needs the suffix .py, or a #! line that names python"
        )
    return reporting.read(path)


def _run_script(path: Path, arguments: list[str], every_mode: bool) -> int:
    if not every_mode:
        return script.run(path, arguments)

    from cutlass_backend.inductor import joining

    with joining.by_command():
        return script.run(path, arguments)


def _of_script(path: Path, arguments: list[str], measure: bool, every_mode: bool) -> tuple["Report", int]:
    """The report, and the script's exit status."""
    from cutlass_backend import reporting

    if not measure:
        status = _run_script(path, arguments, every_mode)
        return reporting.report(), status

    from cutlass_backend.inductor.measure import Recorder

    recorder = Recorder()
    with recorder.watching():
        status = _run_script(path, arguments, every_mode)
    report = recorder.measure(announce=parsing.note)
    if not report.measurements:
        parsing.note(f"nothing was measured: {path} gave torch.compile no graph with a GEMM for the cutlass backend")
    return report, status


def run(arguments: argparse.Namespace) -> int:
    source, last, status = arguments.source, arguments.last, 0
    if last is not None and source:
        raise OptionError(f"--last chooses among the cache's graphs, and does not apply to {source}")
    if last is not None and last < 1:
        raise OptionError(f"--last {last}: expected a number from 1 up")
    for flag, given in (("--measure", arguments.measure), ("--every-mode", arguments.every_mode)):
        if given and not (source and script.is_script(source)):
            raise OptionError(f"{flag} needs a script to run, as in `explain {flag} train.py`")
    if page := arguments.html and arguments.html.absolute():  # a script may change the current folder
        _check_page(page)

    if source is None:
        report = _recorded(last or _LAST)
    elif script.is_script(source):
        with script.output_to_stderr() if arguments.json else contextlib.nullcontext():
            report, status = _of_script(source, arguments.arguments, arguments.measure, arguments.every_mode)
        for flag in _FLAGS & {word.partition("=")[0] for word in arguments.arguments}:
            parsing.note(f"{flag} went to {source}; if it was meant for `explain`, put it before the script")
    else:
        report = _saved(source)
    print(report.to_json() if arguments.json else report)
    if page:
        _write_page(report, page)
    return status
