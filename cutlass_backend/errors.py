"""The errors that the package raises, and its one way to warn."""

import logging

log = logging.getLogger("cutlass_backend")
_warned: set[str] = set()


class CutlassBackendError(Exception):
    """The base of all our errors."""


class OptionError(CutlassBackendError, ValueError):
    """An option has an unknown name or a bad value."""


class UnsupportedError(CutlassBackendError):
    """We have no kernel for this GEMM. The message is the reason that reports show."""


class ToolchainError(CutlassBackendError):
    """A compiler, a library or headers are missing or do not work."""


class BuildError(CutlassBackendError):
    """A compiler that can build an empty kernel rejected this one's source."""


class CacheError(CutlassBackendError):
    """The cache cannot be read or written, or an archive of it cannot be read."""


class TemporaryFolderError(CutlassBackendError):
    """The temporary folder is full, or cannot be written."""


class FormatError(CutlassBackendError):
    """Stored data does not have the form that this version writes."""


class ChildError(CutlassBackendError):
    """A helper process crashed, ran out of time, or failed for a reason that may pass."""


class LaunchError(CutlassBackendError):
    """A kernel could not be loaded or launched, or was called with tensors that do not fit it."""


class FrozenError(CutlassBackendError):
    """With frozen="strict", a GEMM has no stored decision, or that decision's kernel is missing."""


def cause_of(error: BaseException) -> str:
    """One line about a foreign error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def warn_once(message: str, topic: str | None = None) -> None:
    """Of the messages that share a `topic`, only the first is shown."""
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        log.warning("cutlass_backend: %s", message)
