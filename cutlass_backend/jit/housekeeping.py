"""Looks after the cache as a whole: its size, and moving it between machines."""

import contextlib
import shutil
import time
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import CacheError
from cutlass_backend.jit.cache import FORMAT, KEY, Cache, Kind, unseal

MAX_ENTRY_BYTES = 256 * 2**20  # in an archive; a real entry is a few megabytes at most
_RECENT_SECONDS = 3600
_LOOSE_FOLDERS = ("standalone", "partial")


@dataclass(frozen=True)
class Item:
    path: Path
    bytes: int
    last_used: float


def items(cache: Cache) -> list[Item]:
    """All that takes up room, the longest unused first."""
    found = []
    for folder in [*(kind.value for kind in Kind), *_LOOSE_FOLDERS]:
        for path in (cache.root / folder).glob("*"):
            with contextlib.suppress(OSError):  # another process may be pruning too
                status = path.stat()
                found.append(Item(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda item: item.last_used)


def prune(cache: Cache, limit: int, spare_recent: bool = False) -> list[Item]:
    """Removes items until the rest take `limit` bytes at most. Decisions go last: they are small, and dear to remake.

    With `spare_recent`, what was used in the last hour stays, as a running process may be about to load it.
    """
    everything = items(cache)
    excess = sum(item.bytes for item in everything) - limit
    removed = []
    for item in sorted(everything, key=lambda item: item.path.parent.name != Kind.BINARY.value):
        recent = time.time() - item.last_used < _RECENT_SECONDS
        if excess > 0 and not (recent and (spare_recent or item.path.parent.name == "partial")):
            with cache.writing():
                item.path.unlink(missing_ok=True)
            excess -= item.bytes
            removed.append(item)
    return removed


def clear(cache: Cache) -> None:
    """Removes what we put into the cache's folder, and nothing else."""
    with cache.writing():
        for folder in [*(kind.value for kind in Kind), *_LOOSE_FOLDERS]:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(cache.root / folder)
    cache.end_epoch()


def export(cache: Cache, archive: Path) -> int:
    """Writes every whole entry to a zip file, and returns their number."""
    partial, count = archive.with_name(archive.name + ".partial"), 0
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file:
            for kind in Kind:
                for key in cache.keys(kind):
                    if cache.read(kind, key) is not None:
                        file.write(cache.path(kind, key), f"{FORMAT}/{kind.value}/{key}")
                        count += 1
        partial.replace(archive)
    except OSError as error:
        raise CacheError(f"cannot write {archive}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return count


def _read_member(file: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[Kind, str, bytes]:
    """A member's place comes from its kind and key alone, so no name in an archive can lead outside the cache."""
    version, _, rest = member.filename.partition("/")
    kind, _, key = rest.partition("/")
    if version != FORMAT or kind not in {known.value for known in Kind} or not KEY.fullmatch(key):
        raise ValueError(f"{member.filename!r} is not an entry of a {FORMAT} cache")
    if member.file_size > MAX_ENTRY_BYTES:
        raise ValueError(f"{member.filename} is larger than the limit of {MAX_ENTRY_BYTES} bytes")
    if (payload := unseal(key, file.read(member))) is None:
        raise ValueError(f"{member.filename} is damaged")
    return Kind(kind), key, payload


def import_(cache: Cache, archive: Path) -> int:
    """Adds an archive's entries, all or none, and returns their number. They replace those with the same keys."""
    try:
        with zipfile.ZipFile(archive) as file:
            members = [member for member in file.infolist() if not member.is_dir()]
            for member in members:
                _read_member(file, member)
            for member in members:
                cache.write(*_read_member(file, member))
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise CacheError(f"cannot import {archive}: {getattr(error, 'strerror', None) or error}") from error
    cache.end_epoch()
    return len(members)
