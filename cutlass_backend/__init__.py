"""A torch.compile backend that runs GEMMs and their epilogues as fused, autotuned CUTLASS kernels.

Importing it imports neither torch nor CUDA: the compile servers rely on that.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cutlass_backend import config
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.version import __version__

if TYPE_CHECKING:
    from cutlass_backend.direct import TunedKernel
    from cutlass_backend.reporting import Report

__all__ = ["CutlassBackendError", "__version__", "config", "disable", "enable", "report", "tune"]


def enable(**options: Any) -> None:
    """Makes our kernels compete in every stock `torch.compile(mode="max-autotune")`, with these options."""
    from cutlass_backend.inductor import backend

    backend.enable(**options)


def disable() -> None:
    """Undoes `enable`. Graphs that are already compiled keep their kernels."""
    from cutlass_backend.inductor import backend

    backend.disable()


def report(clear: bool = False) -> "Report":
    """Every GEMM seen: what was fused, who won and by how much, or why it was declined.

    With `clear`, the next report starts afresh.
    """
    from cutlass_backend import reporting

    return reporting.report(clear)


def tune(function: Callable[..., Any], *examples: Any, **options: Any) -> "TunedKernel":
    """One tuned kernel for a function of tensors that is one matmul and its epilogue, without torch.compile."""
    from cutlass_backend import direct

    return direct.tune(function, examples, config.current(**options))
