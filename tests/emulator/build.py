"""Builds the machine and the kernels with g++, each once for a process."""

import ctypes
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.codegen import render
from cutlass_backend.jit import toolkit
from cutlass_backend.kernels.spec import KernelSpec
from tests.emulator.errors import EmulationError
from tests.emulator.source import translate

_HERE = Path(__file__).parent

_FLAGS = [
    *("-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-w", "-fno-strict-aliasing", "-fwrapv", "-fno-exceptions"),
    "-fno-omit-frame-pointer",  # to say where a fault is
    "-U_FORTIFY_SOURCE",  # whose longjmp refuses to change stacks
]
_MACHINE_FLAGS = ["-O2", "-march=native", "-fno-semantic-interposition", "-Wl,--wrap=dlopen", "-ldl"]
_KERNEL_FLAGS = [
    *("-Og", "-fno-gnu-unique"),
    *("-gdwarf-4", "-g1"),  # with version 5, addr2line can name the wrong file
    # The sanitizers' own libraries are not linked. The machine has the functions that their checks call.
    *("-nodefaultlibs", "-lm", "-lc", "-lgcc"),
    "-fsanitize=kernel-address,integer-divide-by-zero",
    *(f"--param=asan-{name}=0" for name in ("instrumentation-with-call-threshold", "stack", "globals")),
]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="emulator")


def _compile(source: str, *arguments: str | Path) -> Path:
    """The library, with its source beside it."""
    library = Path(tempfile.mkdtemp(dir=_folder().name)) / "library.so"
    library.with_suffix(".cpp").write_text(source)
    command = ["g++", library.with_suffix(".cpp"), "-o", library, *_FLAGS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise EmulationError(f"g++ failed:\n{done.stderr[:6000]}")
    return library


@functools.cache
def _machine_path() -> Path:
    source = "".join(f'#include "{path}"\n' for path in sorted(_HERE.glob("machine/*.cpp"))) + render.render_launcher()
    folders = [render.INCLUDE, *toolkit.find_nvrtc(None).headers.folders]
    return _compile(source, *_MACHINE_FLAGS, *(f"-I{folder}" for folder in folders))


@functools.cache
def machine() -> ctypes.CDLL:
    """The real launcher, linked to the emulated driver."""
    library = ctypes.CDLL(str(_machine_path()))
    library.cutlass_backend_open.restype = library.cutlass_backend_launch.restype = ctypes.c_char_p
    library.cutlass_backend_workspace_bytes.restype = ctypes.c_longlong
    return library


@dataclass(frozen=True)
class Kernel:
    path: Path
    handle: ctypes.c_void_p

    def explain(self, fault: str) -> str:
        """The machine's message, with lines of source in place of the addresses of calls."""
        lines = self.path.with_suffix(".cpp").read_text().splitlines()

        @functools.cache
        def calls(offset: str) -> str:
            command = ["addr2line", "--inlines", "-e", self.path, hex(int(offset))]
            places = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            return "".join(f"\n    {lines[int(n) - 1].strip()}" for n in re.findall(r"library\.cpp:(\d+)", places))

        return re.sub(r" @(\d+)", lambda match: calls(match[1]), fault)


@functools.cache
def kernel(spec: KernelSpec, edit: tuple[str, str] | None) -> Kernel:
    source = render.flatten(render.render(spec))
    if edit:
        if (count := source.count(edit[0])) != 1:
            raise ValueError(f"the source has `{edit[0]}` {count} times, and not once")
        source = source.replace(*edit)
    path = _compile(translate(source), "-include", _HERE / "device/arch.h", _machine_path(), *_KERNEL_FLAGS)
    handle = ctypes.c_void_p()
    if problem := machine().cutlass_backend_open(bytes(path), spec.name.encode(), 0, ctypes.byref(handle)):
        raise EmulationError(f"{spec.name} could not be loaded: {problem.decode()}")
    return Kernel(path, handle)
