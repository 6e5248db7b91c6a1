"""The compile server: a helper process that runs the compilers, so that their crashes are not the user's.

`python -m cutlass_backend.jit.server NVRTC_LIBRARY PARENT`. It imports no torch, and stays alive between builds
because NVRTC's precompiled header lasts as long as its process.
"""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

from cutlass_backend.process import serve

OUTPUT = "output"


@functools.cache
def _bindings() -> Any:
    """They use the NVRTC that is already loaded, which is how they get the one that we chose."""
    library = Path(sys.argv[1])
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC opens it by name alone
        ctypes.CDLL(str(builtins))
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    from cuda.bindings import nvrtc

    return nvrtc


def _nvrtc(source: str, flags: list[str]) -> tuple[int, str]:
    nvrtc = _bindings()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            (status,) = nvrtc.nvrtcGetCUBIN(program, cubin)
            Path(OUTPUT).write_bytes(cubin)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return int(status), log.rstrip(b"\0").decode(errors="replace") or status.name


def _run(command: list[str]) -> tuple[int, str]:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    return done.returncode, done.stdout


def _command(launcher: list[str], command: list[str], link: list[str], name: str, source: str) -> tuple[int, str]:
    Path(name).write_text(source)
    if not launcher:
        return _run([*command, name, *link, "-o", OUTPUT])
    # It may start a daemon, which must not inherit a temporary folder that goes away with this process.
    durable = ["env", f"TMPDIR={Path.cwd().parent}"]
    # Compiler caches pass over a command that also links.
    status, messages = _run([*durable, *launcher, *command, "-c", name, "-o", "object.o"])
    return (status, messages) if status else _run([*command, "object.o", *link, "-o", OUTPUT])


def _handle(request: dict[str, Any]) -> tuple[int, str]:
    """Leaves the binary in OUTPUT, and answers with the compiler's status and messages."""
    try:
        Path(OUTPUT).unlink(missing_ok=True)
        status, messages = _command(**request) if "command" in request else _nvrtc(**request)
    except (OSError, ImportError, RuntimeError) as error:  # the disk is full, or the compiler does not load
        return 1, str(error)
    return (status, messages) if status or Path(OUTPUT).exists() else (1, "it wrote no output")


if __name__ == "__main__":
    serve(lambda: _handle)
