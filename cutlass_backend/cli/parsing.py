"""An argument parser that drops nothing of what was typed."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutlass_backend.errors import log


def path(text: str) -> Path:
    """The shell leaves the `~` in `--option=~/name` to us."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def note(message: str) -> None:
    print(f"cutlass-backend: {message}", file=sys.stderr)


def log_every_step() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.DEBUG)


class _Once(argparse.Action):
    """Stores a value, and refuses a second one that differs. argparse's own action would keep only the last."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if flag and vars(namespace).setdefault(f"first {self.dest}", value) != value:
            raise argparse.ArgumentError(self, "it is given twice, with different values, and takes only one")
        setattr(namespace, self.dest, value)


class _Unclear(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} could mean {self.const}; write the option in full")


class Parser(argparse.ArgumentParser):
    """With `intermixed`, options may stand between the positional arguments."""

    def __init__(self, *arguments: Any, intermixed: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.register("action", None, _Once)
        self._intermixed = intermixed

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if not self._intermixed:
            return super().parse_known_args(args, namespace)
        self._intermixed = False  # the intermixed parse calls this method
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._intermixed = True


def refuse_abbreviations(parser: argparse.ArgumentParser, *flags: str, meanings: str) -> None:
    """Makes each an error where it is ours. argparse's own check also fires among the arguments of a script."""
    hidden = argparse.SUPPRESS
    parser.add_argument(*flags, action=_Unclear, nargs="?", const=meanings, default=hidden, help=hidden)
