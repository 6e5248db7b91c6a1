"""The sizes at which a GEMM is tuned, and whether it is large enough to be tuned at all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from cutlass_backend.inductor.aten import symbolic
from cutlass_backend.inductor.aten.gemms import operands
from cutlass_backend.inductor.aten.pending_view import Argument
from cutlass_backend.inductor.aten.symbolic import Values, concrete, expression, value_of
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.ir.problem import Sizes, joined, part_sizes
from cutlass_backend.ir.product import MAX_PARTS
from cutlass_backend.options import Options, TuneSize

# By default a launch is tuned if it reaches one of these. Each takes an H200 a few microseconds.
_MULTIPLY_ADDS = 2**30
_OPERAND_ELEMENTS = 2**23  # they must be read, however few rows the other operand has
_OUTPUT_ELEMENTS = 2**22  # if fusing saves a pass over them

# A dynamic GEMM is also tuned with this many rows, if its first call had under a quarter of them.
_LARGE_CALL, _MUCH_SMALLER = 16384, 4
_SMALL_CALL = 16  # and with this many, if it has no fast fallback and all its other calls have over four times as many
_LARGEST_MATRIX = 2**27  # elements: the rows are halved until no matrix grows past it


def sizes_at(group: GemmGroup, values: Values) -> Sizes:
    def shape(operand: Argument) -> list[int]:
        return [concrete(size, values) for size in value_of(operand).shape]

    return joined([part_sizes(part.map(shape)) for part in group.parts], group.product.form)[0]


def launch_sizes(group: GemmGroup, siblings: Sequence[Node], values: Values) -> Sizes:
    """Those of the largest launch that the group could be part of. `siblings` are all the GEMMs that have its A."""
    sizes = sizes_at(group, values)
    if len(group.parts) > 1:
        return sizes
    widths = sorted(concrete(value_of(gemm).shape[-1], values) for gemm in siblings)
    return replace(sizes, n=max(sizes.n, sum(widths[-MAX_PARTS:])))


def fills_the_card(sizes: Sizes) -> bool:
    """Whether the output is about two waves of tiles or more."""
    return sizes.batch * sizes.m * sizes.n >= _OUTPUT_ELEMENTS


def why_too_small(sizes: Sizes, options: Options, saves_a_pass: bool) -> str | None:
    """None if a launch of this size is worth tuning."""
    least = _MULTIPLY_ADDS if options.min_gemm_size is None else options.min_gemm_size
    reads_much = sizes.batch * max(sizes.m, sizes.n) * sizes.k >= _OPERAND_ELEMENTS
    moves_much = options.min_gemm_size is None and (reads_much or (saves_a_pass and fills_the_card(sizes)))
    return None if sizes.volume >= least or moves_much else f"B*M*N*K = {sizes.volume} is below min_gemm_size = {least}"


def _dimensions(gemm: Node) -> dict[str, Any]:
    """The likeliest to count tokens comes first. That is K in a weight's gradient, where M is fixed."""
    a, n = value_of(operands(gemm)[0]), value_of(gemm).shape[-1]
    return {"m": a.shape[-2], "k": a.shape[-1], "n": n, "batch": a.shape[0] if a.dim() == 3 else 1}


def named_calls(gemm: Node, wanted: Sequence[TuneSize]) -> list[Values]:
    """Values for the symbols in the GEMM's sizes, one set for each distinct size that the user asked for."""
    dimensions, distinct = _dimensions(gemm), dict[tuple[int, ...], Values]()
    for sizes in wanted:
        values: Values = {}
        for name in ("batch", "m", "n", "k"):
            if target := getattr(sizes, name):
                values = symbolic.solve(dimensions[name], target, values)
        distinct.setdefault(tuple(concrete(size, values) for size in dimensions.values()), values)
    return list(distinct.values())


def _elements(sizes: Sizes) -> list[int]:
    """Of A, B and the output."""
    return [sizes.batch * area for area in (sizes.m * sizes.k, sizes.k * sizes.n, sizes.m * sizes.n)]


def large_call(gemm: Node, launch_at: Callable[[Values], Sizes]) -> list[Values]:
    """Values that make a dynamic GEMM large, if its first call was not. That call may be a server's health check."""
    dynamic = [size for size in _dimensions(gemm).values() if not isinstance(expression(size), int)]
    target, first = _LARGE_CALL, _elements(launch_at({}))
    while dynamic and target > _MUCH_SMALLER * concrete(dynamic[0]):
        values = symbolic.solve(dynamic[0], target, {}, within_guards=True)
        if all(
            now <= max(before, _LARGEST_MATRIX) for before, now in zip(first, _elements(launch_at(values)), strict=True)
        ):
            return [values] if concrete(dynamic[0], values) > _MUCH_SMALLER * concrete(dynamic[0]) else []
        target //= 2
    return []


def small_call(gemm: Node, tuned: Sequence[Values]) -> list[Values]:
    """Values that give a dynamic GEMM few rows, as in decoding, if none of the tuned calls has few."""
    rows = _dimensions(gemm)["m"]
    values = symbolic.solve(rows, _SMALL_CALL, {}, within_guards=True)
    is_new = all(_MUCH_SMALLER * concrete(rows, values) < concrete(rows, each) for each in tuned)
    return [values] if is_new else []
