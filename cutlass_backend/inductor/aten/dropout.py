"""Dropout's mask, as Inductor draws it. Under `fallback_random` it is an ATen op, and is not recognised."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.pointwise import is_cast
from cutlass_backend.inductor.aten.symbolic import named_arguments, value_of
from cutlass_backend.inductor.compat import inductor_prims

aten = torch.ops.aten


@dataclass(frozen=True)
class Mask:
    """`uniform(seeds[index]) > threshold`"""

    seeds: Node
    index: int
    threshold: float
    order: tuple[int, ...]  # the mask's dimensions as the offsets count through them, outermost first
    nodes: tuple[Node, ...]  # those between the seeds and the mask


def draws_from_a_seed(node: Node) -> bool:
    """Whether it is a random op that has no effect, because its seed decides its value."""
    return node.target in (inductor_prims.random, inductor_prims.lookup_seed)


def mask_of(node: Node) -> Mask | None:
    """None unless nothing else can draw the same numbers, as a backward graph does under checkpointing.

    On some versions of torch, which number an element gets depends on the kernel that draws it.
    """
    if node.target is not aten.gt.Scalar or not isinstance(threshold := node.args[1], float):
        return None
    chain, order = node.all_input_nodes, list(range(value_of(node).dim()))
    if chain[-1].target is aten.permute.default:  # the mask has the strides of a transposed input
        sources = [dim % len(order) for dim in named_arguments(chain[-1])["dims"]]
        order.sort(key=sources.__getitem__)
        chain.append(chain[-1].all_input_nodes[0])
    if is_cast(chain[-1]) and value_of(chain[-1]).is_floating_point():
        chain.append(chain[-1].all_input_nodes[0])
    if chain[-1].target is not inductor_prims.random:
        return None
    given = named_arguments(chain[-1])
    lookup = given["seed"]
    if given["mode"] != "rand" or given.get("offset") or lookup.target is not inductor_prims.lookup_seed:
        return None
    seeds, index = lookup.args
    if seeds.target is not inductor_prims.seeds or any(len(each.users) > 1 for each in (*chain, lookup)):
        return None
    is_private = all(
        x.target is inductor_prims.lookup_seed and (x is lookup or x.args[1] != index) for x in seeds.users
    )
    return Mask(seeds, index, threshold, tuple(order), (lookup, *chain[::-1])) if is_private else None


def nodes_behind(nodes: Iterable[Node]) -> frozenset[Node]:
    """All that only the masks among these nodes need."""
    return frozenset(node for mask in map(mask_of, nodes) if mask for node in mask.nodes)
