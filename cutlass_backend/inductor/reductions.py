"""Reads ATen's reductions as partial results for an epilogue, and writes the small reduction that finishes them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.frame import Frame
from cutlass_backend.inductor.symbolic import is_static, named_arguments, shape_of, value_of
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Output
from cutlass_backend.ir.reduction import Combine, Reduction

aten = torch.ops.aten

_MEANS = (aten.mean.default, aten.mean.dim)
_MOMENTS = aten.var_mean.correction
_WITH_INDICES = (aten.max.dim, aten.min.dim)
COMBINES: dict[object, Combine] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, *_MEANS, _MOMENTS), Combine.SUM),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), Combine.PRODUCT),
    **dict.fromkeys((aten.amax.default, aten.max.default, aten.max.dim), Combine.MAX),
    **dict.fromkeys((aten.amin.default, aten.min.default, aten.min.dim), Combine.MIN),
}
_FINISHERS = {Combine.SUM: aten.sum.dim_IntList, Combine.MAX: aten.amax.default, Combine.MIN: aten.amin.default}


@dataclass(frozen=True)
class Reduced:
    """A reduction of a value in the epilogue. Over rows, it runs over the batch too."""

    node: Node
    frame: Frame  # of its source
    rows: bool
    columns: bool

    @staticmethod
    def of(node: Node, frame: Frame) -> "Reduced":
        source = value_of(node.args[0])
        if not is_static(source) or not source.is_floating_point():
            raise UnsupportedError("only floats with static shapes are reduced")
        if node.target in _WITH_INDICES and any(user.args[1:] != (0,) for user in node.users):
            raise UnsupportedError("its indices are used")
        named = named_arguments(node).get("dim")
        dims = {
            dim % max(source.dim(), 1) for dim in ([named] if isinstance(named, int) else named or range(source.dim()))
        }
        reduced, kept = [dim for dim in frame.order if dim in dims], [dim for dim in frame.order if dim not in dims]
        if reduced and not kept:
            return Reduced(node, frame, rows=True, columns=True)
        if reduced and frame.axes and kept == sorted(kept) and frame.axes[2] in (kept, reduced):
            return Reduced(node, frame, rows=frame.axes[2] == kept, columns=frame.axes[2] == reduced)
        raise UnsupportedError("it runs over neither all rows nor all columns")

    @property
    def source(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def has_variance(self) -> bool:
        return self.node.target is _MOMENTS

    @property
    def results(self) -> list[Node]:
        """The tensors that it gives."""
        if isinstance(value_of(self.node), torch.Tensor):
            return [self.node]
        return [user for user in self.node.users if user.target is operator.getitem]

    @property
    def output(self) -> Output:
        """Each of its tensors of partial results. A warp's stores are adjacent in this layout."""
        reduction = Reduction(COMBINES[self.node.target], over_rows=not self.columns)
        return Output(DType.F32, column_major=self.columns and not self.frame.doubled, reduction=reduction)

    def terms(self, builder: Builder, value: int) -> list[int]:
        """What is reduced, for each tensor of partial results."""
        if dtype := named_arguments(self.node).get("dtype"):
            if not DType.of(dtype).is_float:
                raise UnsupportedError("only floats are reduced")
            value = builder.cast(value, DType.of(dtype))
        if not self.has_variance:
            return [value]
        # The two moments cancel to within about 2^-23 of the mean's square. Rounding to bf16 has already added more.
        if builder.nodes[value].dtype is not DType.BF16 or self._count <= self._correction:
            raise UnsupportedError("a variance is taken from sums only for values that were rounded to bfloat16")
        return [value, builder.apply("mul", value, value)]

    @property
    def _count(self) -> int:
        kept = math.prod(shape_of(value_of(self.results[0])))
        return int(math.prod(shape_of(value_of(self.source))) // kept)

    @property
    def _correction(self) -> float:
        correction = named_arguments(self.node)["correction"]
        return 1 if correction is None else float(correction)

    def finish(self, partials: Sequence[Node], call: Callable[..., Node]) -> dict[Node, Node]:
        """A replacement for each of its results. `call` adds a node to the graph."""
        totals = [self._total(partial, call) for partial in partials]
        if self.node.target in _MEANS or self.has_variance:
            totals = [call(aten.div.Tensor, total, self._count) for total in totals]
        if self.has_variance:
            mean, squares = totals
            spread = call(aten.sub.Tensor, squares, call(aten.mul.Tensor, mean, mean))
            variance = call(aten.relu.default, spread)
            totals = [call(aten.mul.Tensor, variance, self._count / (self._count - self._correction)), mean]
        replacements = {}
        for result in self.results:
            total, wanted = totals[0 if result is self.node else value_of(result.args[1])], value_of(result)
            if wanted.dtype is not torch.float32:
                total = call(torch.ops.prims.convert_element_type.default, total, wanted.dtype)
            replacements[result] = call(aten.reshape.default, total, list(shape_of(wanted)))
        return replacements

    def _total(self, partial: Node, call: Callable[..., Node]) -> Node:
        last, combine = value_of(partial).dim() - 1, COMBINES[self.node.target]
        dims = [*range(last)] * self.rows + [last] * self.columns
        if combine in _FINISHERS:
            return call(_FINISHERS[combine], partial, dims)
        for dim in reversed(dims):
            partial = call(aten.prod.dim_int, partial, dim)
        return partial
