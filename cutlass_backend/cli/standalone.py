"""Turn a cached kernel into a source file and an executable that need neither Python nor torch."""

import argparse
import shutil
from pathlib import Path

from cutlass_backend import config
from cutlass_backend.cli import parsing
from cutlass_backend.errors import CacheError, OptionError
from cutlass_backend.jit.cache import Cache, Kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", help="its key or its name, or the start of either; see `cutlass-backend cache list`")
    parser.add_argument(
        "-o", "--output", type=parsing.path, default=Path(), metavar="DIR", help="default: the current folder"
    )


def run(arguments: argparse.Namespace) -> None:
    from cutlass_backend.autotune import standalone
    from cutlass_backend.autotune.task import Sample
    from cutlass_backend.jit.pool import Pool

    folder = arguments.output
    if not folder.is_dir() and (folder.exists() or folder.suffix == ".cu"):
        raise OptionError(f"-o takes a folder for the source and the executable, and {folder} is a file's name")
    options, wanted = config.current(), arguments.kernel.strip()
    cache = Cache(options.cache_dir)
    samples = {key: sample for key in cache.keys(Kind.KERNEL) if (sample := cache.load(Kind.KERNEL, key, Sample))}
    found = {key: s for key, s in samples.items() if s.spec.name == wanted}
    found = found or {key: s for key, s in samples.items() if key.startswith(wanted) or s.spec.name.startswith(wanted)}
    if not found:
        raise CacheError(f"no kernel in {cache.directory} matches {wanted!r}; `cutlass-backend cache list` shows them")
    if len({sample.spec for sample in found.values()}) > 1:
        choices = "".join(f"\n  {key[:12]}  {s.spec.name}  {s.spec.problem.epilogue}" for key, s in found.items())
        raise CacheError(f"several kernels match {wanted!r}; name one by its key:{choices}")

    with Pool(options) as pool:
        (program,) = standalone.generate([next(iter(found.values()))], pool)
    source = program.with_suffix(".cu")
    if (earlier := folder / source.name).exists() and earlier.read_bytes() != source.read_bytes():
        raise OptionError(f"{earlier} exists with other content, which may be your edits; move it, or give another -o")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Source:      {shutil.copy(source, folder)}")
    print(f"Executable:  {shutil.copy(program, folder)} [M N K [BATCH [SWIZZLE [ALONG_N [SPLITS]]]]]")
