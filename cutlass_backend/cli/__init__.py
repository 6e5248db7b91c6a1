"""The `cutlass-backend` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence
from typing import Any

from cutlass_backend import config, options
from cutlass_backend.cli import cache, demo, doctor, explain, parsing, precompile, run, script, standalone
from cutlass_backend.errors import CutlassBackendError, OptionError
from cutlass_backend.version import __version__

_COMMANDS = (doctor, demo, run, explain, precompile, standalone, cache)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip().lower().replace("-", "_"), value.strip()


def _common(settings: str) -> parsing.Parser:
    """The arguments that are accepted before or after any subcommand.

    A subcommand's values replace those before it, so none has a default, and each side collects settings on its own.
    """
    common = parsing.Parser(add_help=False, argument_default=argparse.SUPPRESS)
    collect: dict[str, Any] = {"dest": settings, "action": "append"}
    common.add_argument(
        "--cache-dir", type=lambda text: ("cache_dir", text), metavar="DIR", help="the cache to use", **collect
    )
    common.add_argument("--set", type=_setting, metavar="NAME=VALUE", help="set an option", **collect)
    common.add_argument("-v", "--verbose", action="store_true", help="log every step")
    return common


def _parser(script_arguments: bool) -> argparse.ArgumentParser:
    """With `script_arguments`, all that follows the file given to `explain` is set aside for that file."""
    parser = parsing.Parser(
        "cutlass-backend", description="Fused CUTLASS GEMMs for torch.compile.", parents=[_common("set_before")]
    )
    parser.add_argument("--version", action="version", version=__version__)
    parsing.refuse_abbreviations(parser, "--v", "--ve", "--ver", meanings="--verbose or --version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            parents=[_common("set_after")],
            intermixed=module not in (explain, run),
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        if module is explain and script_arguments:
            command.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = _parser(script_arguments=True).parse_args(argv)
    if getattr(arguments, "arguments", None) and not script.is_script(arguments.source):
        return _parser(script_arguments=False).parse_args(argv)  # what follows a report is ours
    return arguments


def _settings(arguments: argparse.Namespace) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, text in getattr(arguments, "set_before", []) + getattr(arguments, "set_after", []):
        first = settings.setdefault(name, text)
        if options.validate({name: first}) != options.validate({name: text}):
            raise OptionError(f"{name} is given twice, as {first!r} and as {text!r}, and takes only one value")
    return settings


def _run(arguments: argparse.Namespace) -> int:
    if "verbose" in arguments:
        parsing.log_every_step()
    arguments.settings = _settings(arguments)
    with config.patch(**arguments.settings):
        return int(arguments.run(arguments) or 0)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parse(argv))
    except (CutlassBackendError, OSError) as error:
        parsing.note(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
