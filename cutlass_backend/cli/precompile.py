"""Build the kernels that tuning would try, with no GPU.

Name the problems by their sizes, or take recorded ones. Add `--set max_autotune=1` to build the collective kernels too.
"""

import argparse
import re
from pathlib import Path

from cutlass_backend import config
from cutlass_backend.cli import expression
from cutlass_backend.errors import OptionError
from cutlass_backend.jit.cache import Cache, Kind


def _arch(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_90")
    return int(match[1] + match[2])


def _sm_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 2 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sizes", nargs="*", type=expression.parse_sizes, metavar="MxNxK", help="or BxMxNxK")
    expression.add_arguments(parser)
    parser.add_argument("--report", type=Path, action="append", default=[], help="the output of `explain --json`")
    parser.add_argument("--recorded", action="store_true", help="every problem that this cache has seen")
    parser.add_argument("--arch", type=_arch, default=90, help="default: sm_90")
    parser.add_argument("--sm-count", type=_sm_count, help="default: an H200's; a PCIe H100 has 114")


def run(arguments: argparse.Namespace) -> None:
    from cutlass_backend import reporting
    from cutlass_backend.autotune import ahead

    options = config.current(min_gemm_size=0)
    reports = [reporting.read(path) for path in arguments.report]
    if arguments.recorded:
        cache = Cache(options.cache_dir)
        reports += filter(None, (cache.load(Kind.REPORT, key, reporting.Report) for key in cache.keys(Kind.REPORT)))
    workloads = [expression.workload(sizes, arguments, options) for sizes in arguments.sizes]
    workloads += [workload for report in reports for entry in report for workload in entry.workloads]
    if not workloads:
        raise OptionError("there is no problem to build for; give sizes such as 4096x4096x4096, --report or --recorded")
    count, device = 0, ahead.device_for(arguments.arch, arguments.sm_count or ahead.SM_COUNT)
    for build in ahead.build(dict.fromkeys(workloads), options, device):
        print(f"{build.key[:12]}  {build.seconds:5.1f} s  {build.name}", flush=True)
        count += 1
    print(f"{count} kernels for sm_{arguments.arch} are in {options.cache_dir}.")
