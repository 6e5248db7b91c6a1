"""The `cutlass-backend` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any

from cutlass_backend import config
from cutlass_backend.cli import cache, demo, doctor, explain, precompile, standalone
from cutlass_backend.errors import CutlassBackendError, log
from cutlass_backend.version import __version__

_COMMANDS = (doctor, demo, explain, precompile, standalone, cache)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip().replace("-", "_"), value.strip()


def _common(settings: str) -> argparse.ArgumentParser:
    """The arguments that are accepted before or after any subcommand.

    A subcommand's values replace those before it, so none has a default, and each side collects `--set` on its own.
    """
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--cache-dir", metavar="DIR", help="the cache to use")
    common.add_argument(
        "--set", dest=settings, type=_setting, action="append", metavar="NAME=VALUE", help="set an option"
    )
    common.add_argument("-v", "--verbose", action="store_true", help="log every step")
    return common


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cutlass-backend", description="Fused CUTLASS GEMMs for torch.compile.", parents=[_common("set_before")]
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, parents=[_common("set_after")])
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    settings: dict[str, Any] = dict(getattr(arguments, "set_before", []) + getattr(arguments, "set_after", []))
    if "cache_dir" in arguments:
        settings["cache_dir"] = arguments.cache_dir
    if "verbose" in arguments:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.DEBUG)
    try:
        with config.patch(**settings):
            return int(arguments.run(arguments) or 0)
    except (CutlassBackendError, OSError) as error:
        print(f"cutlass-backend: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
