"""All that a build needs: the CUDA compilers, a C++ compiler, and CUTLASS's headers."""

import functools
import importlib.util
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import toolkit
from cutlass_backend.options import Options
from cutlass_backend.version import hash_files


@dataclass(frozen=True)
class Toolchain:
    nvrtc: toolkit.Nvrtc
    cxx: Path
    cutlass: Path  # its include folder
    cutlass_hash: str  # a checkout may have been edited
    cuda_home: Path | None

    @functools.cached_property
    def nvcc(self) -> toolkit.Nvcc:
        """Raises ToolchainError if there is none. Most builds do without."""
        return toolkit.find_nvcc(self.cuda_home)


def _package_dirs(name: str) -> list[Path]:
    """Where a package lies, found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_cutlass(cutlass_dir: Path | None) -> Path:
    """The include folder of the option's checkout, or else of the nvidia-cutlass wheel."""
    roots = [cutlass_dir] if cutlass_dir else [folder / "source" for folder in _package_dirs("cutlass_library")]
    for root in roots:
        if os.path.isfile(root / "include/cutlass/version.h"):
            return root.absolute() / "include"
    where = f"cutlass_dir={cutlass_dir} has no include/cutlass" if cutlass_dir else "CUTLASS was not found"
    raise ToolchainError(f"{where}; run `pip install nvidia-cutlass`, or set cutlass_dir to a CUTLASS checkout")


def cutlass_version(headers: Path) -> str:
    text = (headers / "cutlass/version.h").read_text()
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text))


def _find_cxx() -> Path:
    """The one that nvcc uses."""
    name = os.environ.get("NVCC_CCBIN") or "g++"
    if not (program := shutil.which(name)):
        raise ToolchainError(f"the C++ compiler {name} was not found; install it (`apt install g++`)")
    return Path(program).absolute()


def check_present(options: Options) -> None:
    """Raises ToolchainError if a part is missing. It is quicker than `find`, as every warm start calls it."""
    if options.cuda_home or not shutil.which("nvcc"):  # to learn more about an nvcc on PATH, we would have to run it
        toolkit.find_nvrtc(options.cuda_home)
    find_cutlass(options.cutlass_dir)
    _find_cxx()
    if options.compiler_launcher and not shutil.which(options.compiler_launcher[0]):
        raise ToolchainError(f"{options.compiler_launcher[0]} was not found; install it, or unset compiler_launcher")


@functools.cache
def _hash_headers(folder: Path) -> str:
    try:
        return hash_files(path for path in folder.rglob("*") if path.is_file())
    except OSError as error:
        raise ToolchainError(f"CUTLASS's headers cannot be read ({error}); reinstall them") from error


def find(options: Options) -> Toolchain:
    check_present(options)
    nvrtc, cutlass = toolkit.find_nvrtc(options.cuda_home), find_cutlass(options.cutlass_dir)
    return Toolchain(nvrtc, _find_cxx(), cutlass, _hash_headers(cutlass), options.cuda_home)
