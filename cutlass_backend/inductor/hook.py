"""The settings of Inductor's that hold our passes, and a way to learn whether Inductor got to the fusion pass."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch.fx import Graph

HOOK = "post_grad_custom_post_pass"
JOINT_HOOK = "joint_custom_pre_pass"

Passes = tuple[Callable[[Graph], None], ...]

# A pass of ours sets this when it is run or asked for its key, even from inside another's pass.
reached = ContextVar("reached", default=False)


def passes_on(hook: Any) -> Passes:
    """A value of the hook is None, one pass or, in newer torch, a list."""
    return tuple(filter(None, hook if isinstance(hook, list | tuple) else [hook]))


def value_for(passes: Sequence[Callable[[Graph], None]]) -> Any:
    """The inverse of `passes_on`."""
    return list(passes) if len(passes) > 1 else next(iter(passes), None)
