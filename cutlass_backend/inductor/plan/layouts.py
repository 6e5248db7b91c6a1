"""The layouts that Inductor could give a region's operands and results, and which of them are worth a race."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from cutlass_backend.inductor.aten.pending_view import Argument, base_of
from cutlass_backend.inductor.aten.symbolic import Values, bytes_of, layout_at, shape_of, value_of
from cutlass_backend.inductor.compat import fake_mode_of
from cutlass_backend.inductor.graph.graph_info import is_generated
from cutlass_backend.inductor.graph.region import Region
from cutlass_backend.inductor.graph.strides import StrideFreedom, makes_new_tensor
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import Fusion, Layout, Workload, is_aligned, matrix_strides
from cutlass_backend.ir.problem import FEW_ROWS


@dataclass(frozen=True)
class Relayout:
    """A layout in which an operand is to be written, in place of the one that it has in the graph."""

    column_major: bool
    padded: bool
    by_copy: bool  # its producer keeps its layout, and a copy is made for us

    def strides(self, operand: Argument, shape: Sequence[int]) -> tuple[int, ...]:
        return matrix_strides(shape, _dtype(operand), self.column_major, self.padded)


@dataclass(frozen=True, eq=False)
class LayoutChoice:
    """A region, with the layouts in which its kernel is to read the operands and write the results."""

    label: str
    region: Region
    fusion: Fusion  # the region's, but for its outputs' layouts and which operand the kernel takes first
    relayouts: Mapping[int, Relayout] = field(default_factory=dict)  # by position among the region's arguments
    restored: frozenset[Node] = frozenset()  # the results that are copied back into the graph's layout

    @property
    def is_natural(self) -> bool:
        """Whether every tensor keeps the layout that it has in the graph."""
        return self.fusion == self.region.fusion and not self.relayouts

    def wanted_values(self) -> list[Any]:
        """A fake tensor or a number for each of the region's arguments, in the layouts that the kernel is to read."""
        arguments = self.region.arguments
        values = [*map(value_of, arguments)]
        for index, relayout in self.relayouts.items():
            with fake_mode_of(values[index]):
                shape = values[index].shape
                values[index] = values[index].new_empty_strided(shape, relayout.strides(arguments[index], shape))
        return values

    def workload(self, values: Values) -> Workload:
        arguments = self.region.arguments
        layouts = [layout_at(value_of(argument), values) for argument in arguments]
        for index, relayout in self.relayouts.items():
            shape = layouts[index].shape
            layouts[index] = Layout(shape, relayout.strides(arguments[index], shape))
        return Workload(self.fusion, tuple(layouts))


def _dtype(operand: Argument) -> DType:
    return DType.of(value_of(operand).dtype)


def is_column_major(operand: Argument) -> bool:
    strides = layout_at(value_of(operand)).strides
    return strides[-1] != 1 and strides[-2] == 1


def _laid_out(operand: Argument, column_major: bool, strides: StrideFreedom) -> Relayout:
    """The operand's producer writes the new layout itself if Inductor generates it, and if no reader could tell."""
    pitch = shape_of(value_of(operand))[-2 if column_major else -1]
    source = base_of(operand)
    is_whole = bytes_of(value_of(source)) == bytes_of(value_of(operand))
    is_free = is_whole and is_generated(source) and makes_new_tensor(source)
    is_free = is_free and strides.allows(source, transposed=column_major != is_column_major(operand))
    return Relayout(column_major, isinstance(pitch, int) and not is_aligned(pitch, _dtype(operand)), not is_free)


def _realigned(operand: Argument, k_dim: int, strides: StrideFreedom) -> Relayout | None:
    """A layout that TMA and WGMMA can read, for an operand that has none. WGMMA transposes 16-bit types only."""
    layout, dtype = layout_at(value_of(operand)), _dtype(operand)
    lies_well = 1 in layout.strides[-2:] if dtype.is_half else layout.strides[k_dim] == 1
    pitches = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1 and stride != 1]
    if lies_well and all(is_aligned(pitch, dtype) for pitch in pitches):
        return None
    return _laid_out(operand, is_column_major(operand) if dtype.is_half else k_dim == -2, strides)


def _with_padding(choice: LayoutChoice, strides: StrideFreedom) -> list[LayoutChoice]:
    """The choice, and its twin with aligned outputs. The twin comes first unless it needs a copy."""
    region, fusion = choice.region, choice.fusion
    _, m, n = region.members[region.gemm].extents
    outputs = []
    for output in fusion.outputs:
        pitch = m if output.column_major else n
        is_odd = isinstance(pitch, int) and not is_aligned(pitch, output.dtype)
        outputs.append(replace(output, padded=is_odd and not (output.reduction or output.in_place)))
    fusion = replace(fusion, outputs=tuple(outputs))
    changed = frozenset(result for result, output in region.outputs_by_result(fusion).items() if output.padded)
    padded = replace(choice, label=f"{choice.label}, output padded", fusion=fusion, restored=changed - strides.paddable)
    return [choice] if not changed else [choice, padded] if padded.restored else [padded, choice]


def _transposed(usual: LayoutChoice, label: str, strides: StrideFreedom) -> Iterator[LayoutChoice]:
    region, fusion = usual.region, usual.fusion
    (positions,) = fusion.positions.parts
    for name, index in (("A", positions.a.data), ("B", positions.b.data)):
        operand = region.arguments[index]
        flipped = _laid_out(operand, not is_column_major(operand), strides)
        if not flipped.by_copy and _dtype(operand).is_half:
            yield LayoutChoice(f"{label}, {name} transposed", region, fusion, {**usual.relayouts, index: flipped})
    is_simple = not any(output.half or output.reduction or output.in_place for output in fusion.outputs)
    if is_simple and strides.reorderable.issuperset(region.results):
        outputs = tuple(replace(out, column_major=not out.column_major) for out in fusion.outputs)
        yield replace(usual, label=f"{usual.label}, output transposed", fusion=replace(fusion, outputs=outputs))


def _has_few_rows(choice: LayoutChoice, sizes: Sequence[Values]) -> bool:
    """Rows as the kernel sees them. With a column-major output, those are the columns."""
    shapes = [choice.workload(values).output_layouts[0].shape[-2:] for values in sizes]
    seen = [shape[::-1] if choice.fusion.transposed else shape for shape in shapes]
    return any(rows <= FEW_ROWS < columns for rows, columns in seen)


def layout_choices(
    region: Region, label: str, sizes: Sequence[Values], thorough: bool, strides: StrideFreedom
) -> Iterator[LayoutChoice]:
    """The likeliest to win comes first. Only a single, direct product has its operands laid out anew."""
    fusion, product = region.fusion, region.fusion.product
    natural = LayoutChoice(label, region, fusion)
    if not product.a.in_kernels or product.parts > 1 or not fusion.is_direct:
        yield from _with_padding(natural, strides) if product.a.in_kernels and not fusion.has_heads else [natural]
        is_block_scaled = product.a_scales and product.parts == 1 and not (fusion.has_heads or fusion.indexes_rows)
        if is_block_scaled and not region.reductions and _has_few_rows(natural, sizes):
            yield replace(natural, label=f"{label}, swapped", fusion=replace(fusion, swapped=True))
        return
    (positions,) = fusion.positions.parts
    k_dims = {positions.a.data: -1, positions.b.data: -2}
    realigned = {i: new for i, k_dim in k_dims.items() if (new := _realigned(region.arguments[i], k_dim, strides))}
    usual = LayoutChoice(label + ", operands realigned" * bool(realigned), region, fusion, realigned)
    yield from _with_padding(usual, strides)
    if realigned:
        yield natural
    if not product.is_mixed and not region.reductions and _has_few_rows(usual, sizes):
        yield replace(usual, label=f"{usual.label}, swapped", fusion=replace(fusion, swapped=True))
    if thorough:
        yield from _transposed(usual, label, strides)
