"""Inductor's own code for a region, as a rival in the final race."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor
from torch._inductor import config as inductor_config
from torch.fx import Graph, GraphModule, Node

from cutlass_backend.autotune.tensors import Request, Tensors
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import pointwise
from cutlass_backend.inductor.region import Region
from cutlass_backend.inductor.symbolic import SYMBOLIC, Values, concrete, layout_at, value_of
from cutlass_backend.ir.dtypes import DType

# The outer compilation's settings apply, but for these.
_SETTINGS = {"post_grad_custom_post_pass": None, "triton.cudagraphs": False, "cpp_wrapper": False, "freezing": False}


class _Extraction:
    """The region as a graph of its own, with fixed sizes. `requests` describes its inputs."""

    def __init__(self, region: Region, values: Values) -> None:
        self._region, self._values = region, values
        self._graph = Graph()
        self._copies: dict[Node, Any] = {}
        self._placeholders: list[Node] = []
        self.requests: list[Request] = []
        self.device: torch.device = value_of(region.gemm).device

        a, b = region.arguments[:2]
        operands = (self._placeholder(a), self._placeholder(b, terms=layout_at(value_of(a), values).shape[-1]))
        self._copies[region.gemm] = self._call(region.gemm, region.gemm.args[:-2], *operands)
        self._graph.output(tuple(map(self._copy, region.results)))
        self.module = GraphModule(torch.nn.Module(), self._graph)

    def _placeholder(self, node: Node, terms: int = 1) -> Node:
        self.requests.append((DType.of(value_of(node).dtype), layout_at(value_of(node), self._values), terms))
        with self._graph.inserting_after(self._placeholders[-1] if self._placeholders else None):
            self._placeholders.append(self._graph.placeholder(f"input{len(self._placeholders)}"))
        return self._placeholders[-1]

    def _call(self, node: Node, args: Any, *copied: Node) -> Node:
        args, kwargs = torch.fx.map_arg((args, node.kwargs), self._copy)
        assert callable(node.target)
        return self._graph.call_function(node.target, (*args, *copied), dict(kwargs))

    def _copy(self, node: Node) -> Any:
        if node not in self._copies:
            value = value_of(node)
            if isinstance(value, SYMBOLIC):
                copy = concrete(value, self._values)
            elif (
                node in self._region.members or node in self._region.absorbed or pointwise.constant_of(node) is not None
            ):
                copy = self._call(node, node.args)
            elif value.device != self.device:  # a scalar on the host
                copy = self._graph.call_function(torch.ops.aten.scalar_tensor.default, (1,), {"dtype": value.dtype})
            else:
                copy = self._placeholder(node)
            self._copies[node] = copy
        return self._copies[node]


def compile_region(region: Region, values: Values) -> Callable[[Tensors], Callable[[], object]]:
    """Must be called outside the fake mode and the tracing context of the graph that is being compiled."""
    extraction = _Extraction(region, values)
    run: Callable[..., object] = extraction.module
    # For a GEMM alone, Inductor's code is one call of the same ATen op, unless it is tuning templates of its own.
    if len(region.members) > 1 or region.absorbed or inductor_config.max_autotune or inductor_config.max_autotune_gemm:
        try:
            examples: list[Any] = [
                torch.empty_strided(layout.shape, layout.strides, dtype=dtype.native, device=extraction.device)
                for dtype, layout, _ in extraction.requests
            ]
            with torch.no_grad():
                run = torch._inductor.compile(extraction.module, examples, options=_SETTINGS)
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise UnsupportedError(
                f"Inductor's code for the region could not be built for the race: {cause}"
            ) from error
    return lambda tensors: functools.partial(run, *tensors.take(extraction.requests))
