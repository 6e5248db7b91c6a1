"""A program: a fusion and the kernels that won it. As text, it is all that a compiled graph has to hold."""

import base64
import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace

from cutlass_backend import serial
from cutlass_backend.errors import FormatError
from cutlass_backend.ir.fusion import Fusion
from cutlass_backend.ir.problem import Problem, Sizes, covers
from cutlass_backend.jit import folders
from cutlass_backend.jit.cache import Kind
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import Binary, Device, TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime import cublaslt

_FORMAT = "v4."


@dataclass(frozen=True)
class Choice:
    """The outcome of tuning at one size."""

    sizes: Sizes
    binary: Binary | None = None
    order: TileOrder = field(default=TileOrder(), metadata=serial.stored_as("walk"))
    speedup: float | None = None  # over Inductor; None if it did not compete
    algorithm: cublaslt.Algorithm | None = None  # in place of a binary

    @property
    def winner(self) -> str | None:
        """None if Inductor was faster here."""
        return self.binary.spec.name if self.binary else cublaslt.NAME if self.algorithm else None

    def distance(self, sizes: Sizes) -> float:
        return sum(abs(math.log(a / b)) for a, b in zip(astuple(self.sizes), astuple(sizes), strict=True))

    def estimate(self, sizes: Sizes, device: Device) -> float:
        """Its kernel's time at these sizes, by the family's cost model."""
        assert self.binary and self.binary.spec.tiling
        spec = self.binary.spec
        return FAMILIES[spec.family].estimate(spec.problem, sizes, self.binary.spec.tiling, device)

    def holds_at(self, sizes: Sizes, device: Device) -> bool:
        """Whether its lead should survive at other sizes, even if Inductor's code is as efficient there as here."""
        if self.speedup is None or sizes == self.sizes or not self.binary:
            return True
        here, there = (at.volume / self.estimate(at, device) for at in (self.sizes, sizes))
        return 0.5 <= sizes.k / self.sizes.k <= 2 and self.speedup * there / here >= 1

    def at(self, sizes: Sizes, device: Device) -> "Choice":
        """For other sizes: K is divided only if the family would try that there, and cuBLASLt chooses for itself."""
        if sizes == self.sizes:
            return self
        if self.algorithm:
            return replace(self, algorithm=replace(self.algorithm, rank=0))
        assert self.binary
        spec = self.binary.spec
        assert spec.tiling
        offered = {
            order.splits for order in FAMILIES[spec.family].tile_orders(spec.problem, sizes, spec.tiling, device)
        }
        return self if self.order.splits in offered else replace(self, order=replace(self.order, splits=1))


def binary_keys(choices: Sequence[Choice], pointwise: Binary | None) -> list[str]:
    """Of the kernels, and of the libraries that launch them."""
    binaries = filter(None, [*(choice.binary for choice in choices), pointwise])
    return [key for binary in binaries for key in (binary.key, binary.library)]


@dataclass(frozen=True)
class _Text:
    """What a program's text holds. Its other options, such as folders, come from the process that loads it."""

    fusion: Fusion
    choices: tuple[Choice, ...]
    pointwise: Binary | None
    optimization_level: int
    line_info: bool
    check_arguments: bool


@dataclass(frozen=True)
class Program:
    fusion: Fusion
    choices: tuple[Choice, ...]
    pointwise: Binary | None  # the epilogue alone, for sizes that go to cuBLAS
    options: Options

    def choose(self, problem: Problem, sizes: Sizes, device: Device) -> Choice | None:
        """What runs a call, or None if it goes to torch's cuBLAS."""
        usable = (c for c in self.choices if c.binary is None or covers(c.binary.spec.problem, problem))
        if not self.fusion.has_fast_fallback:  # so any of our kernels is better
            kernels = (choice for choice in usable if choice.binary)
            best = min(kernels, key=lambda each: (each.sizes != sizes, each.estimate(sizes, device)), default=None)
            return best and best.at(sizes, device)
        nearest = min(usable, key=lambda choice: choice.distance(sizes), default=None)
        return nearest.at(sizes, device) if nearest and nearest.winner and nearest.holds_at(sizes, device) else None

    def encode(self) -> str:
        """Text that needs no escaping in Python or C++, and that is the same on every machine."""
        options = self.options
        folders.remember(options)  # for `decode`
        kept = (options.optimization_level, options.line_info, options.check_arguments)
        content = serial.dumps(_Text(self.fusion, self.choices, self.pointwise, *kept))
        return _FORMAT + base64.urlsafe_b64encode(zlib.compress(content)).decode()


@functools.cache
def _parse(text: str) -> _Text:
    if not text.startswith(_FORMAT):
        raise FormatError("this graph was compiled by another version of cutlass_backend; compile it again")
    return serial.loads(_Text, zlib.decompress(base64.urlsafe_b64decode(text.removeprefix(_FORMAT))))


def decode(text: str) -> Program:
    held = _parse(text)
    options = replace(
        folders.holding(Kind.BINARY, binary_keys(held.choices, held.pointwise)),
        optimization_level=held.optimization_level,
        line_info=held.line_info,
        check_arguments=held.check_arguments,
    )
    return Program(held.fusion, held.choices, held.pointwise, options)
