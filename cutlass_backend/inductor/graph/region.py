"""A region: one kernel's GEMMs, with the nodes that are fused into them."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_backend.inductor.aten.pending_view import Argument, PendingView
from cutlass_backend.inductor.aten.views import is_view
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.index_map import IndexMap
from cutlass_backend.inductor.graph.reduction import FusedReduction
from cutlass_backend.ir.fusion import Fusion, Half, Layout, Output
from cutlass_backend.ir.product import Form

# The GEMMs, and the pointwise ops, views and scatters that depend on them, in the graph's order.
Members = Mapping[Node, IndexMap]


@dataclass(frozen=True)
class Rules:
    """What may be fused, and how it is rounded."""

    epilogues: bool = True
    aux_inputs: bool = True
    round_every_op: bool = False  # Inductor's emulate_precision_casts
    host_tensors: bool = True  # not under CUDA graphs, which would freeze their values
    forms: frozenset[Form] = frozenset(Form)  # those that a contender has kernels for
    reductions: bool = True  # only if a contender has such kernels
    indexes_rows: bool = True  # whether an input may be gathered, and a result scattered
    heads: bool = True  # whether an epilogue may read across columns, and write attention's layout
    whole_rows: bool = False  # whether a head may be a whole row, as a norm's is: see plan/whole_rows.py
    dynamic_rows: bool = True  # whether heads and reductions are also fused where the number of rows is dynamic
    dropout: bool = True  # whether it may draw dropout's mask
    norms: bool = True  # whether a kernel may apply an operand's norm
    in_place: bool = False  # whether a result may be stored in one of the graph's inputs, or in a slice of a `cat`


@dataclass(frozen=True)
class Destination:
    """The memory that a kernel writes as a cache."""

    frame: Layout  # as (sequence, position, head, feature)
    update: Node | None = None  # the `index_put` into one of the graph's inputs; without one, the memory is new


@dataclass(frozen=True)
class Deferral:
    """What a kernel stores for the GEMMs after a norm: see match/deferrals.py."""

    weighted: PendingView
    squares: PendingView
    mean: Node  # of the squares, which a backward pass may need too


@dataclass(frozen=True, eq=False)
class Region:
    group: GemmGroup
    members: Members
    absorbed: frozenset[Node]  # producers of its inputs, computed in the epilogue too
    inputs: tuple[Argument, ...]
    results: tuple[Node, ...]  # the members that are the fusion's first outputs
    fusion: Fusion
    reductions: tuple[FusedReduction, ...] = ()  # whose partial results are its other outputs
    shared: frozenset[Node] = frozenset()  # computed on the way to members, and left in the graph for other users
    copy: Node | None = None  # the `copy_` of its only result, if the kernel stores that in place
    destinations: tuple[Destination, ...] = ()  # one for each result, if any goes to a cache
    pieces: frozenset[Node] = frozenset()  # the results that can be stored in a slice of a `cat`
    deferral: Deferral | None = None  # if its last two outputs are for a norm of one of its results

    @property
    def gemm(self) -> Node:
        return self.group.gemms[0]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*self.group.tensors, *self.inputs)

    def outputs_by_result(self, fusion: Fusion) -> dict[Node, Output]:
        """For this region's fusion, or one with other layouts. A left half stands for both halves."""
        wholes = (output for output in fusion.outputs if output.half is not Half.RIGHT)
        return dict(zip(self.results, wholes, strict=False))

    def with_group(self, group: GemmGroup) -> "Region":
        return replace(self, group=group, fusion=replace(self.fusion, product=group.product))


@dataclass(frozen=True, eq=False)
class BaselineRegion:
    """The part of a region for which Inductor would launch kernels. It would fuse the rest into neighbouring ones."""

    group: GemmGroup
    members: Members
    absorbed: frozenset[Node]


def outside_users(node: Node, inside: Container[Node]) -> list[Node]:
    """The nodes outside the region that use a member, directly or through views inside it."""
    users, stack = [], [node]
    while stack:
        for user in stack.pop().users:
            if user not in inside:
                users.append(user)
            elif is_view(user):
                stack.append(user)
    return users


def results_of(members: Members) -> list[Node]:
    """The members that must be stored."""
    return [node for node in members if not is_view(node) and outside_users(node, members)]
