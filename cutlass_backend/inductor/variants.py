"""The ways to take a GEMM that are worth a race: its regions, each in the layouts that Inductor could give it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_backend.autotune.task import Surcharge, Variant
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.matcher import neighbours_traffic
from cutlass_backend.inductor.region import Region, outside_users
from cutlass_backend.inductor.survey import GEMMS, Survey, base, is_generated, is_view, readers
from cutlass_backend.inductor.symbolic import Values, bytes_of, layout_at, shape_of, value_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Layout, Workload, matrix_strides
from cutlass_backend.ir.problem import classify, geometry_of


@dataclass(frozen=True)
class Relayout:
    """A layout that an operand's producer is to write, in place of the one in the graph."""

    column_major: bool
    padded: bool


@dataclass(frozen=True, eq=False)
class Arrangement:
    label: str
    region: Region
    fusion: Fusion  # the region's, but for its outputs' layouts
    operands: tuple[Relayout | None, ...] = (None, None)

    def workload(self, values: Values) -> Workload:
        layouts = [layout_at(value_of(node), values) for node in self.region.arguments]
        for index, relayout in enumerate(self.operands):
            if relayout:
                shape = layouts[index].shape
                layouts[index] = Layout(
                    shape, matrix_strides(shape, self.fusion.product.a, relayout.column_major, relayout.padded)
                )
        return Workload(self.fusion, tuple(layouts))


def _needs_padding(node: Node, column_major: bool) -> bool:
    pitch = shape_of(value_of(node))[-2 if column_major else -1]
    return isinstance(pitch, int) and pitch * value_of(node).element_size() % ALIGNMENT != 0


def _is_column_major(layout: Layout) -> bool:
    return layout.strides[-1] != 1 and layout.strides[-2] == 1


def _repair(node: Node) -> Relayout | None:
    """A layout that TMA can read, for an operand that has none."""
    layout, dtype = layout_at(value_of(node)), DType.of(value_of(node).dtype)
    column_major = _is_column_major(layout)
    strides = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1 and stride != 1]
    if 1 in layout.strides[-2:] and not any(stride * dtype.size % ALIGNMENT for stride in strides):
        return None
    return Relayout(column_major, _needs_padding(node, column_major))


def _has_free_layout(node: Node) -> bool:
    """Whether a kernel of Inductor's writes the node for GEMMs alone, in whichever layout they ask for."""
    source = base(node)
    whole = bytes_of(value_of(source)) == bytes_of(value_of(node))
    return whole and is_generated(source) and all(r.target in GEMMS or is_generated(r) for r in readers(source))


def _has_free_readers(result: Node, region: Region) -> bool:
    """Whether all that read a result can take any strides."""
    users = outside_users(result, region.members)
    final = [reader for user in users for reader in (readers(user) if is_view(user) else [user])]
    return all(is_generated(reader) or reader.target in GEMMS for reader in final)


def _arrangements(region: Region, label: str, thorough: bool) -> Iterator[Arrangement]:
    fusion, operands = region.fusion, region.arguments[:2]
    repairs = tuple(map(_repair, operands))
    natural = Arrangement(label + ", operands realigned" * any(repairs), region, fusion, repairs)

    extents = region.members[region.gemm].extents
    pitches = [extents[1 if out.column_major else 2] * out.dtype.size for out in fusion.outputs]
    odd = [isinstance(pitch, int) and pitch % ALIGNMENT != 0 for pitch in pitches]
    if any(odd):
        outputs = tuple(replace(out, padded=pad) for out, pad in zip(fusion.outputs, odd, strict=True))
        yield replace(natural, label=natural.label + ", output padded", fusion=replace(fusion, outputs=outputs))
    yield natural
    if not thorough:
        return

    for index, node in enumerate(operands):
        if _has_free_layout(node):
            other = not _is_column_major(layout_at(value_of(node)))
            flipped = (*repairs[:index], Relayout(other, _needs_padding(node, other)), *repairs[index + 1 :])
            yield Arrangement(f"{label}, {'AB'[index]} transposed", region, fusion, flipped)
    if all(_has_free_readers(result, region) for result in region.results):
        outputs = tuple(replace(out, column_major=not out.column_major) for out in fusion.outputs)
        yield replace(natural, label=natural.label + ", output transposed", fusion=replace(fusion, outputs=outputs))


def _layout_surcharge(arrangement: Arrangement, values: Values) -> Surcharge:
    """What producers and consumers pay for layouts other than the graph's.

    A copy reads and writes the tensor in a launch of its own. A generated kernel takes padding for nothing, and is
    charged one more pass over a tensor that it must transpose on the way.
    """
    region, total = arrangement.region, Surcharge()

    def charge(node: Node, free: bool, transposed: bool) -> Surcharge:
        size = bytes_of(value_of(node), values)
        return Surcharge(size * transposed) if free else Surcharge(size * (2 + transposed), launches=1)

    for node, relayout in zip(region.arguments, arrangement.operands, strict=False):
        if relayout:
            transposed = relayout.column_major != _is_column_major(layout_at(value_of(node)))
            total += charge(node, _has_free_layout(node), transposed)
    for node, natural, output in zip(region.results, region.fusion.outputs, arrangement.fusion.outputs, strict=True):
        if output != natural:
            total += charge(node, _has_free_readers(node, region), output.column_major != natural.column_major)
    return total


def riding_surcharge(region: Region, longest: Region, survey: Survey, values: Values) -> Surcharge:
    """What neighbouring kernels pay to do the work that `region` leaves out."""
    moved, moved_anyway = (neighbours_traffic(r.members, longest.members, survey, values) for r in (region, longest))
    return Surcharge(max(moved - moved_anyway, 0))


def variants(
    regions: Sequence[Region], sizes: Sequence[Values], survey: Survey, thorough: bool
) -> dict[Variant, Arrangement]:
    """Raises UnsupportedError, with the first variant's reason, if there is none."""
    found: dict[Variant, Arrangement] = {}
    refusals: list[UnsupportedError] = []
    for region, label in zip(regions, ("whole", "short"), strict=False):
        for arrangement in _arrangements(region, label, thorough and region is regions[0]):
            try:
                workloads = tuple(map(arrangement.workload, sizes))
                for workload in workloads:
                    classify(workload.fusion, geometry_of(workload))
            except UnsupportedError as error:
                refusals.append(error)
                continue
            costs = (riding_surcharge(region, regions[0], survey, v) + _layout_surcharge(arrangement, v) for v in sizes)
            found[Variant(arrangement.label, workloads, tuple(costs))] = arrangement
    if not found:
        raise refusals[0]
    return found
