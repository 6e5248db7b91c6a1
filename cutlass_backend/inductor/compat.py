"""The private names of torch and Inductor that the pass uses. When a new torch moves one, only this file changes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from unittest import mock

import sympy
import torch
import torch._inductor
from torch import Tensor
from torch._guards import CompileContext, TracingContext, tracing
from torch._inductor import compile_fx as compiler
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass, inductor_prims, ir, lowering
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture, GuardedCache
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.runtime.autotune_cache import inductor_meta_from_config
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx import Node
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv

__all__ = [
    "CompileContext",
    "CustomGraphPass",
    "FloorDiv",
    "HigherOrderOperator",
    "InferenceAwarePass",
    "OpOverload",
    "OperatorBase",
    "TracingContext",
    "V",
    "compiler",
    "inductor",
    "inductor_config",
    "inductor_meta_from_config",
    "inductor_prims",
    "ir",
    "is_contiguous_or_false",
    "is_fake",
    "lowering",
    "select_decomp_table",
    "tree_leaves",
    "view_to_reshape",
]

inductor = torch._inductor  # for `compile`, `list_options` and `list_mode_options`
CustomGraphPass = custom_graph_pass.CustomGraphPass

# From torch 2.14 on, a pass of this class is told whether its graph is for inference. Before that it is None.
InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


def batch_invariant() -> bool:
    """Inductor's setting of that name, which is new in torch 2.14."""
    return bool(getattr(inductor_config, "batch_invariant", False))


def may_reorder_effects() -> bool:
    """Torch 2.11 to 2.14 lose the dependencies between ordered effects, so any change to a graph may swap two."""
    return bool(inductor_config.reorder_for_peak_memory)


def schema_of(node: Node) -> torch.FunctionSchema | None:
    """None unless the node calls a registered op."""
    return node.target._schema if isinstance(node.target, OpOverload) else None


def fake_mode_of(fake: Tensor) -> Any:
    return fake.fake_mode  # type: ignore[attr-defined]


def is_packaging() -> bool:
    """Whether AOTInductor is compiling the graph to C++, which cannot call Python."""
    return bool(V.aot_compilation and inductor_config.cpp_wrapper)


# Inductor changes these for a C++ wrapper. They would slow down, or break, a graph that is compiled inside that one.
_FOR_PYTHON = {"triton.autotune_at_compile_time": None, "triton.store_cubin": False, "aot_inductor.output_path": ""}


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leaves the compilation that is under way, so that real tensors can be made and other graphs compiled."""
    with (
        unset_fake_temporarily(),
        tracing(None),
        torch.autocast("cuda", enabled=False),
        V.set_aot_compilation(False),
        inductor_config.patch(_FOR_PYTHON if inductor_config.cpp_wrapper else {}),
    ):
        yield


def reset_cudagraph_trees() -> None:
    from torch._inductor import cudagraph_trees  # importing it is slow

    cudagraph_trees.reset_cudagraph_trees()


# For each compilation under way, what judges a cached graph, given the names of the counters that are stored with it.
_judges = weakref.WeakKeyDictionary[TracingContext, Callable[[list[str]], bool]]()


def _counter_names(cached: Any) -> list[str]:
    """`cached` is a graph of Inductor's, or an entry of AOTAutograd's, which either holds such graphs or names them."""
    held = [getattr(getattr(cached, name, None), "result", None) for name in ("compiled_fw", "compiled_bw")]
    return [name for graph in (cached, *held) for name in getattr(graph, "counter_deltas", ())]


@functools.cache
def _consult_judges() -> None:
    """Torch has no hook for turning down a cached graph, so we wrap the one method by which both caches list theirs."""
    candidates = vars(GuardedCache)["iterate_over_candidates"].__func__

    def accepted(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        context = TracingContext.try_get()
        judge = _judges.get(context) if context else None
        return (found for found in candidates(*arguments, **keywords) if not judge or judge(_counter_names(found[0])))

    GuardedCache.iterate_over_candidates = classmethod(accepted)  # type: ignore[assignment,method-assign]


def judge_cached_graphs(judge: Callable[[list[str]], bool]) -> None:
    """For the compilation that is under way, a cached graph that `judge` turns down counts as absent."""
    if context := TracingContext.try_get():
        _consult_judges()
        _judges[context] = judge


# Given a graph's ShapeEnv, the values that stand in for those of its first call.
_assumed: ContextVar[Callable[[Any], dict[sympy.Symbol, Any]] | None] = ContextVar("assumed", default=None)


@contextlib.contextmanager
def first_called_with(values: Mapping[sympy.Symbol, Any]) -> Iterator[None]:
    """In the block, `traced_values` gives these values. Torch's own view of the graph does not change."""
    known: dict[int, dict[sympy.Symbol, Any]] = {}

    def of_all_symbols(shape_env: Any) -> dict[sympy.Symbol, Any]:
        """A symbol that torch has found to equal an expression of others follows them."""
        if id(shape_env) not in known:
            given = {**shape_env.backed_var_to_val, **values}
            known[id(shape_env)] = {symbol: shape_env.replace(symbol).xreplace(given) for symbol in given}
        return known[id(shape_env)]

    token = _assumed.set(of_all_symbols if values else None)
    try:
        yield
    finally:
        _assumed.reset(token)


# Each of these takes a SymInt, a SymFloat or a SymBool.


def raw_expression(size: Any) -> sympy.Expr:
    return size.node.expr


def simplified_expression(size: Any) -> sympy.Expr:
    return size.node.shape_env.simplify(size.node.expr)


def python_type(size: Any) -> type:
    kind: type = size.node.pytype
    return kind


def traced_values(size: Any) -> dict[sympy.Symbol, Any]:
    """The value that each symbol of the size's graph had in the first call."""
    shape_env, assumed = size.node.shape_env, _assumed.get()
    values: dict[sympy.Symbol, Any] = assumed(shape_env) if assumed else shape_env.backed_var_to_val
    return values


def bounds(size: Any, symbol: sympy.Symbol) -> tuple[float, float]:
    """The least and the largest value that the graph's guards allow for one of its symbols."""
    allowed = size.node.shape_env.var_to_range[symbol]
    return float(allowed.lower), float(allowed.upper)


class _UnbuiltKernel:
    """Stands for a Triton kernel in a generated module. On first use it waits for the kernel and gives way to it."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self._scope, self._name, self._future = scope, name, scope[name]

    def __getattr__(self, attribute: str) -> Any:
        if self._scope[self._name] is self:
            self._scope[self._name] = self._future.result()
        return getattr(self._scope[self._name], attribute)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The kernel tunes itself now. It is to keep what it overwrites on the card, as pinning host memory is slow."""
        kernel = self._scope[self._name] = self._future.result()
        with mock.patch.object(kernel, "optimize_mem", False, create=True):
            return kernel.run(*args, **kwargs)


def triton_in_background() -> contextlib.AbstractContextManager[Any]:
    """In this block, Inductor returns a compiled graph while its workers are still building the graph's kernels."""
    wait = AsyncCompile.wait

    def wait_for_the_rest(self: AsyncCompile, scope: dict[str, Any]) -> None:
        unbuilt = [name for name in scope if name.startswith("triton_") and isinstance(scope[name], CodeCacheFuture)]
        scope.update({name: _UnbuiltKernel(scope, name) for name in unbuilt})
        wait(self, scope)

    return mock.patch.object(AsyncCompile, "wait", wait_for_the_rest)
