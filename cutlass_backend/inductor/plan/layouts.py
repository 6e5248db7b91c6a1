"""The layouts that Inductor could give a region's operands and results, and which of them are worth a race."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import Values, bytes_of, layout_at, shape_of, value_of
from cutlass_backend.inductor.aten.views import base
from cutlass_backend.inductor.graph.graph_info import is_generated
from cutlass_backend.inductor.graph.pending_view import Argument
from cutlass_backend.inductor.graph.region import Region
from cutlass_backend.inductor.graph.strides import StrideFreedom, makes_new_tensor
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Half, Layout, Workload, matrix_strides
from cutlass_backend.ir.product import Form

_FEW_ROWS = 64


@dataclass(frozen=True)
class Relayout:
    """A layout that an operand's producer is to write, in place of the one in the graph."""

    column_major: bool
    padded: bool
    by_copy: bool  # the producer keeps its layout, and a copy is made for us


@dataclass(frozen=True, eq=False)
class LayoutChoice:
    """A region, with the layouts in which its kernel is to read the operands and write the results."""

    label: str
    region: Region
    fusion: Fusion  # the region's, but for its outputs' layouts and the order of its operands
    operands: tuple[Relayout | None, ...] = (None, None)
    restored: frozenset[Node] = frozenset()  # results that are copied back into the graph's layout

    @property
    def is_natural(self) -> bool:
        """Whether every tensor keeps the layout that it has in the graph."""
        return self.fusion == self.region.fusion and not any(self.operands)

    def workload(self, values: Values) -> Workload:
        layouts = [layout_at(value_of(node), values) for node in self.region.arguments]
        for index, relayout in enumerate(self.operands):
            if relayout:
                shape, dtype = layouts[index].shape, (self.fusion.product.a, self.fusion.product.b)[index]
                layouts[index] = Layout(shape, matrix_strides(shape, dtype, relayout.column_major, relayout.padded))
        return Workload(self.fusion, tuple(layouts))


def is_column_major(operand: Argument) -> bool:
    strides = layout_at(value_of(operand)).strides
    return strides[-1] != 1 and strides[-2] == 1


def _laid_out(operand: Argument, column_major: bool, strides: StrideFreedom) -> Relayout:
    pitch = shape_of(value_of(operand))[-2 if column_major else -1]
    padded = isinstance(pitch, int) and pitch * value_of(operand).element_size() % ALIGNMENT != 0
    return Relayout(
        column_major, padded, not _has_free_layout(operand, column_major != is_column_major(operand), strides)
    )


def _repair(operand: Argument, is_b: bool, strides: StrideFreedom) -> Relayout | None:
    """A layout that TMA and WGMMA can read, for an operand that has none. WGMMA transposes 16-bit types only."""
    layout, dtype = layout_at(value_of(operand)), DType.of(value_of(operand).dtype)
    lies_well = 1 in layout.strides[-2:] if dtype.is_half else layout.strides[-2 if is_b else -1] == 1
    pitches = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1 and stride != 1]
    if lies_well and not any(stride * dtype.size % ALIGNMENT for stride in pitches):
        return None
    return _laid_out(operand, is_column_major(operand) if dtype.is_half else is_b, strides)


def _has_free_layout(operand: Argument, transposed: bool, strides: StrideFreedom) -> bool:
    """Whether a kernel of Inductor's writes the operand, and may do so in the layout that we ask for."""
    source = base(operand if isinstance(operand, Node) else operand.source)
    whole = bytes_of(value_of(source)) == bytes_of(value_of(operand))
    return whole and is_generated(source) and makes_new_tensor(source) and strides.allows(source, transposed)


def _with_padding(choice: LayoutChoice, strides: StrideFreedom) -> Iterator[LayoutChoice]:
    region, fusion = choice.region, choice.fusion
    extents = region.members[region.gemm].extents
    outputs = []
    for output in fusion.outputs:
        pitch = extents[1 if output.column_major else 2] * output.dtype.size
        outputs.append(
            replace(output, padded=isinstance(pitch, int) and pitch % ALIGNMENT != 0 and not output.reduction)
        )
    wholes = [output for output in outputs if output.half is not Half.RIGHT]
    changed = {result for result, output in zip(region.results, wholes, strict=False) if output.padded}
    padded = replace(
        choice,
        label=choice.label + ", output padded",
        fusion=replace(fusion, outputs=tuple(outputs)),
        restored=frozenset(changed - strides.paddable),
    )
    yield from [choice] if not changed else [choice, padded] if padded.restored else [padded, choice]


def _transposed(usual: LayoutChoice, label: str, strides: StrideFreedom) -> Iterator[LayoutChoice]:
    region, fusion, repairs = usual.region, usual.fusion, usual.operands
    for index, operand in enumerate(region.group.operands):
        flipped = _laid_out(operand, not is_column_major(operand), strides)
        if not flipped.by_copy and value_of(operand).element_size() == 2:
            operands = (*repairs[:index], flipped, *repairs[index + 1 :])
            yield LayoutChoice(f"{label}, {'AB'[index]} transposed", region, fusion, operands)
    is_simple = not any(output.half or output.reduction for output in fusion.outputs)
    if is_simple and strides.reorderable.issuperset(region.results):
        outputs = tuple(replace(out, column_major=not out.column_major) for out in fusion.outputs)
        yield replace(usual, label=usual.label + ", output transposed", fusion=replace(fusion, outputs=outputs))


def _has_few_rows(choice: LayoutChoice, sizes: Sequence[Values]) -> bool:
    """Rows as the kernel sees them. With a column-major output, those are the columns."""
    shapes = [choice.workload(values).output_layouts[0].shape[-2:] for values in sizes]
    seen = [shape[::-1] if choice.fusion.transposed else shape for shape in shapes]
    return any(rows <= _FEW_ROWS < columns for rows, columns in seen)


def layout_choices(
    region: Region, label: str, sizes: Sequence[Values], thorough: bool, strides: StrideFreedom
) -> Iterator[LayoutChoice]:
    """The likeliest to win comes first."""
    fusion, product = region.fusion, region.fusion.product
    natural = LayoutChoice(label, region, fusion)
    if not product.a.in_kernels or product.form is Form.SIBLINGS:
        yield natural
        return
    if product.form is not Form.SINGLE:
        yield from _with_padding(natural, strides)
        return
    repairs = tuple(_repair(operand, index == 1, strides) for index, operand in enumerate(region.group.operands))
    usual = LayoutChoice(label + ", operands realigned" * any(repairs), region, fusion, repairs)
    yield from _with_padding(usual, strides)
    if any(repairs):
        yield natural
    if not product.is_mixed and not region.reductions and _has_few_rows(usual, sizes):
        yield replace(usual, label=usual.label + ", swapped", fusion=replace(fusion, swapped=True))
    if thorough:
        yield from _transposed(usual, label, strides)
