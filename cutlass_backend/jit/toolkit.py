"""Finds NVRTC with CUDA's headers, which `lean` and `sm80` need, and nvcc, which only `collective` and programs need.

A toolkit is a folder: a system install, a conda environment, or the one that holds NVIDIA's wheels. All of a build's
headers come from one toolkit, as those of different releases do not fit together.
"""

import contextlib
import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import ToolchainError, cause_of

Version = tuple[int, ...]

OLDEST_NVRTC, OLDEST_NVCC = (12, 6), (12, 8)

_TARGET = "sbsa-linux" if platform.machine() == "aarch64" else "x86_64-linux"
# Where a toolkit keeps `include` and `lib`: at its top, under targets/ in conda, or in one of CUDA 12's wheels.
_PARTS = (".", f"targets/{_TARGET}", "cuda_runtime", "cuda_nvcc", "cuda_cccl", "cuda_nvrtc")
# One header each of the runtime, the compiler and libcu++, which are packaged apart.
_HEADERS = ("cuda.h", "crt/host_defines.h", "cuda/std/version")

_GET_NVRTC = "run `pip install 'cuda-toolkit[nvrtc,cudart,nvcc,cccl,crt]'`, or set CUDA_HOME to a CUDA toolkit"
_GET_NVCC = "set CUDA_HOME to a CUDA toolkit, such as NVIDIA's or conda-forge's cuda-nvcc"


@dataclass(frozen=True)
class Headers:
    folders: tuple[Path, ...]
    version: Version


@dataclass(frozen=True)
class Nvrtc:
    library: Path
    version: Version
    headers: Headers


@dataclass(frozen=True)
class Nvcc:
    program: Path
    version: Version
    headers: Headers
    libraries: tuple[Path, ...]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _folders(root: Path, *names: str) -> list[Path]:
    # Unlike Path's methods, os.path's take a folder that we may not enter for one that is not there.
    return [root / part / name for part in _PARTS for name in names if os.path.isdir(root / part / name)]


def _headers_in(root: Path) -> Headers:
    folders, found = _folders(root, "include", "include/cccl"), []
    for header in _HEADERS:
        if not (folder := next((each for each in folders if os.access(each / header, os.R_OK)), None)):
            raise ToolchainError(f"{root} lacks the header {header}")
        found.append(folder)
    if not (number := re.search(rb"#define CUDA_VERSION (\d+)", (found[0] / "cuda.h").read_bytes())):
        raise ToolchainError(f"{found[0]}/cuda.h does not define CUDA_VERSION")
    return Headers(tuple(dict.fromkeys(found)), (int(number[1]) // 1000, int(number[1]) % 1000 // 10))


@functools.cache
def _ask_nvcc(nvcc: Path) -> tuple[Path, Version]:
    """Its toolkit and its version. What is called nvcc may be a link or a script, but a dry run tells the truth."""
    try:
        text = subprocess.run(
            [nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, errors="replace", timeout=60
        ).stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{nvcc} does not run ({error})") from error
    here = re.search(r"_HERE_=(.*)", text)
    version = re.search(r"VER_MAJOR__=(\d+).*?VER_MINOR__=(\d+).*?VER_BUILD__=(\d+)", text)
    if not here or not version:
        raise ToolchainError(f"{nvcc} does not work" + "".join(f" ({line})" for line in text.splitlines()[-1:]))
    return Path(here[1].strip()).parent, tuple(map(int, version.groups()))


def _default_nvrtc() -> Path | None:
    """The one that torch has loaded, or else the first that NVIDIA's own search finds."""
    from cuda import pathfinder

    with contextlib.suppress(RuntimeError):  # there is none, or it does not load
        return Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "")
    return None


def _default_nvcc() -> str | None:
    from cuda import pathfinder

    program: str | None = pathfinder.find_nvidia_binary_utility("nvcc")
    return program


def _root_of(file: Path) -> Path:
    """The toolkit that has this file in a `bin` or a `lib`."""
    root = file.parent.parent
    return root.parent.parent if root.name == _TARGET else root.parent if root.name in _PARTS else root


def _homes(cuda_home: Path | None) -> Iterator[Path]:
    """Where to look, best first. It is lazy, as the last search may start a process."""
    if cuda_home:
        yield cuda_home.absolute()
        return
    if nvrtc := _default_nvrtc():
        yield _root_of(nvrtc)
    yield from (Path(os.environ[name]).absolute() for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    if nvcc := shutil.which("nvcc"):
        yield _root_of(Path(nvcc).absolute())
    if nvcc := _default_nvcc():
        yield _root_of(Path(nvcc))


def _nvrtc_in(home: Path) -> Nvrtc:
    try:
        headers = _headers_in(home)
    except ToolchainError:
        if not os.path.isfile(home / "bin/nvcc"):
            raise
        home = _ask_nvcc(home / "bin/nvcc")[0]  # this nvcc may stand for a toolkit that lies elsewhere
        headers = _headers_in(home)
    name = f"libnvrtc.so.{headers.version[0]}"
    own = next((each / name for each in _folders(home, "lib64", "lib") if os.path.isfile(each / name)), None)
    library = own or _default_nvrtc()  # torch depends on NVRTC, so there is one even where a toolkit has none
    if not library or not library.name.startswith(name):
        raise ToolchainError(f"{home} lacks NVRTC {headers.version[0]}")
    # Only the name of this second library has the minor version.
    names = [path.name for path in library.parent.glob(f"libnvrtc-builtins.so.{headers.version[0]}.*")]
    if not names:
        raise ToolchainError(f"{library} lacks its libnvrtc-builtins")
    version = max(tuple(map(int, re.findall(r"\d+", each)[:2])) for each in names)
    if version < OLDEST_NVRTC:
        raise ToolchainError(f"{library} is NVRTC {dotted(version)}")
    return Nvrtc(library, version, headers)


def _nvcc_in(home: Path) -> Nvcc:
    if not os.path.isfile(program := home / "bin/nvcc"):
        raise ToolchainError(f"{home} has no bin/nvcc")
    root, version = _ask_nvcc(program)
    if version < OLDEST_NVCC:
        raise ToolchainError(f"{program} is nvcc {dotted(version)}")
    return Nvcc(program, version, _headers_in(root), tuple(_folders(root, "lib64", "lib")))


def _not_found(what: str, faults: list[str], advice: str, cuda_home: Path | None) -> ToolchainError:
    why = f" ({'; '.join(dict.fromkeys(faults))})" if faults else ""
    advice = f"set cuda_home to a whole CUDA toolkit, or unset it and {advice}" if cuda_home else advice
    return ToolchainError(f"{what} was not found{why}; {advice}")


def find_nvrtc(cuda_home: Path | None) -> Nvrtc:
    """From the first toolkit that has all that NVRTC needs."""
    faults = []
    for home in _homes(cuda_home):
        try:
            return _nvrtc_in(home)
        except (ToolchainError, OSError) as error:
            faults.append(cause_of(error))
    raise _not_found(f"NVRTC {dotted(OLDEST_NVRTC)} or later with CUDA's headers", faults, _GET_NVRTC, cuda_home)


def find_nvcc(cuda_home: Path | None) -> Nvcc:
    """From the first toolkit that has all that nvcc needs. That need not be NVRTC's."""
    faults = []
    for home in _homes(cuda_home):
        try:
            return _nvcc_in(home)
        except (ToolchainError, OSError) as error:
            faults.append(cause_of(error))
    nvrtc = _default_nvrtc()
    if nvrtc and nvrtc.name.startswith("libnvrtc.so.12"):
        advice = f"{_GET_NVCC} (pip has no nvcc for CUDA 12)"
    else:
        advice = f"run `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]'`, or {_GET_NVCC}"
    raise _not_found(f"nvcc {dotted(OLDEST_NVCC)} or later", faults, advice, cuda_home)
