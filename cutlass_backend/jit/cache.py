"""The disk cache: files that are named by a hash of what they were made from.

An entry is `<cache_dir>/v1/<kind>/<key>`. It is written beside its place and then renamed, and it ends in a checksum,
so a reader sees a whole entry or none. Nothing in it depends on where the cache lies.
"""

import contextlib
import enum
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock

from cutlass_backend import serial
from cutlass_backend.errors import CacheError, FormatError, log

T = TypeVar("T")

FORMAT = "v1"
KEY = re.compile(r"[0-9a-f]{32}")
_SEAL_BYTES = 66


class Kind(enum.Enum):
    BINARY = "binaries"
    BUILD = "builds"  # a binary's name, and how long it took to build
    KERNEL = "kernels"  # a binary's spec, with a workload to run it on
    DECISION = "decisions"
    REPORT = "reports"
    FIRST_CALL = "first_calls"  # the sizes with which a dynamic graph was first called when it was tuned


def _seal(key: str, payload: bytes) -> bytes:
    """Loaders ignore bytes that follow an ELF image, so a sealed binary can be loaded where it lies."""
    return b"\n" + hashlib.sha256(key.encode() + payload).hexdigest().encode() + b"\n"


def unseal(key: str, content: bytes) -> bytes | None:
    payload = content[:-_SEAL_BYTES]
    return payload if content[-_SEAL_BYTES:] == _seal(key, payload) else None


def pack(kind: Kind, key: str, payload: bytes) -> tuple[str, bytes]:
    """The name and the content under which an entry travels."""
    return f"{FORMAT}/{kind.value}/{key}", payload + _seal(key, payload)


def unpack(name: str, content: bytes) -> tuple[Kind, str, bytes]:
    """The inverse of `pack`. An entry's place comes from its kind and key alone, so no name leads outside the cache."""
    version, _, rest = name.partition("/")
    kind, _, key = rest.partition("/")
    if version != FORMAT or kind not in {known.value for known in Kind} or not KEY.fullmatch(key):
        raise ValueError(f"{name!r} is not an entry of a {FORMAT} cache")
    if (payload := unseal(key, content)) is None:
        raise ValueError(f"{name} is damaged")
    return Kind(kind), key, payload


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.root = directory / FORMAT

    def path(self, kind: Kind, key: str) -> Path:
        if not KEY.fullmatch(key):
            raise FormatError(f"{key!r} is not a cache key")
        return self.root / kind.value / key

    def read(self, kind: Kind, key: str) -> bytes | None:
        """The entry, or None if it is missing or damaged."""
        path = self.path(kind, key)
        try:
            payload = unseal(key, path.read_bytes())
        except OSError:
            return None
        if payload is None:
            log.debug("ignoring the damaged cache entry %s", path)
        with contextlib.suppress(OSError):  # a read-only cache keeps no record of use
            os.utime(path)
        return payload

    def has(self, kind: Kind, key: str) -> bool:
        """Unlike `read`, this does not check that the entry is whole."""
        return bool(KEY.fullmatch(key)) and os.path.exists(self.path(kind, key))

    def keys(self, kind: Kind) -> list[str]:
        """Empty if the folder cannot be read. `check_readable` says why."""
        try:
            return sorted(filter(KEY.fullmatch, os.listdir(self.root / kind.value)))
        except OSError:
            return []

    def check_readable(self) -> None:
        """Raises CacheError if we may not enter the folders of the decisions and their binaries."""
        try:
            for kind in (Kind.DECISION, Kind.BINARY):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.stat(f"{self.root / kind.value}/.")
        except OSError as error:
            advice = "give this user access to it, or set cache_dir to another folder"
            raise CacheError(f"cannot read the cache at {self.directory} ({error.strerror}); {advice}") from error

    def write(self, kind: Kind, key: str, payload: bytes) -> None:
        self.write_file(self.path(kind, key), payload + _seal(key, payload))

    def load(self, kind: Kind, key: str, record: type[T]) -> T | None:
        try:
            payload = self.read(kind, key)
            return None if payload is None else serial.loads(record, payload)
        except FormatError as error:
            log.debug("ignoring the cache entry %s: %s", key, error)
            return None

    def store(self, kind: Kind, key: str, record: Any) -> None:
        self.write(kind, key, serial.dumps(record))

    def write_file(self, path: Path, content: bytes, executable: bool = False) -> None:
        partial = self.root / "partial" / uuid.uuid4().hex
        with self.writing():
            try:
                partial.parent.mkdir(parents=True, exist_ok=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o777 if executable else 0o666), "wb") as file:
                    file.write(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Held while making an entry, so that it is made once. The system releases it if its holder dies."""
        with self.writing():
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.root / "locks" / key)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheError(
                f"cannot write to the cache at {self.directory} ({error.strerror}); set cache_dir to another folder"
            ) from error
