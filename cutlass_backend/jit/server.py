"""The compile server: a helper process that runs NVRTC or nvcc, so that their crashes are not the user's.

It imports no torch, and stays alive between builds because NVRTC's precompiled header lasts as long as its process.
"""

import ctypes
import functools
import subprocess
from pathlib import Path
from typing import Any

from cutlass_backend.process import serve

OUTPUT = "output"


@functools.cache
def _load_nvrtc(path: str) -> ctypes.CDLL:
    for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):  # NVRTC opens it by name alone
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(path)


def _nvrtc(library: str, source: str, flags: list[str]) -> tuple[int, str]:
    nvrtc, program = _load_nvrtc(library), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags)))
    if status == 0:
        Path(OUTPUT).write_bytes(fetch("CUBIN"))
    messages = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status and "--gpu-architecture" in messages:
        arch = next(flag for flag in flags if flag.startswith("-arch=")).removeprefix("-arch=")
        messages = (
            f"{Path(library).name} does not know {arch}; install a CUDA toolkit that does, or set cuda_home to one"
        )
    return status, messages


def _run(command: list[str]) -> tuple[int, str]:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    return done.returncode, done.stdout


def _nvcc(launcher: list[str], command: list[str], name: str, source: str) -> tuple[int, str]:
    Path(name).write_text(source)
    if not launcher:
        return _run([*command, name, "-o", OUTPUT])
    # Compiler caches pass over a command that also links, or that has the linker's flags.
    compiling = [
        flag for flag in command if not flag.startswith(("-shared", "-Xlinker", "-cudart", "-cudadevrt", "-L", "-ldl"))
    ]
    # It may start a daemon, which must not inherit a temporary folder that goes away with this process.
    lasting = ["env", f"TMPDIR={Path.cwd().parent}"]
    status, messages = _run([*lasting, *launcher, *compiling, "-c", name, "-o", "object.o"])
    return (status, messages) if status else _run([*command, "object.o", "-o", OUTPUT])


def _handle(request: dict[str, Any]) -> tuple[int, str]:
    """Leaves the binary in OUTPUT, and answers with the compiler's status and messages."""
    return _nvrtc(**request) if "library" in request else _nvcc(**request)


if __name__ == "__main__":
    serve(lambda: _handle)
