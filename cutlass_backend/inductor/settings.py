"""The settings of torch and of Inductor that limit what we may do."""

from dataclasses import dataclass, replace

import torch

from cutlass_backend.compat import sm_carveout
from cutlass_backend.inductor.compat import batch_invariant, inductor_config
from cutlass_backend.options import Options


def inductor_is_tuning() -> bool:
    return bool(inductor_config.max_autotune or inductor_config.max_autotune_gemm)


@dataclass(frozen=True)
class TorchSettings:
    """All of it goes into the pass's cache key, because Inductor's own key leaves some of it out."""

    deterministic: bool  # no timing may decide what bits a result has
    batch_invariant: bool  # a row's bits may not depend on the number of rows
    unsplit_types: tuple[str, ...]  # operands for which K may not be split
    sm_carveout: int | None

    @staticmethod
    def current() -> "TorchSettings":
        invariant = batch_invariant()
        matmul = torch.backends.cuda.matmul
        may_split = {
            str(torch.bfloat16): matmul.allow_bf16_reduced_precision_reduction_split_k,
            str(torch.float16): matmul.allow_fp16_reduced_precision_reduction_split_k,
        }
        return TorchSettings(
            deterministic=invariant or inductor_config.deterministic or torch.are_deterministic_algorithms_enabled(),
            batch_invariant=invariant,
            unsplit_types=tuple(name for name, allowed in may_split.items() if not allowed),
            sm_carveout=sm_carveout(),
        )


def options_in_effect(options: Options, operands: torch.dtype | None = None) -> Options:
    """The options as torch's settings change them, for a whole graph or for GEMMs with such operands."""
    settings = TorchSettings.current()
    options = replace(options, max_autotune=options.max_autotune or inductor_is_tuning())
    if not settings.deterministic and str(operands) not in settings.unsplit_types:
        return options
    # cuBLASLt goes too, because many of its algorithms split K.
    others = tuple(name for name in options.contenders if name != "cublaslt")
    return replace(options, split_k=False, contenders=others or options.contenders)
