"""Tells why a build failed: an accident such as a full disk, a broken toolchain, or a fault of the source."""

import re
from collections.abc import Callable

from cutlass_backend.errors import BuildError, ChildError, CutlassBackendError, ToolchainError, log
from cutlass_backend.process import temporary_folder_error

Outcome = tuple[int, str]  # a compiler's status and its messages

# NVRTC's "mapped memory" is a temporary file, in which it precompiles a header.
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|unable to obtain mapped memory")
_CUT_SHORT = re.compile(r"out of memory|OUT_OF_MEMORY|died due to signal|Killed")
_UNKNOWN_ARCH = re.compile(r"invalid value for --gpu-architecture|Unsupported gpu architecture")
_ERROR = re.compile(r"\b(error|fatal)\s*(#\S+)?:", re.IGNORECASE)


def _first_error(outcome: Outcome) -> str:
    status, messages = outcome
    lines = messages.strip().splitlines()
    last_words = f"it stopped with status {status}" + "".join(f": {line}" for line in lines[-1:])
    return next(filter(_ERROR.search, lines), last_words)


def _accident(outcome: Outcome) -> CutlassBackendError | None:
    status, messages = outcome
    if no_room := _NO_ROOM.search(messages):
        return temporary_folder_error(no_room[0])
    if status < 0 or _CUT_SHORT.search(messages):
        last_line = messages.strip().splitlines()[-1:]
        return ChildError(": ".join([f"the compiler stopped with status {status}", *last_line]))
    return None


def explain(compiler: str, arch: int, outcome: Outcome, build_probe: Callable[[], Outcome]) -> CutlassBackendError:
    """The error for a failed build. `build_probe` builds a source that every working toolchain accepts."""
    log.debug("%s said:\n%s", compiler, outcome[1])
    if accident := _accident(outcome):
        return accident
    if _UNKNOWN_ARCH.search(outcome[1]):
        return ToolchainError(
            f"{compiler} does not know sm_{arch}; install a CUDA toolkit that does, or set cuda_home to one"
        )
    probe = build_probe()
    if probe[0]:
        return _accident(probe) or ToolchainError(
            f"{compiler} does not work ({_first_error(probe)}); reinstall it, or set cuda_home to another CUDA toolkit"
        )
    error = _first_error(outcome)
    return BuildError(error) if _ERROR.search(error) else ChildError(f"the compiler failed: {error}")
