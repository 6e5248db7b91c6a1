"""Which code this is."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

__version__ = "0.1.0"

PACKAGE = Path(__file__).parent
# An installed package holds its templates; a checkout has them beside it.
TEMPLATES = PACKAGE / "templates" if (PACKAGE / "templates").is_dir() else PACKAGE.parent / "templates"


def hash_files(paths: Iterable[Path]) -> str:
    """Covers the files' names and contents, but not where they lie."""
    hasher = hashlib.sha256()
    for path in sorted(paths):
        hasher.update(path.name.encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()[:32]


@functools.cache
def fingerprint() -> str:
    """Changes with any edit to the package, released or not."""
    return hash_files(PACKAGE.rglob("*.py"))[:16] + hash_files(TEMPLATES.rglob("*.*"))[:16]
