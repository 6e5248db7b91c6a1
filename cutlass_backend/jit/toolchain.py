"""Finds the CUDA compilers and CUTLASS's headers."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import ToolchainError
from cutlass_backend.options import Options
from cutlass_backend.version import hash_files

_INSTALL_NVCC = "run `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]'`, or set CUDA_HOME to a CUDA toolkit"


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    nvrtc: Path
    includes: tuple[Path, ...]  # CUTLASS's, then CUDA's
    libraries: Path
    cuda_version: str
    nvrtc_version: str
    cutlass_hash: str  # a checkout may have been edited

    @property
    def identity(self) -> tuple[str, ...]:
        """Equal on machines that would build the same binaries."""
        return (self.cuda_version, self.nvrtc_version, self.cutlass_hash)


def _package_dirs(name: str) -> list[Path]:
    """Where a package lies, found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_nvcc(cuda_home: Path | None) -> Path:
    """The option's toolkit, else pip's (which matches torch), else CUDA_HOME's, else the one on PATH."""
    if cuda_home:
        places = [cuda_home / "bin/nvcc"]
    else:
        places = [nvcc for folder in _package_dirs("nvidia") for nvcc in sorted(folder.glob("cu*/bin/nvcc"))[::-1]]
        places += [Path(os.environ[name], "bin/nvcc") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
        places += map(Path, filter(None, [shutil.which("nvcc")]))
    for nvcc in places:
        if nvcc.is_file():
            return nvcc
    where = f"cuda_home={cuda_home} has no bin/nvcc" if cuda_home else "nvcc was not found"
    raise ToolchainError(f"{where}; {_INSTALL_NVCC}")


def find_cutlass(cutlass_dir: Path | None) -> Path:
    """The include folder of the option's checkout, or else of the nvidia-cutlass wheel."""
    roots = [cutlass_dir] if cutlass_dir else [folder / "source" for folder in _package_dirs("cutlass_library")]
    for root in roots:
        if (root / "include/cutlass/version.h").is_file():
            return root / "include"
    where = f"cutlass_dir={cutlass_dir} has no include/cutlass" if cutlass_dir else "CUTLASS was not found"
    raise ToolchainError(f"{where}; run `pip install nvidia-cutlass`, or set cutlass_dir to a CUTLASS checkout")


def cutlass_version(headers: Path) -> str:
    text = (headers / "cutlass/version.h").read_text()
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text))


def check_present(options: Options) -> None:
    """Raises ToolchainError if a part is missing. Unlike `find`, it runs nothing and takes no time."""
    find_nvcc(options.cuda_home)
    find_cutlass(options.cutlass_dir)
    if not shutil.which(os.environ.get("NVCC_CCBIN", "g++")):
        raise ToolchainError("nvcc needs a C++ compiler, and g++ was not found; install it (`apt install g++`)")
    if options.compiler_launcher and not shutil.which(options.compiler_launcher[0]):
        raise ToolchainError(f"{options.compiler_launcher[0]} was not found; install it, or unset compiler_launcher")


def find(options: Options) -> Toolchain:
    check_present(options)
    return _inspect(find_nvcc(options.cuda_home), find_cutlass(options.cutlass_dir))


@functools.cache
def _inspect(nvcc: Path, cutlass: Path) -> Toolchain:
    # The nvcc that we found may be a link or a script. A dry run says where its toolkit really is.
    try:
        dry_run = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True, timeout=60).stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{nvcc} does not run ({error}); {_INSTALL_NVCC}") from error
    here = re.search(r"_HERE_=(.*)", dry_run)
    version = re.search(r"VER_MAJOR__=(\d+).*?VER_MINOR__=(\d+).*?VER_BUILD__=(\d+)", dry_run)
    if not here or not version or (int(version[1]), int(version[2])) < (12, 8):
        raise ToolchainError(f"{nvcc} is not a working nvcc of CUDA 12.8 or later; {_INSTALL_NVCC}")
    root = Path(here[1].strip()).parent
    libraries = root / "lib64" if (root / "lib64").is_dir() else root / "lib"

    # torch depends on NVRTC's wheel, so that one is there even when a toolkit lacks it.
    wheels = [lib for folder in _package_dirs("nvidia") for lib in folder.glob("cu*/lib")]
    found = [path for folder in [libraries, *wheels] if (path := folder / f"libnvrtc.so.{version[1]}").is_file()]
    if not found:
        raise ToolchainError(f"NVRTC {version[1]} was not found; run `pip install 'cuda-toolkit[nvrtc]'`")
    builtins = sorted(found[0].parent.glob("libnvrtc-builtins.so.*.*"))

    return Toolchain(
        nvcc=nvcc,
        nvrtc=found[0],
        includes=(cutlass, root / "include", root / "include/cccl"),
        libraries=libraries,
        cuda_version=".".join(version.groups()),
        nvrtc_version=".".join(builtins[0].name.split(".")[2:4]) if builtins else version[1],
        cutlass_hash=hash_files(path for path in cutlass.rglob("*") if path.is_file()),
    )
