"""The two ways in: `torch.compile(backend="cutlass")`, and `enable()`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from cutlass_backend import config, options
from cutlass_backend.autotune import head_start
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.errors import log
from cutlass_backend.inductor.compat import compiler, inductor, inductor_config, reset_cudagraph_trees
from cutlass_backend.inductor.graph_pass import FusionPass, GraphPass, run_passes, uuid_of
from cutlass_backend.inductor.settings import inductor_is_tuning

_HOOK = "post_grad_custom_post_pass"


def _as_passes(hook: Any) -> tuple[Callable[[Graph], None], ...]:
    """The user's passes in a value of the hook, which is one pass or, in newer torch, a list."""
    passes = hook if isinstance(hook, list | tuple) else [hook]
    return tuple(
        each
        for item in filter(None, passes)
        for each in (_as_passes(item.displaced) if isinstance(item, _Joined) else [item])
    )


@dataclass(frozen=True)
class _Joined(GraphPass):
    """What `enable` puts on the hook. It reads the process-wide options each time that a graph is compiled."""

    overrides: dict[str, Any]
    displaced: Any

    def _pass(self) -> FusionPass:
        return FusionPass(config.current(**self.overrides), _as_passes(self.displaced))

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        if inductor_is_tuning():
            self._pass()(graph, is_inference)
        else:
            log.debug('enable() joins mode="max-autotune" only, so this graph is left to Inductor')
            run_passes(_as_passes(self.displaced), graph, is_inference)

    def uuid(self) -> Any:
        """While it is idle, it must not share a key with the pass that does fuse."""
        return self._pass().uuid() if inductor_is_tuning() else uuid_of(_as_passes(self.displaced))


def enable(**overrides: Any) -> None:
    parsed = options.validate(overrides)
    disable()
    setattr(inductor_config, _HOOK, _Joined(parsed, getattr(inductor_config, _HOOK)))


def disable() -> None:
    if isinstance(hook := getattr(inductor_config, _HOOK), _Joined):
        setattr(inductor_config, _HOOK, hook.displaced)


def without_our_pass(patches: Mapping[str, Any]) -> dict[str, Any] | None:
    """Inductor's settings with only the user's own passes on the hook. None if our pass is not on it."""
    hook = patches.get(_HOOK, getattr(inductor_config, _HOOK))
    if not isinstance(hook, FusionPass | _Joined):
        return None
    passes = hook.previous if isinstance(hook, FusionPass) else _as_passes(hook)
    return {**patches, _HOOK: list(passes) if len(passes) > 1 else next(iter(passes), None)}


@functools.cache
def _inductor_names() -> frozenset[str]:
    return frozenset(inductor.list_options())


def split_options(mode: str | None, given: Mapping[str, Any]) -> tuple[options.Options, dict[str, Any]]:
    """Ours and Inductor's. Of the names that both have, only `max_autotune` goes to both."""
    theirs = dict(inductor.list_mode_options(mode)) if mode and mode != "default" else {}
    ours = {}
    for spelled, value in given.items():
        name = spelled.replace("-", "_")
        if name in options.FIELDS:
            ours[name] = value
        elif name in _inductor_names():
            theirs[name] = value
        else:
            raise options.unknown(spelled, [*options.FIELDS, *_inductor_names()])
    parsed = config.current(**ours)
    if parsed.max_autotune or "max_autotune" in ours:
        theirs["max_autotune"] = parsed.max_autotune
    return parsed, theirs


@functools.cache
def _head_start(ours: options.Options, device: int) -> None:
    """Once, or a model with no GEMM to tune would start helpers for each of its graphs."""
    head_start.take(ours, Gpu(device))


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    ours, theirs = split_options(mode, options or {})
    for index in {x.device.index for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda}:
        _head_start(ours, index)
    theirs[_HOOK] = FusionPass(ours, _as_passes(theirs.get(_HOOK, getattr(inductor_config, _HOOK))))
    return compiler.compile_fx(module, example_inputs, config_patches=theirs)


backend.reset = reset_cudagraph_trees  # type: ignore[attr-defined]  # torch._dynamo.reset() calls it
