"""The first call of a dynamic graph that was tuned.

Its sizes settle what is tuned, and so the keys of the decisions. A process that cannot tune finds those decisions by
planning the graph as if its own first call had been the same.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from cutlass_backend import serial
from cutlass_backend.errors import CacheError
from cutlass_backend.inductor import compat
from cutlass_backend.inductor.aten.gemms import is_gemm_like
from cutlass_backend.inductor.aten.symbolic import Values, expression, shape_of, value_of
from cutlass_backend.jit.cache import Cache, Kind

FORMAT = 1


@dataclass(frozen=True)
class FirstCall:
    gemms: tuple[str, ...]  # a hash of each GEMM's types and symbolic shapes, by which a like graph is recognised
    values: tuple[int, ...]  # of the graph's symbols, in the order in which its inputs bring them
    format: int = FORMAT


def _symbols(graph: Graph) -> dict[sympy.Symbol, int]:
    """With the value that each had in this process's first call."""
    found: dict[sympy.Symbol, int] = {}
    for value in map(value_of, graph.find_nodes(op="placeholder")):
        is_strided = isinstance(value, Tensor) and value.layout is torch.strided
        for size in (*value.shape, *value.stride()) if is_strided else (value,):
            if isinstance(size, torch.SymInt):
                traced = compat.traced_values(size)
                free = sorted(sympy.sympify(expression(size)).free_symbols, key=str)
                found |= {
                    symbol: int(traced[symbol]) for symbol in free if isinstance(traced.get(symbol), sympy.Integer)
                }
    return found


class FirstCalls:
    """Those that concern one graph. A static graph has none."""

    def __init__(self, graph: Graph, cache: Cache) -> None:
        self._cache, self._symbols = cache, _symbols(graph)
        # A symbol is named after the variable that it came from, which another script may call otherwise.
        numbered = {symbol: sympy.Symbol(f"size{index}") for index, symbol in enumerate(self._symbols)}
        gemms = set()
        for gemm in filter(is_gemm_like, graph.nodes if numbered else ()):
            tensors = [value for value in map(value_of, gemm.all_input_nodes) if isinstance(value, Tensor)]
            shapes = [[sympy.sympify(size).xreplace(numbered) for size in shape_of(each)] for each in tensors]
            gemms.add(serial.digest(str(shapes), [str(each.dtype) for each in tensors]))
        self._own = FirstCall(tuple(sorted(gemms)), tuple(self._symbols.values()))

    @property
    def is_dynamic(self) -> bool:
        return bool(self._own.gemms)

    def store_own(self) -> str | None:
        """Its key, or None for a static graph."""
        if not self.is_dynamic:
            return None
        key = serial.digest(self._own)
        with contextlib.suppress(CacheError):  # the tuner has said so, if it mattered
            self._cache.store(Kind.FIRST_CALL, key, self._own)
        return key

    def _distance(self, call: FirstCall) -> tuple[int, float]:
        ratios = (max(a, 1) / max(b, 1) for a, b in zip(call.values, self._own.values, strict=True))
        return len({*call.gemms} ^ {*self._own.gemms}), sum(abs(math.log(ratio)) for ratio in ratios)

    def _stored(self) -> list[tuple[str, FirstCall]]:
        """With their keys. Those of the graphs most like this one come first, and among them the nearest in size."""
        own, cache = self._own, self._cache
        usable = [
            (key, call)
            for key in (cache.keys(Kind.FIRST_CALL) if self.is_dynamic else ())
            if (call := cache.load(Kind.FIRST_CALL, key, FirstCall))
            and (call.format, len(call.values)) == (FORMAT, len(own.values))
            and not set(call.gemms).isdisjoint(own.gemms)
        ]
        return sorted(usable, key=lambda item: self._distance(item[1]))

    def best_stored(self, are_decided: Callable[[], list[bool]]) -> tuple[str | None, Values]:
        """The key and the values of the stored call that finds all of its decisions, or else the most.

        `are_decided` plans the graph, and says for each task whether its decision is stored.
        """
        best: tuple[str | None, Values] = (None, {})
        most = 0
        for key, call in self._stored():
            values = dict(zip(self._symbols, map(sympy.Integer, call.values), strict=True))
            with compat.first_called_with(values):
                found = are_decided()
            if found and all(found):
                return key, values
            if sum(found) > most:
                best, most = (key, values), sum(found)
        return best
