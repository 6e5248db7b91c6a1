"""Tells a user's Python script from other files, and runs it."""

import contextlib
import os
import re
import runpy
import sys
import traceback
import zipfile
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = (".py", ".pyw", ".pyc")


def is_script(path: Path) -> bool:
    """A file counts by its suffix or its `#!` line, or with no suffix, by an import. A package needs a `__main__`."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():
        return (path / "__main__.py").is_file()
    if zipfile.is_zipfile(path):
        return zipfile.Path(path, "__main__.py").exists()
    with open(path, "rb") as file:
        start = file.read(2**16)
    if start.startswith(b"#!"):
        return b"python" in start.splitlines()[0]
    return not path.suffix and bool(re.search(rb"^(from [\w.]+ )?import [\w(*]", start, re.MULTILINE))


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps standard output clear of what a script prints, and of what the programs that it starts print."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def run(path: Path, arguments: list[str]) -> int:
    """As `python path arguments...` would, and returns its exit status."""
    path.stat()  # a missing script is our error, and gets no traceback
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except Exception:
        traceback.print_exc()
        return 1
    return 0
