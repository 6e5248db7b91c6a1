"""The private names of torch that we use, apart from the compiler's, which are in `inductor/compat.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.compiler._cache import CacheArtifactManager
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = ["counters", "is_traceable_wrapper_subclass", "unset_fake_temporarily"]

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm

# Keeps the current stream busy for a number of clock cycles.
spin: Callable[[int], None] = torch.cuda._sleep

# How many SMs torch has been told to leave free, for communication say, or None. It can change between two calls.
sm_carveout: Callable[[], int | None] = torch._C._get_sm_carveout_experimental


def raw_stream_getter() -> Callable[[int], int]:
    """A function from a device's index to its current stream's handle. Only CUDA builds of torch have it."""
    return torch._C._cuda_getCurrentRawStream


def inductor_folder() -> Path:
    return Path(cache_dir())


def record_file_artifact(name: str, content: Any) -> None:
    """`save_cache_artifacts()` will hold `content`. Loading writes it as JSON to `inductor_folder() / name`."""
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact  # the tuning process can do without it

    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), name, content)
