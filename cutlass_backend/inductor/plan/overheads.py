"""What each contender costs outside its own kernels, so that regions of different sizes can be compared."""

import itertools
import math
from collections.abc import Callable, Container, Iterable

import torch
from torch.fx import Node

from cutlass_backend.autotune.task import Overhead
from cutlass_backend.inductor.aten.dropout import mask_of
from cutlass_backend.inductor.aten.gemms import op_of, operands
from cutlass_backend.inductor.aten.pending_view import Argument, is_copy
from cutlass_backend.inductor.aten.pointwise import is_pointwise
from cutlass_backend.inductor.aten.symbolic import Values, bytes_of, layout_at, value_of
from cutlass_backend.inductor.aten.views import base, is_view, readers
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo, is_generated
from cutlass_backend.inductor.graph.region import Members, Region, results_of
from cutlass_backend.inductor.plan.layouts import LayoutChoice, is_column_major
from cutlass_backend.ir import heads

# Inductor's reductions over rows ran at 52% to 75% of an H200's peak bandwidth, in ViT's backward pass.
_REDUCTION_SLOWDOWN = 1.5

# On an H200, its rotary embedding took 1.4 times as long as its bytes need, and up to 4 times with a norm.
_HEADS_SLOWDOWN, _HEAD_NORM_SLOWDOWN = 1.4, 3

_REACH = 32  # nodes


def _stored_sources(nodes: Iterable[Node], is_computed: Callable[[Node], bool]) -> set[Node]:
    """The tensors that a kernel reads for these nodes, if it works out some others on the way."""
    stack, seen = list(nodes), set[Node]()
    while stack:
        fresh = set(stack.pop().all_input_nodes) - seen
        seen |= fresh
        stack += [node for node in fresh if is_computed(node)]
    return {base(node) for node in seen if not is_computed(node)}


def _neighbours_traffic(members: Members, region: Region, info: GraphInfo, values: Values) -> int:
    """Bytes that Inductor's kernels move if only `members` are fused, and the rest of the region is left to them."""
    whole = region.members
    left = [node for node in whole if node not in members and not is_view(node)]
    read = _stored_sources(left, region.absorbed.__contains__).difference(whole)
    for result in set(results_of(members)) - region.pieces:  # a `cat` does not read what is stored in it
        if any(r not in members and (r in whole or info.can_fuse_producers(r)) for r in readers(result)):
            read.add(result)
    written = [node for node in left if node in region.pieces or info.is_stored(node, apart_from=whole)]
    return sum(bytes_of(value_of(node), values) for node in [*read, *written])


def leftover(members: Members, whole: Region, info: GraphInfo, values: Values) -> Overhead:
    """What neighbouring kernels pay to do the work that `members` leave out."""
    moved, moved_anyway = (_neighbours_traffic(each, whole, info, values) for each in (members, whole.members))
    return Overhead(max(moved - moved_anyway, 0))


def working_on_heads(members: Members, whole: Region, info: GraphInfo, values: Values) -> Overhead:
    """What a kernel for the heads' work that `members` leave out costs beyond its bytes."""
    has_norm = any(node.op in heads.REDUCTIONS for node in whole.fusion.epilogue.nodes)
    slowdown = _HEAD_NORM_SLOWDOWN if has_norm else _HEADS_SLOWDOWN
    return Overhead(round(leftover(members, whole, info, values).bytes * (slowdown - 1)))


def storing_inputs(region: Region, info: GraphInfo, values: Values) -> Overhead:
    """For inputs that Inductor would compute in passing and never store. In the race, its code reads them too."""
    cat = region.group.prologue[:1] if region.group.concatenates else ()
    inside, total = region.absorbed.union(region.members, cat), Overhead()
    read = [*region.inputs, *(piece for node in cat for piece in node.all_input_nodes)]
    for node in {base(argument) for argument in read if isinstance(argument, Node)}:
        if is_generated(node) and inside.issuperset(readers(node)):
            sources = _stored_sources([node], lambda each: not info.is_stored(each))
            if not any(map(op_of, sources)):  # or that GEMM's epilogue stores it
                total += Overhead(2 * bytes_of(value_of(node), values))
    made = [x for part in region.group.parts for x in (part.a.data, part.b.data, part.b.scales) if x]
    copied = sum(bytes_of(value_of(x), values) for x in filter(is_copy, [*made, *region.inputs]))
    return total + Overhead(2 * copied, launches=bool(copied))


def rereading(region: Region, info: GraphInfo, values: Values) -> Overhead:
    """For the results that Inductor's own kernels go on to read. They would have been part of its norm's kernel."""
    inside = {*region.members, *region.shared, *(each.node for each in region.reductions)}
    total = 0
    for result in region.results:
        if any(reader not in inside and info.can_fuse_producers(reader) for reader in readers(result)):
            total += bytes_of(value_of(result), values) * (1 if info.is_stored(result, apart_from=inside) else 2)
    return Overhead(total)


def drawing(region: Region, whole: Region, values: Values) -> Overhead:
    """For the masks of dropout that the region reads, and that the whole would draw itself."""
    masks = [node for node in region.inputs if isinstance(node, Node) and node in whole.members and mask_of(node)]
    return Overhead(random_numbers=sum(bytes_of(value_of(mask), values) for mask in masks))


def layouts(choice: LayoutChoice, values: Values) -> Overhead:
    """What producers and consumers pay for layouts other than the graph's.

    A copy reads and writes the tensor in a launch of its own. A generated kernel takes padding for nothing, and is
    charged one more pass over a tensor that it must transpose on the way.
    """
    region, total = choice.region, Overhead()

    def charge(node: Argument, free: bool, transposed: bool) -> Overhead:
        size = bytes_of(value_of(node), values)
        return Overhead(size * transposed) if free else Overhead(size * (2 + transposed), launches=1)

    for index, relayout in choice.relayouts.items():
        operand = region.arguments[index]
        total += charge(operand, not relayout.by_copy, relayout.column_major != is_column_major(operand))
    natural = region.outputs_by_result(region.fusion)
    for node, output in region.outputs_by_result(choice.fusion).items():
        if output != natural[node]:
            total += charge(node, node not in choice.restored, output.column_major != natural[node].column_major)
    return total


def prologue(group: GemmGroup, values: Values) -> Overhead:
    """The kernel that widens, gathers or concatenates an operand, for a contender that cannot do so while loading."""
    inside = set(group.prologue)
    made = inside.intersection(operand for gemm in group.gemms for operand in operands(gemm))
    sources = {source for node in inside for source in node.all_input_nodes} - inside
    written, read = (sum(bytes_of(value_of(node), values) for node in nodes) for nodes in (made, sources))
    return Overhead(written + min(read, written), launches=len(made))


def finishing(region: Region, values: Values) -> Overhead:
    """The kernel that reads the partial results."""
    fusion = region.fusion
    shapes = fusion.output_layouts([layout_at(value_of(operand), values).shape for operand in region.group.tensors])
    partials = [
        out.dtype.bytes_for(math.prod(x.shape)) for out, x in zip(fusion.outputs, shapes, strict=True) if out.reduction
    ]
    return Overhead(
        round(sum(partials) * _REDUCTION_SLOWDOWN),
        launches=len({each.direction for each in region.reductions}),
    )


def _is_only_sampled(node: Node, apart_from: Container[Node]) -> bool:
    """Whether Inductor computes only the few elements that a gather picks, as a loss picks the target's logit."""
    below = [node]
    for each in itertools.islice(below, _REACH):  # it grows as it is walked
        if each.target is not torch.ops.aten.gather.default:
            if not (is_view(each) or is_pointwise(each)):
                return False
            below += [user for user in each.users if user not in apart_from]
    return len(below) <= _REACH


def reducing(reduced: Region, whole: Region, info: GraphInfo, values: Values) -> Overhead:
    """The passes over memory that Inductor needs for the reductions of `reduced`, after `whole` has run.

    A reduction over columns or blocks needs no pass if another kernel reads the same values anyway, as a norm's does.
    """
    passes: dict[object, set[Node]] = {}
    taken = {*reduced.members, *(each.node for each in reduced.reductions)}
    computed = {*reduced.members, *reduced.shared}.difference(whole.results)
    for each in reduced.reductions:
        read = _stored_sources([each.node], computed.__contains__).intersection(whole.results)
        others = [reader for node in read for reader in readers(node) if reader not in taken]
        is_read_anyway = any(info.can_fuse_producers(x) and not _is_only_sampled(x, taken) for x in others)
        if (each.rows and not each.block) or not is_read_anyway:
            passes.setdefault(each.direction, set()).update(read)
    size = sum(bytes_of(value_of(node), values) for read in passes.values() for node in read)
    return Overhead(round(size * _REDUCTION_SLOWDOWN), launches=len(passes))
