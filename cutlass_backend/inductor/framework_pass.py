"""`inductor_pass()`: our pass as a value, for a framework that calls Inductor itself."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from cutlass_backend.errors import warn_once
from cutlass_backend.inductor import hook
from cutlass_backend.inductor.compat import inductor
from cutlass_backend.inductor.graph_pass import FusionPass


def _register_with_vllm() -> None:
    """vLLM accepts only instances of its own base class. A process that has not imported vLLM is left without it."""
    if "vllm" in sys.modules:
        importlib.import_module("vllm.compilation.passes.inductor_pass").InductorPass.register(FrameworkPass)


@dataclass(frozen=True)
class FrameworkPass(FusionPass):
    def __post_init__(self) -> None:
        if self.options.loss_memory == "low":
            warn_once('inductor_pass() sees no joint graph, so loss_memory="low" has no effect in it')
        _register_with_vllm()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """vLLM pickles the pass for its workers, and each of them copies it just before checking its class."""
        self.__dict__.update(state)
        _register_with_vllm()

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        hook.reached.set(True)
        # The framework's own passes may have left nodes out of order or unused, and count on tidying up after ours.
        inductor.pattern_matcher.stable_topological_sort(graph)
        graph.eliminate_dead_code()
        super().__call__(graph, is_inference)

    def uuid(self) -> Any:
        hook.reached.set(True)
        return super().uuid()

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        """vLLM asks this for each range of batch sizes that it compiles."""
        return True
