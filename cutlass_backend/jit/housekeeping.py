"""Looks after the cache as a whole: its size, and moving it between machines."""

import contextlib
import os
import re
import time
import uuid
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import CacheError
from cutlass_backend.jit.cache import FORMAT, KEY, Cache, Kind, unpack, unseal

MAX_ENTRY_BYTES = 256 * 2**20  # in an archive; a real entry is a few megabytes at most
_RECENT_SECONDS = 3600

# The cache's folders, with the names that we give to files in each. Any other file is the user's, and is left alone.
_OUR_NAMES = {kind.value: KEY for kind in Kind} | {
    "partial": KEY,
    "standalone": re.compile(r"cutlass_backend_\w+-[0-9a-f]{8}(\.cu)?"),
}


@dataclass(frozen=True)
class Item:
    path: Path
    bytes: int
    last_used: float


def _our_files(cache: Cache, folder: str) -> list[Path]:
    path = cache.root / folder
    try:
        return [path / name for name in sorted(os.listdir(path)) if _OUR_NAMES[folder].fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CacheError(f"cannot read {path} ({error.strerror}); set cache_dir to another folder") from error


def items(cache: Cache) -> list[Item]:
    """All that takes up room, the longest unused first."""
    found = []
    for folder in _OUR_NAMES:
        for path in _our_files(cache, folder):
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
        for item in items(cache):
            item.path.unlink(missing_ok=True)


def _may_replace(path: Path) -> bool:
    """Whether nothing is there but an empty file or an earlier export."""
    if not path.is_file():
        return not path.exists()
    try:
        with zipfile.ZipFile(path) as file:
            names = [member.filename for member in file.infolist() if not member.is_dir()]
    except zipfile.BadZipFile:
        return path.stat().st_size == 0
    return all(re.fullmatch(rf"v\d+/\w+/{KEY.pattern}", name) for name in names)


def _is_whole(entry: Path) -> bool:
    """Unlike `Cache.read`, this does not count as a use, and does not take an unreadable entry for a missing one."""
    try:
        return unseal(entry.name, entry.read_bytes()) is not None
    except FileNotFoundError:  # another process has just pruned it
        return False
    except OSError as error:
        raise CacheError(f"cannot read {entry} ({error.strerror})") from error


def export(cache: Cache, archive: Path) -> int:
    """Writes every whole entry to a zip file, and returns their number. It replaces only an earlier export."""
    target = Path(os.path.realpath(archive))
    partial, count = target.parent / f"{uuid.uuid4().hex}.partial", 0
    try:
        if not _may_replace(archive):
            raise CacheError(f"{archive} exists and is not a cache archive; remove it, or give another name")
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as file:
            for kind in Kind:
                for path in _our_files(cache, kind.value):
                    if _is_whole(path):
                        file.write(path, f"{FORMAT}/{kind.value}/{path.name}")
                        count += 1
        if not count:
            raise CacheError(f"there is nothing to export: {cache.directory} holds no cache entry")
        partial.replace(target)
    except OSError as error:
        raise CacheError(f"cannot write {archive}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return count


def _read_member(file: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[Kind, str, bytes]:
    if member.file_size > MAX_ENTRY_BYTES:
        raise ValueError(f"{member.filename} is larger than the limit of {MAX_ENTRY_BYTES} bytes")
    return unpack(member.filename, file.read(member))


def import_(cache: Cache, archive: Path) -> int:
    """Adds an archive's entries, all or none, and returns their number. They replace those with the same keys."""
    try:
        with zipfile.ZipFile(archive) as file:
            members = [member for member in file.infolist() if not member.is_dir()]
            if not members:
                raise ValueError("it holds no entry")
            for member in members:
                _read_member(file, member)
            for member in members:
                cache.write(*_read_member(file, member))
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise CacheError(f"cannot import {archive}: {getattr(error, 'strerror', None) or error}") from error
    return len(members)
