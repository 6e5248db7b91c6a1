"""`torch.compile(backend="cutlass")`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from cutlass_backend import config, options
from cutlass_backend.inductor.compat import compiler, inductor, inductor_config, reset_cudagraph_trees
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.inductor.hook import HOOK, JOINT_HOOK, passes_on, value_for
from cutlass_backend.inductor.joining import start_helpers, users_passes
from cutlass_backend.inductor.joint_pass import users_joint_passes, with_joint_pass


def without_our_pass(patches: Mapping[str, Any]) -> dict[str, Any] | None:
    """Inductor's settings with only the user's own passes on the hook. None if our pass is not on it."""
    hook = patches.get(HOOK, getattr(inductor_config, HOOK))
    passes = users_passes(hook)
    if passes == passes_on(hook):
        return None
    return {**patches, HOOK: value_for(passes), JOINT_HOOK: value_for(users_joint_passes(patches))}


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


def inductor_settings(ours: options.Options, theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings, with our passes after the user's own."""
    fusion_pass = FusionPass(ours, users_passes(theirs.get(HOOK, getattr(inductor_config, HOOK))))
    return with_joint_pass({**theirs, HOOK: fusion_pass}, ours)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    ours, theirs = split_options(mode, options or {})
    start_helpers(ours, example_inputs)
    return compiler.compile_fx(module, example_inputs, config_patches=inductor_settings(ours, theirs))


backend.reset = reset_cudagraph_trees  # type: ignore[attr-defined]  # torch._dynamo.reset() calls it
