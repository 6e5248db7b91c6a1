"""The limits of `lean` on groups, gathers and scatters, with which a mixture of experts routes its tokens."""

from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.operands import Role, Slot
from cutlass_backend.ir.problem import Align, OperandLayout, Problem
from cutlass_backend.ir.product import Form, Ragged
from cutlass_backend.kernels import hopper
from cutlass_backend.kernels.spec import Tiling

MAX_GROUPS = 1024  # each takes 8 bytes of shared memory

_FORMS = {Ragged.ROWS: (Form.SINGLE, Form.GATED, Form.SUMMED), Ragged.K: (Form.SINGLE,)}

# The index that an operand may have, for each kind of groups.
_INDICES = {
    None: [Slot(side, role) for side in ("a", "b") for role in (Role.ROW_INDEX, Role.K_INDEX)],
    Ragged.ROWS: [Slot("a", Role.ROW_INDEX)],
    Ragged.K: [Slot("a", Role.K_INDEX), Slot("b", Role.K_INDEX)],
}


def _check_groups(problem: Problem) -> None:
    product = problem.product
    assert product.groups
    if product.groups.count > MAX_GROUPS:
        raise UnsupportedError(f"it has {product.groups.count} groups, and the limit is {MAX_GROUPS}")
    if product.form not in _FORMS[product.groups.ragged] or product.is_mixed:
        raise UnsupportedError("it has no grouped kernel of this form")
    if any(output.reduction for output in problem.outputs):
        raise UnsupportedError("it has no reductions in a grouped kernel")
    # A group may start anywhere, but TMA starts within a line only on a multiple of 16 bytes.
    is_ragged_k = product.ragged is Ragged.K
    if is_ragged_k and hopper.promotes(product):  # it starts earlier, and clears the terms that it does not want
        return
    if problem.a.k_major == is_ragged_k or (is_ragged_k and problem.b.k_major):
        raise UnsupportedError("an operand is contiguous along the axis that the offsets cut")


def _check_gather(problem: Problem) -> None:
    product = problem.product
    slot, *others = product.index_slots
    layout: OperandLayout = getattr(problem, slot.side)
    is_shared = product.form is Form.GATED and slot.side == "a"
    if others or slot not in _INDICES[product.ragged] or not (product.form is Form.SINGLE or is_shared):
        raise UnsupportedError("it cannot gather these operands")
    if product.is_mixed or product.a is DType.F32:  # only TMA rounds to TF32
        raise UnsupportedError(f"it cannot gather an operand of a {product} product")
    if layout.k_major != (slot.role is Role.ROW_INDEX) or layout.whole < ALIGNMENT:
        raise UnsupportedError(f"what an index selects must be contiguous, and a multiple of {ALIGNMENT} bytes")


def _check_epilogue(problem: Problem) -> None:
    gathered = [each for each in problem.inputs if each.row_index is not None]
    scattered = [each for each in problem.outputs if each.row_index is not None]
    if (gathered or not all(each.cached for each in scattered)) and problem.product.form.separate_outputs:
        raise UnsupportedError("siblings cannot gather or scatter")
    if problem.product.groups and any(output.by_head or output.cached for output in problem.outputs):
        raise UnsupportedError("a grouped kernel cannot write attention's layout")
    if len(scattered) > 1:
        raise UnsupportedError("it scatters only one output")
    if not all(each.align is Align.WHOLE for each in gathered) or not all(each.has_aligned_rows for each in scattered):
        raise UnsupportedError(f"rows that are gathered or scattered must be multiples of {ALIGNMENT} bytes")


def accept(problem: Problem) -> Problem:
    """Raises UnsupportedError past a limit. Only a gathered operand keeps the length of its lines in the problem."""
    if problem.product.groups:
        _check_groups(problem)
    if problem.product.index_slots:
        _check_gather(problem)
    _check_epilogue(problem)
    gathered = {slot.side: getattr(problem, slot.side) for slot in problem.product.index_slots}
    return replace(hopper.with_ragged_ends(problem), **gathered)


def allows(problem: Problem, tiling: Tiling) -> bool:
    product = problem.product
    for side, role in product.index_slots:
        rows, sharers = (tiling.tile_m, tiling.cluster_n) if side == "a" else (tiling.tile_n, tiling.cluster_m)
        # Only TMA can multicast, and three consumers leave the producer too few registers to gather.
        if sharers > 1 or hopper.consumers(tiling) == 3 or (role is Role.K_INDEX and rows % 64):
            return False
    return product.is_dense or not tiling.splits_k
