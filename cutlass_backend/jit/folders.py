"""Finds the cache for a compiled graph. The graph names no folder, so that it can be loaded on another machine."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cutlass_backend import config
from cutlass_backend.jit import artifacts
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.options import Options

# The options that this process last compiled with for each cache folder, the most recent folder last.
_used: dict[Path, Options] = {}


def remember(options: Options) -> None:
    _used.pop(options.cache_dir, None)
    _used[options.cache_dir] = options


def _known() -> Iterator[Options]:
    yield from reversed(list(_used.values()))
    yield config.current()


def holding(kind: Kind, keys: Sequence[str]) -> Options:
    """Options whose cache has these entries, or else the most recent ones.

    A graph is usually loaded just after its options were given. A backward graph may be loaded after other models.
    """
    able = (options for options in _known() if all(Cache(options.cache_dir).has(kind, key) for key in keys))
    if found := next(able, None):
        return found
    latest = next(_known())
    artifacts.receive(Cache(latest.cache_dir))  # a graph that was saved whole is loaded without asking the pass
    return latest
