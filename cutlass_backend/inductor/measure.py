"""`explain --measure`: keeps each graph that a script compiles with our pass, beside Inductor's own version of it.

Inductor's version is compiled straight after ours, because only then are the settings and the symbolic sizes the same.
It never runs before the script has ended.
"""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from cutlass_backend import reporting
from cutlass_backend.errors import UnsupportedError, cause_of, log
from cutlass_backend.inductor import backend
from cutlass_backend.inductor.compat import CompileContext, TracingContext, compiler, inductor_config, is_fake
from cutlass_backend.measuring.replay import Call, Compiled
from cutlass_backend.report_data import Measurement, Timing
from cutlass_backend.reporting import Report

_TORCH = str(Path(torch.__file__).parent)


@dataclass
class _Watched:
    """One graph of Dynamo's."""

    place: str
    ours: Compiled
    reports: list[Report]  # of its forward graph, and of its backward once that is compiled
    inductor: Compiled | None = None
    call: Call | None = None
    calls: int = 0
    reason: str | None = None  # why it cannot be measured

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure in the block becomes the reason, and never reaches the script."""
        try:
            yield
        except UnsupportedError as error:
            self.reason = str(error)
        except Exception as error:
            log.debug("%s is not measured", self.place, exc_info=True)
            self.reason = f"{what} failed: {cause_of(error)}"

    def note_call(self, arguments: Sequence[Any]) -> None:
        self.calls += 1
        if self.call or self.reason:
            return
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if any(map(is_fake, tensors)) or (any(x.is_cuda for x in tensors) and torch.cuda.is_current_stream_capturing()):
            return
        if data := [x for x in tensors if not isinstance(x, torch.nn.Parameter) and x.dim()]:
            self.place += f" on {'x'.join(map(str, data[0].shape))}"
        with self.attempt("copying its inputs"):
            self.call = Call(arguments)

    def time(self) -> Timing | None:
        if self.call and self.inductor:
            with self.attempt("running it again"):
                gc.collect()  # frees the tensors of the script, and those of the graph that was timed before
                return self.call.time(self.ours, self.inductor)
        self.reason = self.reason or "the script never ran it, or only while capturing a CUDA graph"
        return None


def _function_being_compiled() -> str:
    """Such as `forward (model.py:12)`. The user's own code is preferred to torch's wrappers around it."""
    traced = TracingContext.get_traced_code() or []
    codes = [code for code in traced if not code.co_filename.startswith(_TORCH)] or traced
    return f"{codes[0].co_name} ({Path(codes[0].co_filename).name}:{codes[0].co_firstlineno})" if codes else "graph"


def _duplicate(module: GraphModule) -> GraphModule:
    """Compiling changes a graph. The copy keeps Dynamo's attributes, from which CUDA graphs learn the fixed inputs."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    twin.meta.update(module.meta)
    for old, new in [(module, twin), *zip(module.graph.nodes, twin.graph.nodes, strict=True)]:
        vars(new).update({name: value for name, value in vars(old).items() if name not in vars(new)})
    return twin


def _check_repeatable(module: GraphModule, patches: dict[str, Any]) -> None:
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    targets = [f"{getattr(n.target, '__module__', '')} {n.target}" for graph in graphs for n in graph.nodes]
    if any("c10d" in target or "torch.distributed" in target for target in targets):
        raise UnsupportedError("it communicates with other ranks, which would have to repeat it in step")
    if patches.get("freezing", inductor_config.freezing) and not torch.is_grad_enabled():
        raise UnsupportedError("Inductor's freezing changes the weights that a second compilation would need")


@dataclass
class Recorder:
    _graphs: list[_Watched] = field(default_factory=list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Both ways in, our backend and `enable()`, pass through Inductor's `compile_fx`."""
        original = compiler.compile_fx
        compiler.compile_fx = functools.partial(self._compile, original)
        try:
            yield
        finally:
            compiler.compile_fx = original

    def _compile(self, compile_fx: Any, module: GraphModule, inputs: Sequence[Any], *rest: Any, **keywords: Any) -> Any:
        patches = keywords.get("config_patches") or {}
        their_patches = backend.without_our_pass(patches)
        is_nested = rest or "inner_compile" in keywords  # `compile_fx` calls itself once it has applied the patches
        if their_patches is None or is_nested or CompileContext.current_compile_id() is None:
            return compile_fx(module, inputs, *rest, **keywords)

        twin = _duplicate(module)
        reports: list[Report] = []
        returned = False

        def inner_compile(*arguments: Any, **named: Any) -> Any:
            """A backward graph may come here much later, when it first runs."""
            with reporting.collecting(reports) if returned else contextlib.nullcontext():
                return compiler.compile_fx_inner(*arguments, **named)

        with reporting.collecting(reports):
            ours = compile_fx(module, inputs, inner_compile=inner_compile, **keywords)
        returned = True
        if not reports:  # it has no GEMM, so both versions would be the same
            return ours

        graph = _Watched(_function_being_compiled(), ours, reports)
        self._graphs.append(graph)
        with graph.attempt("compiling it without our pass"):
            _check_repeatable(twin, patches)
            graph.inductor = compile_fx(twin, inputs, **keywords | {"config_patches": their_patches})

        @functools.wraps(ours)
        def run(*arguments: Any) -> Any:
            graph.note_call(arguments)
            return ours(*arguments)

        return run

    def measure(self, announce: Callable[[str], None]) -> Report:
        """Times each graph, and returns the process's report with the results."""
        timings = []
        for number, graph in enumerate(self._graphs, 1):
            announce(f"measuring {graph.place}, {number} of {len(self._graphs)}")
            timings.append(graph.time())
        report = reporting.report()  # only now, because timing may have compiled a backward graph
        parts = [entries for _, entries in report.by_graph()]
        measurements = []
        for graph, timing in zip(self._graphs, timings, strict=True):
            own = reporting.joined(graph.reports)
            indices = tuple(parts.index(entries) for _, entries in own.by_graph() if entries in parts)
            measurements.append(Measurement(graph.place, indices, graph.calls, own.saving, timing, graph.reason))
        return replace(report, measurements=tuple(measurements))
