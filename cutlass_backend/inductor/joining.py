"""`enable()`: joins the compilations that were asked of Inductor, and not of our backend.

Our pass goes on Inductor's hook. That is not enough: newer torch keeps its settings for each thread, and a pass that
has been displaced cannot say so. So we also wrap `compile_fx`, through which every compilation passes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from cutlass_backend import config, options
from cutlass_backend.autotune import head_start
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.errors import OptionError, warn_once
from cutlass_backend.inductor.compat import compiler, inductor_config
from cutlass_backend.inductor.graph_pass import FusionPass, GraphPass, run_passes, uuid_of
from cutlass_backend.inductor.hook import HOOK, Passes, passes_on, reached
from cutlass_backend.inductor.joint_pass import with_joint_pass
from cutlass_backend.inductor.settings import inductor_is_tuning


@dataclass(frozen=True)
class _Request:
    """The arguments of `enable`."""

    every_mode: bool
    overrides: dict[str, Any] = field(default_factory=dict)

    def applies(self) -> bool:
        return self.every_mode or _by_command or inductor_is_tuning()


_enabled: _Request | None = None
_by_command = False  # the script runs under `cutlass-backend run` or `explain --every-mode`
_started: set[tuple[options.Options, int]] = set()  # with the index of a device
_compiling = ContextVar("compiling", default=False)


def _request() -> _Request | None:
    return _Request(True, _enabled.overrides if _enabled else {}) if _by_command else _enabled


@dataclass(frozen=True)
class Joined(GraphPass):
    """What `enable` puts on the hook. It reads the process-wide options each time that a graph is compiled."""

    displaced: Any
    request: _Request | None = None  # without one, it follows the latest `enable` or `disable`

    def fusion_pass(self) -> FusionPass | None:
        """None while it is idle, and if the user has put our pass on the hook already."""
        request, passes = self.request or _request(), passes_on(self.displaced)
        if not request or not request.applies() or any(isinstance(each, FusionPass) for each in passes):
            return None
        return FusionPass(config.current(**request.overrides), passes)

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        reached.set(True)
        ours = self.fusion_pass()
        run_passes([ours] if ours else passes_on(self.displaced), graph, is_inference)

    def uuid(self) -> Any:
        """While it is idle, it must not share a key with the pass that does fuse."""
        reached.set(True)
        ours = self.fusion_pass()
        return ours.uuid() if ours else uuid_of(passes_on(self.displaced))


def users_passes(hook: Any) -> Passes:
    """The passes in a value of the hook, without any of ours."""
    found: Passes = ()
    for each in passes_on(hook):
        if isinstance(each, Joined | FusionPass):
            found += users_passes(each.displaced if isinstance(each, Joined) else each.previous)
        else:
            found += (each,)
    return found


def start_helpers(ours: options.Options, example_inputs: Sequence[Any]) -> None:
    """Once for each device, or a model with no GEMM to tune would start helpers for each of its graphs."""
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda]
    weights = sum(isinstance(x, torch.nn.Parameter) and x.dim() > 1 for x in tensors)
    for index in {x.device.index for x in tensors if (ours, x.device.index) not in _started}:
        _started.add((ours, index))
        head_start.take(ours, Gpu(index), gemms=max(weights, 1))


def _with_our_pass(patches: dict[str, Any], request: _Request) -> dict[str, Any]:
    """Inductor applies a compilation's patches again for its backward graph, on whichever thread compiles that."""
    hook = patches.get(HOOK, getattr(inductor_config, HOOK))
    if isinstance(hook, Joined):
        return patches | {HOOK: replace(hook, request=request)}
    if HOOK not in patches and (not hook or (_by_command and users_passes(hook) == passes_on(hook))):
        return patches | {HOOK: Joined(hook, request)}
    return patches


def _say_if_left_out(hook: Any, request: _Request) -> None:
    passes = passes_on(hook.displaced if isinstance(hook, Joined) else hook)
    if not hook or any(isinstance(each, FusionPass) for each in passes):
        return
    if not request.applies():
        warn_once(
            'enable() joins mode="max-autotune" only, so a graph was left to Inductor. '
            "enable(every_mode=True) joins every mode"
        )
    elif not reached.get() and not isinstance(hook, Joined):
        names = ", ".join(getattr(each, "__name__", type(each).__name__) for each in passes)
        warn_once(
            f"{names} has displaced our pass from Inductor's {HOOK}, so a graph was left to Inductor. "
            "Call enable() after that pass is set, or give cutlass_backend.inductor_pass() to the code that sets it"
        )


def _compile(
    compile_fx: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], *rest: Any, **keywords: Any
) -> Any:
    # `compile_fx` applies its patches and calls itself again, with all further arguments given by name.
    if not (request := _request()) or rest or _compiling.get():
        return compile_fx(module, inputs, *rest, **keywords)
    patches = _with_our_pass(dict(keywords.get("config_patches") or {}), request)
    with inductor_config.patch(patches):
        hook = getattr(inductor_config, HOOK)
        if isinstance(hook, Joined) and (ours := hook.fusion_pass()):
            start_helpers(ours.options, inputs)
            patches = with_joint_pass(patches, ours.options)
    reached.set(False)
    token = _compiling.set(True)
    try:
        compiled = compile_fx(module, inputs, **keywords | {"config_patches": patches})
    finally:
        _compiling.reset(token)
    with inductor_config.patch(patches):
        _say_if_left_out(hook, request)
    return compiled


def _update_wrapper() -> None:
    """Wraps `compile_fx` while there is a request. If other code has wrapped it since, ours stays and does nothing."""
    current = compiler.compile_fx
    if isinstance(current, functools.partial) and current.func is _compile:
        current = current.args[0]
    compiler.compile_fx = functools.wraps(current)(functools.partial(_compile, current)) if _request() else current


def enable(every_mode: bool, overrides: dict[str, Any]) -> None:
    global _enabled
    if not isinstance(every_mode, bool):
        raise OptionError(f"every_mode={every_mode!r}: expected True or False")
    _enabled = _Request(every_mode, options.validate(overrides))
    hook = getattr(inductor_config, HOOK)
    if not any(isinstance(each, Joined) for each in passes_on(hook)):
        setattr(inductor_config, HOOK, Joined(hook))
    _update_wrapper()


def disable() -> None:
    global _enabled
    _enabled = None
    if isinstance(hook := getattr(inductor_config, HOOK), Joined):
        setattr(inductor_config, HOOK, hook.displaced)
    _update_wrapper()


def set_by_command(on: bool) -> None:
    """Joins every mode for a script that cannot be edited. So it also keeps any pass that the script sets later."""
    global _by_command
    _by_command = on
    _update_wrapper()


@contextlib.contextmanager
def by_command() -> Iterator[None]:
    set_by_command(True)
    try:
        yield
    finally:
        set_by_command(False)
