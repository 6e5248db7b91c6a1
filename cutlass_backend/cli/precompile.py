"""Build the kernels that tuning would try, with no GPU.

Name the problems by their sizes, or take recorded ones. Add `--set max_autotune=1` to build the collective kernels too.
"""

import argparse
import re
from typing import TYPE_CHECKING

from cutlass_backend import config
from cutlass_backend.cli import expression, parsing
from cutlass_backend.cli.sizes import parse_sizes
from cutlass_backend.errors import OptionError, UnsupportedError
from cutlass_backend.jit.cache import Cache, Kind

if TYPE_CHECKING:
    from cutlass_backend.ir.fusion import Workload


def _arch(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_90")
    return int(match[1] + match[2])


def _arches(text: str) -> list[int]:
    return [_arch(word) for word in re.split(r"[,;\s]+", text.strip())]


def _sm_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 2 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sizes", nargs="*", type=parse_sizes, metavar="MxNxK", help="or BxMxNxK")
    expression.add_arguments(parser)
    parser.add_argument(
        "--report", type=parsing.path, action="append", default=[], help="the output of `explain --json`"
    )
    parser.add_argument("--recorded", action="store_true", help="every problem that this cache has seen")
    parser.add_argument("--arch", type=_arches, action="extend", help="or several, as in sm_80,sm_90 (default: sm_90)")
    parser.add_argument("--sm-count", type=_sm_count, help="default: an H200's; a PCIe H100 has 114")
    parsing.refuse_abbreviations(parser, "--sm", meanings="--arch or --sm-count")


def _recorded(arguments: argparse.Namespace, cache: Cache) -> dict[str, list["Workload"]]:
    """The problems in each place that was named."""
    from cutlass_backend import reporting

    entries = {str(path): list(reporting.read(path)) for path in arguments.report}
    if arguments.recorded:
        reports = (cache.load(Kind.REPORT, key, reporting.Report) for key in cache.keys(Kind.REPORT))
        entries[f"the cache at {cache.directory}"] = [entry for report in reports for entry in report or ()]
    return {place: [workload for entry in found for workload in entry.workloads] for place, found in entries.items()}


def run(arguments: argparse.Namespace) -> None:
    from cutlass_backend.autotune import ahead
    from cutlass_backend.autotune.search import WorkloadSearch
    from cutlass_backend.kernels.spec import DEFAULT_ARCH

    if not arguments.sizes and (flags := ", ".join(f"--{name}" for name in expression.given(arguments))):
        raise OptionError(f"{flags} can only describe sizes such as 4096x4096x4096, and none are given")
    options = config.current(min_gemm_size=0)
    recorded = _recorded(arguments, Cache(options.cache_dir))
    typed = [expression.workload(sizes, arguments, options) for sizes in arguments.sizes]
    workloads = dict.fromkeys(typed + [workload for found in recorded.values() for workload in found])
    for place in (place for place, found in recorded.items() if not found):
        parsing.note(f"{place} records no GEMM that was considered for tuning")
    if not workloads:
        raise OptionError("there is no problem to build for; give sizes such as 4096x4096x4096, --report or --recorded")

    sm_count = arguments.sm_count or ahead.SM_COUNT
    devices = [ahead.device_for(arch, sm_count) for arch in dict.fromkeys(arguments.arch or [DEFAULT_ARCH])]
    # A report also holds variants that no kernel runs, and those are skipped. A problem that was typed must be built.
    for search in (WorkloadSearch(workload, True, options, device) for device in devices for workload in typed):
        if search.refusal:
            raise UnsupportedError(f"no kernel can run {search.sizes}: {search.refusal}")
    for device in devices:
        count = 0
        for build in ahead.build(workloads, options, device):
            print(f"{build.key[:12]}  {build.seconds:5.1f} s  {build.name}", flush=True)
            count += 1
        print(f"{count} kernels for sm_{device.arch} are in {options.cache_dir}.")
