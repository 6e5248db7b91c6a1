"""`Program.choose` as a table: for each range of sizes, a kernel and a tile order."""

import functools
import itertools
import math
from dataclasses import dataclass, fields, replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.native.signature import Signature, problems
from cutlass_backend.ir.problem import Sizes, covers, geometry_of
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.family import Compiler
from cutlass_backend.kernels.spec import Binary, Device, TileOrder
from cutlass_backend.runtime.program import Program

# The lengths of the dynamic axis at which the program is asked: four to an octave, up to 2^20.
_LENGTHS = sorted({round(2 ** (step / 4)) for step in range(81)})


@dataclass(frozen=True)
class Row:
    up_to: float  # batch * M * N * K
    binary: Binary
    order: TileOrder


@dataclass(frozen=True)
class Table:
    rows: tuple[Row, ...]
    declined: tuple[Sizes, ...]  # sizes that the program would give to cuBLAS. The table gives them the nearest kernel


def can_embed(contender: str) -> bool:
    """Whether its kernels are cubins for the shared launcher."""
    return contender in FAMILIES and FAMILIES[contender].compiler is Compiler.NVRTC


def _check(program: Program, signature: Signature) -> None:
    """Raises UnsupportedError unless each of the program's kernels is right for every call."""
    for choice in program.choices:
        if not choice.winner:
            raise UnsupportedError(f"Inductor is faster at {choice.sizes}; tune_sizes can name the sizes that matter")
        if not choice.binary or not can_embed(choice.binary.spec.family):
            raise UnsupportedError(f"its winner, {choice.winner}, needs a library of its own")
        if not all(covers(choice.binary.spec.problem, problem) for problem in problems(signature)):
            raise UnsupportedError("its kernel needs alignment or strides that some of its dynamic sizes do not give")


def _sizes_to_ask(program: Program, signature: Signature) -> list[Sizes]:
    """Those that were tuned, and a range of lengths along one dynamic axis. The smallest come first."""
    tuned = [choice.sizes for choice in program.choices]
    seen = [geometry_of(signature.at(point)).sizes for point in signature.points()]
    dynamic = [axis.name for axis in fields(Sizes) if len({getattr(sizes, axis.name) for sizes in seen}) > 1]
    axis = "m" if "m" in dynamic else next(iter(dynamic), None)
    others = [replace(tuned[0], **{axis: length}) for length in _LENGTHS] if axis else []
    return sorted({sizes.volume: sizes for sizes in (*others, *tuned)}.values(), key=lambda sizes: sizes.volume)


@functools.cache
def tabulate(program: Program, signature: Signature, device: Device) -> Table:
    """Any row can run any call, so the table decides only the speed. Raises UnsupportedError if there is none."""
    _check(program, signature)
    problem, asked = next(iter(problems(signature))), _sizes_to_ask(program, signature)
    unraced = replace(program, choices=tuple(replace(choice, speedup=None) for choice in program.choices))
    bounds = [math.sqrt(below.volume * above.volume) for below, above in itertools.pairwise(asked)]
    rows: list[Row] = []
    for sizes, bound in zip(asked, [*bounds, math.inf], strict=True):
        choice = unraced.choose(problem, sizes, device)
        assert choice and choice.binary
        if rows and (rows[-1].binary, rows[-1].order) == (choice.binary, choice.order):
            rows.pop()
        rows.append(Row(bound, choice.binary, choice.order))
    return Table(tuple(rows), tuple(sizes for sizes in asked if not program.choose(problem, sizes, device)))
