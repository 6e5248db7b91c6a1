"""The base class of a kernel family. Code outside a family's package knows it only through this interface."""

import abc
import enum
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.operands import Role
from cutlass_backend.ir.problem import Problem, Sizes
from cutlass_backend.ir.product import MAX_PART_TENSORS, MAX_TENSORS, Form
from cutlass_backend.kernels.spec import Device, TileOrder, Tiling


class Compiler(enum.Enum):
    NVRTC = "nvrtc"  # builds a cubin, which exports a Manifest for the shared launcher
    NVCC = "nvcc"  # builds a shared library, which exports the functions of launcher.cpp itself


class Shortlist(NamedTuple):
    """How many kernels are built and timed for one problem."""

    default: int
    max_autotune: int


class Family(abc.ABC):
    """Kernels that are generated from one template. The attributes declare what they can do; the defaults say least."""

    name: str  # in the `contenders` option, in kernels' symbols and in stored decisions

    # What it takes. `accept` refuses everything else.
    forms: frozenset[Form] = frozenset({Form.SINGLE})
    roles: frozenset[Role] = frozenset({Role.DATA})  # the tensors that an operand may have
    reduces: bool = False  # whether an output may be a reduction
    indexes_rows: bool = False  # whether an input may be gathered, and an output scattered
    knows_heads: bool = False  # whether an epilogue may read across columns, and an output have a layout by heads
    operand_alignment: int = 1  # bytes, of which each operand's address and pitch must be a multiple

    # How it is built.
    template: Path  # codegen/render.py lists its variables
    header: str | None = None  # what all of its kernels include first; compile servers precompile it
    compiler: Compiler = Compiler.NVRTC
    target_suffix: str = ""  # "a" compiles for sm_90a, say: it unlocks instructions that later cards lack

    # How it is tuned.
    shortlist: Shortlist = Shortlist(3, 6)
    slow_to_build: bool = False  # a build takes about a minute, so the tuner prefers any family that is quicker
    last_resort: bool = False  # it is tried only if no other family has a working kernel

    @abc.abstractmethod
    def runs_on(self, arch: int) -> bool:
        """Whether it has kernels for this compute capability, such as 90."""

    def accept(self, problem: Problem, arch: int) -> Problem:
        """The problem as its kernels are compiled for it. Raises UnsupportedError with the reason if there are none."""
        product = problem.product
        if not self.runs_on(arch):
            raise UnsupportedError(f"it has no kernel for sm_{arch}")
        if not product.a.in_kernels:
            raise UnsupportedError(f"it has no kernel for {product.a.native}")
        if product.form not in self.forms:
            raise UnsupportedError(f"it has no kernel for the {product.form.name.lower()} form")
        if undeclared := sorted(role.value.replace("_", " ") for role in product.roles - self.roles):
            raise UnsupportedError(f"it cannot read an operand's {' or '.join(undeclared)}")
        if not self.reduces and any(output.reduction for output in problem.outputs):
            raise UnsupportedError("it has no reductions")
        if not self.indexes_rows and any(each.row_index is not None for each in problem.inputs + problem.outputs):
            raise UnsupportedError("it cannot gather an input or scatter an output")
        if not self.knows_heads and problem.head_widths:
            raise UnsupportedError("it cannot read across columns, or write by heads")
        if product.tensor_count > MAX_PART_TENSORS:
            raise UnsupportedError(f"its operands are more than {MAX_PART_TENSORS} tensors")
        copies = product.parts if product.form.separate_outputs else 1
        if product.tensor_count + copies * len(problem.inputs + problem.outputs) > MAX_TENSORS:
            raise UnsupportedError(f"it has more than {MAX_TENSORS} tensors")
        if min(problem.a.start, problem.b.start) < self.operand_alignment:
            raise UnsupportedError(
                f"the address or the pitch of an operand is not a multiple of {self.operand_alignment} bytes"
            )
        return self._adapt(problem, arch)

    @abc.abstractmethod
    def _adapt(self, problem: Problem, arch: int) -> Problem:
        """Refuses what the declarations cannot express, such as a pair of types.

        It returns the problem without the details that its kernels ignore, so that more calls share one kernel.
        """

    @abc.abstractmethod
    def tilings(self, problem: Problem, arch: int) -> Iterator[Tiling]:
        """Every tiling that can run an accepted problem."""

    @abc.abstractmethod
    def configure(self, problem: Problem, tiling: Tiling, arch: int) -> object:
        """The choices that follow from a tiling, such as the number of stages. The template gets them as `config`."""

    @abc.abstractmethod
    def estimate(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> float:
        """The kernel's time in cycles. It only has to get the winner onto the shortlist."""

    @abc.abstractmethod
    def tile_orders(self, problem: Problem, sizes: Sizes, tiling: Tiling, device: Device) -> list[TileOrder]:
        """The tile orders that are worth timing, the most promising first."""

    def slowdown(self, problem: Problem, sizes: Sizes, tiling: Tiling, order: TileOrder, device: Device) -> float:
        """A factor on the kernel's time in a burst, for the clock that its power draw costs under sustained load."""
        return 1.0
