"""Finds an operand that is gathered only for its GEMMs. A kernel can read the rows where they lie instead."""

from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten import rows
from cutlass_backend.inductor.aten.gemm_op import transposed
from cutlass_backend.inductor.aten.pending_view import Argument, PendingView
from cutlass_backend.inductor.aten.symbolic import bytes_of, same_shape, shape_of, strides_of, value_of
from cutlass_backend.inductor.aten.views import RESHAPES, readers
from cutlass_backend.inductor.graph.gemm_group import GemmGroup
from cutlass_backend.inductor.graph.graph_info import GraphInfo
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.operands import Role
from cutlass_backend.ir.product import Index

aten = torch.ops.aten

_OUT_OF_RANGE = 2**40


def _chain_to(operand: Node) -> list[Node]:
    """What may be a gather, then any mask on it, and then the views that lead to the operand."""
    chain = [operand]
    while chain[-1].target in (*RESHAPES, aten.permute.default):
        chain.append(chain[-1].all_input_nodes[0])
    if masked := rows.mask_of(chain[-1]):
        chain.append(masked.matrix)
    return chain[::-1]


def _is_transposed(chain: list[Node]) -> bool | None:
    """None unless the operand is the gathered matrix, or its transpose."""
    gathered, operand = ((*shape_of(value), *strides_of(value)) for value in map(value_of, (chain[0], chain[-1])))
    m, n, pitch, step = gathered
    return False if same_shape(operand, gathered) else True if same_shape(operand, (n, m, step, pitch)) else None


def _index(gather: rows.RowMove, masked: rows.Masked | None) -> Argument:
    """A masked row gets an index that is out of range, for which a kernel loads zeros."""
    if not masked:
        return gather.index
    widened = (torch.ops.prims.convert_element_type.default, (torch.int64,))
    steps = (aten.squeeze.dim, (1,)), widened, (aten.mul.Tensor, (_OUT_OF_RANGE,)), (aten.add.Tensor, (gather.index,))
    return PendingView(masked.mask, steps)


def _serves_only(chain: list[Node], group: GemmGroup, info: GraphInfo) -> bool:
    """Whether the gather would disappear if the group did it, and its source is still the same by then."""
    own = {*chain, *group.gemms}
    is_private = all(node not in info.claimed and own.issuperset(readers(node)) for node in chain)
    return is_private and info.segment[chain[0]] == info.segment[group.gemms[0]]


def with_gather(group: GemmGroup, info: GraphInfo) -> GemmGroup | None:
    first = group.parts[0]
    for side in "ab" if len(group.parts) == 1 else "a" * group.product.form.shares_a:
        operand = getattr(first, side)
        if not isinstance(operand.data, Node) or operand.scales:
            continue
        chain = _chain_to(operand.data)
        gather = rows.gather_of(chain[0])
        if not gather or (is_transposed := _is_transposed(chain)) is None or not _serves_only(chain, group, info):
            continue
        # A source that Inductor would compute in passing must be stored, which is no gain if it is the larger one.
        if not info.is_stored(gather.matrix) and bytes_of(value_of(gather.matrix)) >= bytes_of(value_of(chain[0])):
            continue
        role = Role.ROW_INDEX if is_transposed == (side == "b") else Role.K_INDEX
        index = _index(gather, rows.mask_of(chain[1]) if chain[1:] else None)
        data = transposed(gather.matrix) if is_transposed else gather.matrix
        gathered = replace(operand, data=data, **{role.value: index})
        product = replace(group.product, **{f"{side}_{role.value}": Index(DType.of(value_of(index).dtype))})  # type: ignore[arg-type]
        parts = tuple(replace(part, **{side: gathered}) for part in group.parts)
        return replace(group, product=product, parts=parts, prologue=tuple(chain), without_prologue=group)
    return None
