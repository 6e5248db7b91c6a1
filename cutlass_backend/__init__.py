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
    from cutlass_backend.inductor.framework_pass import FrameworkPass
    from cutlass_backend.reporting import Report

__all__ = [
    "CutlassBackendError",
    "__version__",
    "aoti_configs",
    "config",
    "disable",
    "enable",
    "inductor_pass",
    "report",
    "tune",
]


def enable(*, every_mode: bool = False, **options: Any) -> None:
    """Makes our kernels compete in every stock `torch.compile(mode="max-autotune")`, with these options.

    With `every_mode`, they compete in every compilation of Inductor's, such as those of Trainer and accelerate.
    """
    from cutlass_backend.inductor import joining

    joining.enable(every_mode, options)


def disable() -> None:
    """Undoes `enable`. Graphs that are already compiled keep their kernels."""
    from cutlass_backend.inductor import joining

    joining.disable()


def inductor_pass(**options: Any) -> "FrameworkPass":
    """A value for Inductor's `post_grad_custom_post_pass`, for a framework such as vLLM that calls Inductor itself.

    It acts in every mode, keeps the options that hold now, and can be pickled and copied.
    """
    from cutlass_backend.inductor.framework_pass import FrameworkPass

    return FrameworkPass(config.current(**options))


def aoti_configs(**options: Any) -> dict[str, Any]:
    """The `inductor_configs` with which `aoti_compile_and_package` puts our kernels into its package.

    It takes the same options as `backend="cutlass"`, Inductor's own included.
    """
    from cutlass_backend.inductor import backend

    return backend.inductor_settings(*backend.split_options(None, options))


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
