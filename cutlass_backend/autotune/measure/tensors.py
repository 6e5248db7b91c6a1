"""Random tensors to check and time kernels on."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import Layout, Workload
from cutlass_backend.ir.operands import Arguments, Part

_FEW = 256  # rows or columns
_RANGES = {DType.BOOL: (0, 2), DType.I8: (-8, 9)}

# A tensor's type and layout, and a number of terms. B asks for K terms, and is scaled so that the product's elements
# are near 1. Every other tensor asks for 1.
Request = tuple[DType, Layout, int]


class Tensors:
    """Hands the same tensors to every contender that asks for the same layouts. The user's random state is untouched.

    If `exact`, floats are multiples of a power of two with about six significant bits. Their products then sum exactly
    in fp32, in any order, so that a reference can be held to a tight tolerance. But they draw less power than real
    data, and at the power limit a GEMM runs a tenth faster on them.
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
            _, _, terms = request
            store = self._warm if self._warm and terms == 1 else self
            if key not in store._made:
                store._made[key] = store._make(*request)
            taken.append(store._made[key])
        return taken

    def arguments(self, workload: Workload) -> list[Any]:
        """The operands, the inputs and the outputs."""
        fusion, product = workload.fusion, workload.fusion.product
        layouts = fusion.arguments([*workload.layouts, *workload.output_layouts])
        lefts: list[Request] = [(product.a, part.a.data, 1) for part in layouts.parts]
        lefts = lefts[:1] if product.form.shares_a else lefts
        rights = [(product.b, part.b.data, part.a.data.shape[-1]) for part in layouts.parts]
        inputs = [(read.dtype, layout, 1) for read, layout in zip(fusion.inputs, layouts.inputs, strict=True)]
        outputs = [(out.dtype, layout, 1) for out, layout in zip(fusion.outputs, layouts.outputs, strict=True)]
        tensors = iter(self.take([*lefts, *rights, *inputs, *outputs]))
        a, b, given, written = ([next(tensors) for _ in group] for group in (lefts, rights, inputs, outputs))

        # B is a weight or a saved activation. With few rows or columns, either operand may be the weight.
        sides = (a[0].shape[-2], b[0].shape[-1])
        cold, warm = (a + b, []) if min(sides) <= min(_FEW, max(sides) // 4) else (b, a + given + written)
        self.cold_bytes, self.warm_bytes = (sum(tensor.nbytes for tensor in group) for group in (cold, warm))
        values = (
            (1.5 if read.dtype.is_float else 1) if read.by_value else tensor
            for read, tensor in zip(fusion.inputs, given, strict=True)
        )
        return Arguments[Any](tuple(map(Part.of, itertools.cycle(a), b)), tuple(values), tuple(written)).flat()

    def _make(self, dtype: DType, layout: Layout, terms: int) -> Tensor:
        offset = 0 if layout.aligned else 1
        span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        flat = torch.empty(offset + span, dtype=torch.float16 if dtype.is_fp8 else dtype.native, device=self.device)
        if dtype.is_float:
            exponent = 4 + min(round(math.log2(terms) / 2), 5 if dtype.is_fp8 else 8)
            flat.normal_(0, 16, generator=self._generator)
            (flat.round_() if self._exact else flat).mul_(2.0**-exponent)
        elif dtype.native.is_complex:
            flat.normal_(0, terms**-0.5, generator=self._generator)
        else:
            flat.random_(*_RANGES.get(dtype, (1, 8)), generator=self._generator)
        return flat.to(dtype.native).as_strided(layout.shape, layout.strides, offset)
