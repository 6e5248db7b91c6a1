"""Inspect, shrink, empty, export or import the cache."""

import argparse
import datetime

from cutlass_backend import config
from cutlass_backend.cli import parsing
from cutlass_backend.errors import OptionError
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.options import byte_count

_ACTIONS = ("info", "list", "prune", "clear", "export", "import")
_FEWEST_BYTES_WITHOUT_A_UNIT = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("archive", nargs="?", type=parsing.path, help="export and import: a zip file")
    parser.add_argument("--max-size", metavar="SIZE", help="prune: such as 500MB (default: cache_size_limit)")


def _megabytes(items: list[housekeeping.Item]) -> str:
    return f"{sum(item.bytes for item in items) / 1e6:.1f} MB"


def _info(cache: Cache, limit: int) -> None:
    items = housekeeping.items(cache)
    print(f"Folder:     {cache.directory}")
    print(f"Size:       {_megabytes(items)}, with a limit of {limit / 1e6:.0f} MB")
    for kind in (Kind.BINARY, Kind.DECISION, Kind.REPORT):
        print(f"{kind.value.title() + ':':11} {len(cache.keys(kind))}")


def _list(cache: Cache) -> None:
    from cutlass_backend.autotune.task import Decision
    from cutlass_backend.jit.pool import Build
    from cutlass_backend.presentation import columns

    decisions = filter(None, (cache.load(Kind.DECISION, key, Decision) for key in cache.keys(Kind.DECISION)))
    won: dict[str, list[str]] = {}
    for choice in (choice for decision in decisions for choice in decision.choices):
        if choice.binary:
            won.setdefault(choice.binary.key, []).append(str(choice.sizes))
    rows = [("Key", "Size", "Last used", "Name", "Won at")]
    for item in housekeeping.items(cache):
        if item.path.parent.name == Kind.BINARY.value:
            key, used = item.path.name, datetime.datetime.fromtimestamp(item.last_used)
            name = build.name if (build := cache.load(Kind.BUILD, key, Build)) else "?"
            rows.append((key[:12], _megabytes([item]), f"{used:%Y-%m-%d %H:%M}", name, " ".join(won.get(key, []))))
    print("\n".join(columns(rows, right=[1])))


def _limit(text: str) -> int:
    try:
        limit = byte_count(text)
    except ValueError as error:
        raise OptionError(f"--max-size {text!r}: {error}") from None
    if 0 < limit < _FEWEST_BYTES_WITHOUT_A_UNIT and text.strip()[-1].isdigit():
        raise OptionError(f"--max-size {text} counts bytes, and would empty the cache; add a unit, such as MB or B")
    return limit


def run(arguments: argparse.Namespace) -> None:
    options = config.current()
    cache, action = Cache(options.cache_dir), arguments.action
    if (arguments.archive is None) == (action in ("export", "import")):
        raise OptionError(f"`cache {action}` takes {'no' if arguments.archive else 'the path of an'} archive")
    if arguments.max_size is not None and action != "prune":
        raise OptionError(f"`cache {action}` takes no --max-size; `cache prune --max-size SIZE` shrinks the cache")
    limit = options.cache_size_limit if arguments.max_size is None else _limit(arguments.max_size)
    if arguments.archive is None and not cache.root.is_dir():
        parsing.note(f"there is no cache in {cache.directory}")
        if action in ("prune", "clear"):
            return
    if action == "info":
        _info(cache, limit)
    elif action == "list":
        _list(cache)
    elif action == "prune":
        removed = housekeeping.prune(cache, limit)
        print(f"Removed {len(removed)} files, {_megabytes(removed)}.")
    elif action == "clear":
        housekeeping.clear(cache)
        print(f"Emptied {cache.directory}.")
    elif action == "export":
        print(f"Wrote {housekeeping.export(cache, arguments.archive)} entries to {arguments.archive}.")
    else:
        print(f"Added {housekeeping.import_(cache, arguments.archive)} entries to {cache.directory}.")
