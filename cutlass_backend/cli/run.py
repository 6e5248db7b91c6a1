"""Run a script, unedited, with our kernels competing in every torch.compile.

Give a Python script, -m and a module, or a command such as torchrun. The Python processes that it starts are joined
too. Put our own options first; all that follows the script's name is the script's.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from cutlass_backend import config, options
from cutlass_backend.cli import parsing, script
from cutlass_backend.errors import OptionError

_STARTUP = Path(__file__).with_name("startup")
_VERBOSE = "_CUTLASS_BACKEND_VERBOSE"  # without the first underscore it would be read as an option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGUMENTS ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _python() -> list[str]:
    """This interpreter with the flags that it was given, such as torchrun's -u."""
    if sys.flags.ignore_environment:
        raise OptionError("run works through PYTHONPATH, which Python ignores under -E and -I")
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *subprocess._args_from_interpreter_flags(), *unbuffered]  # type: ignore[attr-defined]


def _command(words: list[str], is_module: bool) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words or not words[0].strip():
        raise OptionError("run needs something to run, as in `run train.py` or `run torchrun train.py`")
    if is_module:
        return [*_python(), "-m", *words]
    path = Path(words[0])
    if path.exists() and script.is_script(path):
        return [*_python(), "--", *words]
    if shutil.which(words[0]):
        return words
    if path.exists():
        raise OptionError(
            f"{path} is neither a Python script nor a command; "
            f"name the program that runs it, as in `run python {path}` or `run bash {path}`"
        )
    raise OptionError(f"there is no script or command named {words[0]}")


def _environment(settings: dict[str, str], verbose: bool) -> dict[str, str]:
    """Paths are made absolute, because the script may change the current folder."""
    added = {_VERBOSE: "1"} if verbose else {}
    for name, value in options.validate(settings).items():
        added[options.ENVIRONMENT_PREFIX + name.upper()] = str(value) if isinstance(value, Path) else settings[name]
    added["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **added}


def run(arguments: argparse.Namespace) -> None:
    """Becomes the command, so that its signals, its streams and its exit status need no passing on."""
    config.current()  # a bad variable in the environment is reported now, and not at the first compilation
    command = _command(arguments.words, arguments.module)
    environment = _environment(arguments.settings, "verbose" in arguments)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OptionError(f"cannot run {command[0]}: {error.strerror}") from None


def join() -> None:
    """Each process of the command calls this as its first compilation begins. See startup/sitecustomize.py."""
    from cutlass_backend.inductor import joining

    if _VERBOSE in os.environ:
        parsing.log_every_step()
    joining.set_by_command(True)
