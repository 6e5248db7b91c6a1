"""An RMSNorm over the last dimension, as transformers writes it and as torch's own decomposes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import heads, pointwise
from cutlass_backend.inductor.aten.symbolic import named_arguments, shape_of, strides_of, value_of
from cutlass_backend.ir.product import Norm

aten = torch.ops.aten


@dataclass(frozen=True)
class RmsNorm:
    x: Node
    weights: Node
    norm: Norm
    nodes: frozenset[Node]  # all that it computes, the result included
    factor: Node  # for each row

    @property
    def mean(self) -> Node:
        return self.factor.all_input_nodes[0].all_input_nodes[0]


def _factors(node: Node) -> Iterator[tuple[Node, ...]]:
    """If the node multiplies two tensors: both orders of them."""
    if node.target is aten.mul.Tensor and all(isinstance(x, Node) for x in node.args):
        yield from itertools.permutations(x for x in node.args if isinstance(x, Node))


def _plus_number(node: Node) -> tuple[Node, float] | None:
    """If the node adds a number to an fp32 tensor: both."""
    if node.target not in (aten.add.Tensor, aten.add.Scalar) or named_arguments(node)["alpha"] != 1:
        return None
    source, number = node.args[:2]
    is_plain = isinstance(source, Node) and isinstance(number, int | float) and value_of(node).dtype is torch.float32
    return (node.all_input_nodes[0], float(value_of(number))) if is_plain else None


def _before_widening(node: Node) -> Node:
    return node.all_input_nodes[0] if pointwise.is_cast(node) and value_of(node).dtype is torch.float32 else node


def _before_rounding(node: Node, dtype: torch.dtype) -> Node:
    return node.all_input_nodes[0] if pointwise.is_cast(node) and value_of(node).dtype is dtype else node


def _epsilon(factor: Node, x: Node) -> float | None:
    """If the factor is `rsqrt(mean(x * x) + epsilon)` in fp32."""
    added = _plus_number(factor.all_input_nodes[0]) if factor.target is aten.rsqrt.default else None
    if not added or not (heads.is_mean(added[0]) and heads.combine_of(added[0])):
        return None
    mean, epsilon = added
    square = mean.all_input_nodes[0]
    is_power = square.target is aten.pow.Tensor_Scalar and square.args[1] == 2
    is_square = (is_power or any(_factors(square))) and value_of(square).dtype is torch.float32
    is_of_x = all(_before_widening(source) is x for source in square.all_input_nodes)
    return epsilon if is_square and is_of_x and named_arguments(mean)["keepdim"] and epsilon >= 0 else None


def _between(last: Node, sources: tuple[Node, ...]) -> frozenset[Node]:
    found = [last]
    for node in found:  # it grows as it is walked
        found += [x for x in node.all_input_nodes if x not in sources and x not in found]
    return frozenset(found)


def ending_in(node: Node) -> RmsNorm | None:
    """Its input, its weights and its result have one 16-bit type. It may round once more, before the weights."""
    dtype = getattr(value_of(node), "dtype", None)
    if dtype not in (torch.bfloat16, torch.float16):
        return None
    for normalised, gain in _factors(_before_rounding(node, dtype)):
        added = _plus_number(gain)
        adds_one = bool(added and added[1] == 1)
        weights = _before_widening(added[0] if added and adds_one else gain)
        for wide, factor in _factors(_before_rounding(normalised, dtype)):
            x = _before_widening(wide)
            if (epsilon := _epsilon(factor, x)) is None or {value_of(x).dtype, value_of(weights).dtype} != {dtype}:
                continue
            if (shape_of(value_of(weights)), strides_of(value_of(weights))) == (shape_of(value_of(x))[-1:], (1,)):
                return RmsNorm(x, weights, Norm(epsilon, adds_one), _between(node, (x, weights)), factor)
    return None
