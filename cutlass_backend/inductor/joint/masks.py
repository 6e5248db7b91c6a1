"""Tells attention that its mask is causal, so that it skips the hidden half of its scores.

Under torch.compile, transformers spells that mask out from ranges of positions. Attention then reads the mask, and
computes every score.
"""

import contextlib
import math
from collections.abc import Sequence

import sympy
import torch
from torch.fx import Graph, Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten.formulas import (
    Formula,
    Formulas,
    Index,
    broadcast,
    choose,
    index_in_source,
    index_symbol,
)
from cutlass_backend.inductor.aten.pointwise import constant_of, is_cast
from cutlass_backend.inductor.aten.symbolic import Size, concrete, named_arguments, same, shape_of, value_of
from cutlass_backend.inductor.graph import savings

aten = torch.ops.aten

# These ops and their backward ops take a mask and `is_causal` together. Each has its own name for the mask.
_MASK_NAMES = {
    getattr(aten, f"_scaled_dot_product_{kernel}{direction}").default: name
    for kernel, name in (
        ("cudnn_attention", "attn_bias"),
        ("efficient_attention", "attn_bias"),
        ("flash_attention_for_cpu", "attn_mask"),
    )
    for direction in ("", "_backward")
}

_HIDING = torch.finfo(torch.float16).min  # a score to which this or less is added has a weight of zero
_MOST_NODES = 32  # between the truth values and attention

# An H200 moves this much in the time that cuDNN saves under load, forward and backward, for each multiplication.
_BYTES_SAVED = (0.04, 0.076)
_SHARE_WITH_MASK = 0.55  # of that, if it must still read the mask


class _Mask:
    """A tensor that is added to the scores, and holds only zeros and values that hide a score."""

    def __init__(self, node: Node, index: Index) -> None:
        """Raises UnsupportedError if it may hold anything else."""
        self.is_finite = False  # whether some scores are hidden by a finite value
        self._formulas, self._visits = Formulas(), 0
        # The conditions that must all hold for the element to be zero.
        self.conditions = set(sympy.And.make_args(sympy.to_nnf(self._is_zero(node, index), simplify=False)))

    def _is_zero(self, node: Node, index: Index) -> Formula:
        index, self._visits = broadcast(node, index), self._visits + 1
        if self._visits > _MOST_NODES or not value_of(node).is_floating_point() or value_of(node).element_size() < 2:
            raise UnsupportedError("it is not a plain mask")
        if isinstance(constant := constant_of(node), int | float) and (constant == 0 or constant <= _HIDING):
            self.is_finite |= constant != 0 and math.isfinite(constant)
            return sympy.sympify(constant == 0)
        if (moved := index if is_cast(node) else index_in_source(node, index)) is not None:
            return self._is_zero(node.all_input_nodes[0], moved)
        if node.target is aten.where.self:
            condition, *branches = named_arguments(node).values()
            holds = self._formulas.element(condition, broadcast(condition, index))
            if (found := choose(holds, *(self._is_zero(each, index) for each in branches))) is not None:
                return found
        raise UnsupportedError("it is not a plain mask")


def _margin(condition: Formula) -> Formula | None:
    """For an inequality of integers, a formula that is at least 0 exactly where it holds."""
    if isinstance(condition, sympy.Ge | sympy.Le):
        return sympy.expand(condition.gts - condition.lts)
    return sympy.expand(condition.gts - condition.lts - 1) if isinstance(condition, sympy.Gt | sympy.Lt) else None


def _holds_between(margin: Formula | None, query: Formula, key: Formula, corners: Sequence[tuple[Size, Size]]) -> bool:
    """Whether it holds for all queries and keys between these. A linear margin is least at a corner."""
    is_linear = margin is not None and all(margin.diff(each).is_Integer for each in (query, key))
    return is_linear and all(sympy.sympify(margin).subs({query: q, key: k}).is_nonnegative for q, k in corners)


def _saving(attention: Node, keeps_mask: bool) -> Overhead:
    given = named_arguments(attention)
    *others, length, width = map(concrete, value_of(given["query"]).shape)
    saved = _BYTES_SAVED["out" in given] * (_SHARE_WITH_MASK if keeps_mask else 1)
    return Overhead(round(math.prod(others) * length**2 * width * saved))


def _make_causal(attention: Node, name: str) -> None:
    given, index = named_arguments(attention), [index_symbol() for _ in range(4)]
    if given[name] is None or given["is_causal"] or given["dropout_p"] or value_of(given["query"]).dim() != 4:
        return
    length, keys = (shape_of(value_of(given[each]))[2] for each in ("query", "key"))
    mask, (query, key) = _Mask(given[name], index), index[2:]
    margins = [*map(_margin, mask.conditions)]
    if not same(length, keys) or query - key not in margins:
        return
    diagonal = [(0, 0), (length - 1, length - 1)]
    keeps_mask = not all(_holds_between(each, query, key, [*diagonal, (length - 1, 0)]) for each in margins)
    # A finite value cannot hide all of a query's keys: that query attends to every key, the later ones included.
    if mask.is_finite and not all(_holds_between(each, query, key, diagonal) for each in margins):
        return

    savings.note(attention, "Attention skips the scores that a causal mask hides", _saving(attention, keeps_mask))
    for argument, value in {"is_causal": True, name: given[name] if keeps_mask else None}.items():
        if (position := list(given).index(argument)) < len(attention.args):
            attention.update_arg(position, value)
        else:
            attention.update_kwarg(argument, value)


def make_causal(graph: Graph) -> None:
    """The ops compute what they did before, so a forward op and its backward op need not be changed together."""
    for op, name in _MASK_NAMES.items():
        for attention in graph.find_nodes(op="call_function", target=op):
            with contextlib.suppress(UnsupportedError):
                _make_causal(attention, name)
