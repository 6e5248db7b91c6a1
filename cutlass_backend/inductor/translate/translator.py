"""Translates nodes of a graph into values of an epilogue."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import dropout, gemms, halves, heads, pointwise, rows
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView
from cutlass_backend.inductor.aten.symbolic import SYMBOLIC, concrete, same_shape, shape_of, value_of
from cutlass_backend.inductor.aten.views import is_view
from cutlass_backend.inductor.graph import tables
from cutlass_backend.inductor.graph.gemm_group import Factor, GemmGroup
from cutlass_backend.inductor.graph.index_map import IndexMap, piece_of
from cutlass_backend.inductor.graph.region import Rules
from cutlass_backend.inductor.translate.across import Across
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import MATRIX, ROWS, Half, Input
from cutlass_backend.ir.reduction import Combine


class Translator:
    """Each node is translated once, while the matcher grows a region. `extract` then copies out any part of that.

    A node has one value for each piece of its index map. A node in `absorbed` is computed, and not read from memory.
    """

    def __init__(self, group: GemmGroup, rules: Rules, absorbed: frozenset[Node] = frozenset()) -> None:
        self.group, self.rules, self.builder = group, rules, Builder()
        self.inputs: dict[tuple[Argument, Input], int] = {}  # with each one's position among the fusion's inputs
        self.values: dict[tuple[Node, Half | None], int] = {}
        self.across = Across(self.builder, self.inputs, rules.whole_rows)
        self._maps: dict[Node, IndexMap] = {}
        self._absorbed, self._device = absorbed, value_of(group.gemms[0]).device
        self._absorbed_values: dict[tuple[object, ...], int] = {}
        self._origins: dict[int, Callable[[Translator], int]] = {}  # for each input: how to read it in a translator

    def dtype_of(self, node: Argument) -> DType:
        return DType.of(value_of(node).dtype, any_library=not self.group.product.a.in_kernels)

    def add(self, node: Node, index_map: IndexMap) -> None:
        """Raises UnsupportedError if an epilogue cannot compute the node."""
        added = {}
        for piece in index_map.pieces:
            source = index_map.copied_from(node, piece)
            added[node, piece] = self.values[source] if source else self._compute(node, index_map, piece)
        self.values |= added
        self._maps[node] = index_map

    def extract(self, values: Sequence[int], absorbed: frozenset[Node]) -> tuple["Translator", list[int]]:
        """A translator with only what `values` depend on, and their numbers in it. It computes `absorbed` itself."""
        part, copies = Translator(self.group, self.rules, absorbed), dict[int, int]()
        needed = set(values)
        for index in range(max(needed, default=-1), -1, -1):
            needed.update(self.builder.nodes[index].args if index in needed else ())
        for index in sorted(needed):
            node = self.builder.nodes[index]
            if index in self._origins:
                copies[index] = self._origins[index](part)
            else:
                copies[index] = part.builder.add(replace(node, args=tuple(copies[arg] for arg in node.args)))
        return part, [copies[value] for value in values]

    def row_index(self, index: Node) -> int:
        """Makes the vector an input that no op reads, and returns its position."""
        return self._position(index, Input(self.dtype_of(index), ROWS))

    def _position(self, argument: Argument, read: Input) -> int:
        return self.inputs.setdefault((argument, read), len(self.inputs))

    def _compute(self, node: Node, index_map: IndexMap, piece: Half | None) -> int:
        if heads.is_moments(node):  # its value is the mean
            source = node.all_input_nodes[0]
            return self.across.reduced(self.values[source, None], self._maps[source], Combine.SUM, is_mean=True)
        if value_of(node).device != self._device:
            raise UnsupportedError("an op changes device")
        builder, read = self.builder, functools.partial(self._read, index_map=index_map, piece=piece)
        if node in self.group.adapters:
            return builder.constant(-0.0)
        if node in self.group.gemms:
            read = functools.partial(self._read_for_gemm, node, index_map=index_map, piece=piece)
            result = gemms.describe_op(node).emit(node, builder, read, self._product(node, piece))
        elif gather := rows.gather_of(node):
            return self._gathered(node, gather, index_map, piece)
        elif mask := dropout.mask_of(node):
            return self._mask(mask)
        elif combine := heads.combine_of(node):
            source = node.all_input_nodes[0]
            result = self.across.reduced(self.values[source, None], self._maps[source], combine, heads.is_mean(node))
        elif moments := heads.moments_of(node):
            source, result = moments.all_input_nodes[0], self.values[moments, None]
            if node.args[1] == 0:
                result = self.across.variance(
                    self.values[source, None], result, self._maps[source], heads.correction_of(moments)
                )
        elif pieces := heads.pieces_of(node):
            return self.across.joined([(self.values[x, None], self._maps[x]) for x in pieces], self.dtype_of(node))
        elif insertion := heads.insertion_of(node):
            inserted = self.values[insertion.piece, None], self._maps[insertion.piece]
            length = value_of(node).shape[-1]
            return self.across.inserted(inserted, read(insertion.into), insertion.places, length, self.dtype_of(node))
        elif halves.is_glu(node):
            linear, gate = (self.values[node.all_input_nodes[0], half] for half in Half)
            result = builder.apply("mul", linear, builder.apply("sigmoid", gate))
        else:
            result = pointwise.emit(node, builder, read)
        if self.group.adapters and self.group.sums.issuperset((node, *node.users)):
            return result  # it already holds the adapters' terms, which eager may keep in fp32
        if self.rules.round_every_op or self.dtype_of(node).is_fp8:
            return builder.cast(result, self.dtype_of(node))
        return builder.rounding(result, self.dtype_of(node))

    def _mask(self, mask: dropout.Mask) -> int:
        """Inductor compares in fp32, although the graph casts the numbers to the activations' type."""
        seed = PendingView(mask.seeds, ((torch.ops.aten.select.int, (0, mask.index)),))
        read = Input(DType.I64, draws=True, threshold=mask.threshold)
        result = self.builder.input(self._position(seed, read), DType.BOOL)
        self._origins.setdefault(result, lambda part: part._mask(mask))
        return result

    def _product(self, gemm: Node, piece: Half | None) -> int:
        """Summed products share one accumulator. One GEMM stands for it, and each of the others adds -0."""
        product, own = self.group.product, [each for each in self.group.gemms if each not in self.group.adapters]
        index = 1 if piece is Half.RIGHT else own.index(gemm)
        if product.form.sums_products and index:
            return self.builder.constant(-0.0)
        value = self.builder.accumulator(product.accumulator, index)
        return (
            self.builder.apply("mul", value, self._factor(self.group.factors[index])) if self.group.factors else value
        )

    def _factor(self, factor: Factor) -> int:
        read = Input(self.dtype_of(factor.vector), factor.axes)
        result = self.builder.input(self._position(factor.vector, read), read.dtype)
        self._origins.setdefault(result, lambda part: part._factor(factor))
        return result

    def _read(self, node: Node, index_map: IndexMap, piece: Half | None) -> int:
        """The value of an op's operand. `index_map` is the op's."""
        if (node, piece) in self.values:
            return self.across.moved(self.values[node, piece], self._maps[node].window, index_map.window)
        if (number := pointwise.constant_of(node)) is not None and self.group.product.a.in_kernels:
            dtype = value_of(node).dtype
            return self.builder.constant(number, DType.F32 if dtype is torch.float64 else DType.of(dtype))
        if node not in self._absorbed:
            return self._input(node, index_map, piece)
        key = (node, index_map.shape, index_map.order, index_map.window, piece)
        if key not in self._absorbed_values:
            self._absorbed_values[key] = (self._read_view if is_view(node) else self._compute)(node, index_map, piece)
        return self._absorbed_values[key]

    def _read_for_gemm(self, gemm: Node, node: Node, index_map: IndexMap, piece: Half | None) -> int:
        axes = gemms.describe_op(gemm).placed_inputs(gemm).get(node)
        if not axes:
            return self._read(node, index_map, piece)
        argument, read = piece_of(node, piece if axes[2] else None), Input(self.dtype_of(node), axes)
        result = self.builder.input(self._position(argument, read), read.dtype)
        self._origins.setdefault(result, lambda part: part._read_for_gemm(gemm, node, index_map, piece))
        return result

    def _gathered(self, node: Node, gather: rows.RowMove, index_map: IndexMap, piece: Half | None) -> int:
        is_whole = same_shape(shape_of(value_of(piece_of(node, piece))), index_map.shape)
        if not (index_map.is_matrix and is_whole and self.rules.aux_inputs):
            return self._input(node, index_map, piece)
        read = Input(self.dtype_of(node), MATRIX, row_index=self.row_index(gather.index))
        return self.builder.input(self._position(piece_of(gather.matrix, piece), read), read.dtype)

    def _read_view(self, view: Node, index_map: IndexMap, piece: Half | None) -> int:
        source = view.all_input_nodes[0]
        if not piece and (half := halves.half_of(view)):
            return self._read(source, index_map, half)
        before = None if piece else index_map.reshaped(shape_of(value_of(source)))
        return self._read(source, before, None) if before else self._input(view, index_map, piece)

    def _input(self, node: Node, index_map: IndexMap, piece: Half | None) -> int:
        argument = piece_of(node, piece)
        value = value_of(argument)
        if isinstance(value, SYMBOLIC):
            concrete(value)  # raises if it depends on the data
            read = Input(DType.F32 if isinstance(value, torch.SymFloat) else DType.I64, by_value=True)
        elif not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_neg() or value.is_conj():
            raise UnsupportedError("an operand is not a plain tensor")
        elif value.device == self._device and index_map.window:
            argument, axes = tables.in_window(argument, index_map)
            read = Input(self.dtype_of(argument), axes)
        elif value.device == self._device:
            read = Input(self.dtype_of(argument), index_map.locate(value))
        elif value.device.type == "cpu" and value.dim() == 0 and self.rules.host_tensors:
            if pointwise.is_cast(node) and value.dtype is torch.float32:  # a Python float that Dynamo made an input
                return self.builder.cast(self._input(node.all_input_nodes[0], index_map, piece), DType.F32)
            read = Input(DType.F32 if value.dtype is torch.float64 else DType.of(value.dtype).wide, by_value=True)
        else:
            raise UnsupportedError("an operand is on another device")
        is_the_gemms_own = any(node in gemms.side_inputs(each) for each in self.group.gemms)
        if read.axes[1] and not self.rules.aux_inputs and not is_the_gemms_own:
            raise UnsupportedError("aux_inputs=False")
        result = self.builder.input(self._position(argument, read), read.dtype)
        self._origins.setdefault(result, lambda part: part._read(node, index_map, piece))
        return result
