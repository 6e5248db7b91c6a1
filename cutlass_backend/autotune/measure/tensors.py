"""Random tensors to check and time kernels on."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.autotune.measure.routing import Indices, Offsets, Squares
from cutlass_backend.ir import int4
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import Fusion, Layout, Workload, multiplied_shapes
from cutlass_backend.ir.operands import Arguments, Operand, Part, Role

_FEW = 256  # rows or columns
_RANGES = {DType.BOOL: (0, 2), DType.I8: (-8, 9), DType.I4: (-(2**31), 2**31), DType.U4: (0, 256)}

# What a tensor holds: routing, or random values for a sum of some number of terms. B asks for K terms, and is scaled
# so that the product's elements are near 1. Every other tensor asks for 1.
Content = int | Offsets | Indices | Squares
Request = tuple[DType, Layout, Content]


def _contents(part: Part[Layout]) -> Part[Content]:
    shapes = part.map(lambda layout: layout.shape)
    (*_, m, k), _ = multiplied_shapes(shapes)
    (*_, a_rows, a_terms), (*_, b_terms, b_rows) = shapes.a.data, shapes.b.data
    offsets, norm = Offsets(m if len(shapes.b.data) == 3 else k), len(shapes.a.norm or ()) == 2
    a = Operand[Content](1, 1, Indices(a_rows), Indices(a_terms), offsets, Squares() if norm else 1, adapter=1)
    scales, rank = k if int4.is_packed(shapes.b.data) else 1, (shapes.a.adapter or [1])[-1]
    return Part(a, Operand[Content](k, scales, Indices(b_rows), Indices(b_terms), adapter=rank))


def _input_contents(fusion: Fusion, layouts: Arguments[Layout]) -> list[Content]:
    """An index that serves several tensors must fit the shortest."""
    lengths: list[list[int]] = [[] for _ in fusion.inputs]
    for read, layout in zip(fusion.inputs, layouts.inputs, strict=True):
        if read.row_index is not None:
            lengths[read.row_index].append(layout.shape[0])
    for place, (output, layout) in enumerate(zip(fusion.outputs, layouts.outputs, strict=True)):
        if output.row_index is not None:
            sibling = place * fusion.copies // len(fusion.outputs)
            index = sibling * len(fusion.inputs) // fusion.copies + output.row_index
            lengths[index].append(math.prod(layouts.inputs[index].shape) if output.cached else layout.shape[0])
    return [Indices(min(each)) if each else 1 for each in lengths]


class Tensors:
    """Hands the same tensors to every contender that asks for the same layouts. The user's random state is untouched.

    If `exact`, floats are multiples of a power of two with about six significant bits. Their products then sum exactly
    in fp32, in any order, so that a reference can be held to a tight tolerance. But they draw less power than real
    data, and at the power limit a GEMM runs a tenth faster on them. Such a store also has skewed groups, which reach a
    kernel's rare paths. Any other has even ones.
    """

    def __init__(self, device: torch.device, exact: bool = True, warm: "Tensors | None" = None) -> None:
        self.device, self._exact, self._warm = device, exact, warm
        self._made: dict[tuple[Request, int], Tensor] = {}
        # Of the last workload's tensors: those that a model would read from memory, and those that it may find in L2.
        self.cold_bytes = self.warm_bytes = 0

    def cold_copy(self) -> "Tensors":
        """A store with cold tensors of its own, which shares the warm ones with this."""
        return Tensors(self.device, self._exact, self if self.warm_bytes else None)

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)

    def take(self, requests: Sequence[Request]) -> list[Tensor]:
        """A distinct tensor for each request."""
        seen: Counter[Request] = Counter()
        taken = []
        for request in requests:
            key = (request, seen[request])
            seen[request] += 1
            _, _, content = request
            store = self._warm if self._warm and (content == 1 or not isinstance(content, int)) else self
            if key not in store._made:
                store._made[key] = store._make(*request)
                if request[:2] == (DType.BOOL, Layout()):  # flags alternate, so that the check sees both branches
                    store._made[key].fill_(seen[request] % 2)
            taken.append(store._made[key])
        return taken

    def arguments(self, workload: Workload) -> list[Any]:
        """The operands, the inputs and the outputs."""
        fusion, product = workload.fusion, workload.fusion.product
        layouts = fusion.arguments([*workload.layouts, *workload.output_layouts])
        dtypes, parts = product.dtypes.by_slot(), []
        for part in layouts.parts:
            contents = _contents(part).by_slot()
            parts.append({slot: (dtypes[slot], layout, contents[slot]) for slot, layout in part.by_slot().items()})
        # All parts have the same groups, and may have the same `a`.
        shared = [s for s in product.slots if s.role is Role.OFFSETS or (s.side == "a" and product.form.shares_a)]
        shared = [s for s in shared if not (s.role is Role.ADAPTER and product.form.separate_outputs)]
        own = [(i, slot) for i in range(product.parts) for slot in product.slots if not i or slot not in shared]
        inputs = zip(
            (read.dtype for read in fusion.inputs), layouts.inputs, _input_contents(fusion, layouts), strict=True
        )
        outputs = [(out.dtype, layout, 1) for out, layout in zip(fusion.outputs, layouts.outputs, strict=True)]
        tensors = iter(self.take([*(parts[i][slot] for i, slot in own), *inputs, *outputs]))
        made = {place: next(tensors) for place in own}
        given, written = ([next(tensors) for _ in group] for group in (fusion.inputs, fusion.outputs))

        # B is a weight or a saved activation. With few rows or columns, either operand may be the weight.
        a, b = ([tensor for (_, slot), tensor in made.items() if slot == (side, Role.DATA)] for side in "ab")
        sides = (a[0].shape[-2], int4.matrix_shape(b[0].shape)[1] if product.b.is_int4 else b[0].shape[-1])
        cold, warm = (a + b, []) if min(sides) <= min(_FEW, max(sides) // 4) else (b, a + given + written)
        self.cold_bytes, self.warm_bytes = (sum(tensor.nbytes for tensor in group) for group in (cold, warm))
        values = [
            (1.5 if read.dtype.is_float else 1) if read.by_value else tensor
            for read, tensor in zip(fusion.inputs, given, strict=True)
        ]
        operands = [made[0 if slot in shared else i, slot] for i in range(product.parts) for slot in product.slots]
        return [*operands, *values, *written]

    def _make(self, dtype: DType, layout: Layout, content: Content) -> Tensor:
        offset = 0 if layout.aligned else 1
        span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        flat = torch.empty(offset + span, dtype=torch.float16 if dtype.is_fp8 else dtype.native, device=self.device)
        if not isinstance(content, int):
            tensor = flat.as_strided(layout.shape, layout.strides, offset)
            return tensor.copy_(content.make(tensor.numel(), self._exact).view(layout.shape))
        if dtype.is_float:
            exponent = 4 + min(round(math.log2(content) / 2), 5 if dtype.is_fp8 else 8)
            flat.normal_(0, 16, generator=self._generator)
            (flat.round_() if self._exact else flat).mul_(2.0**-exponent)
        elif dtype.native.is_complex:
            flat.normal_(0, content**-0.5, generator=self._generator)
        else:
            flat.random_(*_RANGES.get(dtype, (1, 8)), generator=self._generator)
        return flat.to(dtype.native).as_strided(layout.shape, layout.strides, offset)
