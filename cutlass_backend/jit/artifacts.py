"""Cache entries in `torch.compiler.save_cache_artifacts()`.

They go as a kind of artifact that torch has itself: a JSON file for Inductor's folder. A kind of our own would make
`load_cache_artifacts()` reject everything in a process that has not imported us. Nor is `cache_dir` known at that call.
So the files wait in Inductor's folder, and their entries are copied into our cache when a graph is compiled.
"""

import base64
import json
from collections.abc import Iterable
from pathlib import Path

from cutlass_backend import serial
from cutlass_backend.compat import inductor_folder, record_file_artifact
from cutlass_backend.errors import CacheError, warn_once
from cutlass_backend.jit.cache import KEY, Cache, Kind, pack, unpack

FORMAT = 1
FOLDER = "cutlass_backend_artifacts"

_received: set[tuple[Path, Path, int]] = set()  # a cache's folder, a file, and when that file was written


def record(cache: Cache, entries: Iterable[tuple[Kind, str]]) -> None:
    """Adds those of the entries that the cache has to what torch will save."""
    packed = (pack(kind, key, payload) for kind, key in entries if (payload := cache.read(kind, key)) is not None)
    if files := {name: base64.b64encode(content).decode() for name, content in packed}:
        record_file_artifact(f"{FOLDER}/{serial.digest(files)}", {"format": FORMAT, "entries": files})


def _entries(path: Path) -> list[tuple[Kind, str, bytes]]:
    """Raises ValueError unless every one is whole."""
    data = json.loads(path.read_bytes())
    if not isinstance(data, dict) or data.get("format") != FORMAT or not isinstance(data.get("entries"), dict):
        raise ValueError(f"it is not an artifact of format {FORMAT}")
    return [unpack(name, base64.b64decode(str(text))) for name, text in data["entries"].items()]


def receive(cache: Cache) -> None:
    """Adds the entries that `load_cache_artifacts()` has brought and the cache lacks."""
    for path in sorted(path for path in (inductor_folder() / FOLDER).glob("*") if KEY.fullmatch(path.name)):
        try:
            if (arrival := (cache.directory, path, path.stat().st_mtime_ns)) in _received:
                continue
            _received.add(arrival)
            for kind, key, payload in _entries(path):
                if cache.read(kind, key) is None:
                    cache.write(kind, key, payload)
        except (OSError, ValueError, RecursionError) as error:
            warn_once(f"ignoring {path}, which load_cache_artifacts() wrote: {error}")
        except CacheError as error:
            warn_once(f"the kernels from load_cache_artifacts() cannot be used: {error}")
