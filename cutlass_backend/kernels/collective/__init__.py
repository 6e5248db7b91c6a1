"""The `collective` family: CUTLASS 3.x's CollectiveBuilder with an EVT. A build takes about a minute, under nvcc."""

import itertools
from collections.abc import Iterator

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.fusion import ALIGNMENT
from cutlass_backend.ir.problem import Problem
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import hopper, hopper_energy, hopper_model
from cutlass_backend.kernels.collective import config
from cutlass_backend.kernels.family import Compiler, Family, Shortlist
from cutlass_backend.kernels.spec import Schedule, Tiling
from cutlass_backend.version import TEMPLATES

_TILES = (
    (Schedule.PING_PONG, 128, 128),
    (Schedule.PING_PONG, 128, 192),
    (Schedule.COOPERATIVE, 128, 256),
    (Schedule.COOPERATIVE, 256, 128),
    (Schedule.PING_PONG, 64, 128),
)
_CLUSTERS = ((2, 1), (1, 2), (1, 1))


class Collective(Family):
    name = "collective"
    reduces = True
    operand_alignment = ALIGNMENT
    template = TEMPLATES / "collective.cu.j2"
    compiler = Compiler.NVCC
    target_suffix = "a"
    shortlist = Shortlist(default=3, max_autotune=3)
    slow_to_build = True

    configure = staticmethod(config.configure)
    estimate = staticmethod(hopper_model.estimate)
    tile_orders = staticmethod(hopper_model.tile_orders)
    slowdown = staticmethod(hopper_energy.slowdown)

    def runs_on(self, arch: int) -> bool:
        return arch == hopper.ARCH

    def _adapt(self, problem: Problem, arch: int) -> Problem:
        dtype = problem.product.a
        if not dtype.is_half or problem.product != Product(dtype, dtype):
            raise UnsupportedError("it takes one product of float16 or bfloat16 operands")
        if not any(map(config.can_use_tma, problem.outputs)):
            raise UnsupportedError("it needs a floating-point output whose pitch is a multiple of 16 bytes")
        return hopper.with_ragged_ends(problem)

    def tilings(self, problem: Problem, arch: int) -> Iterator[Tiling]:
        return (Tiling(*tile, *cluster) for tile, cluster in itertools.product(_TILES, _CLUSTERS))


FAMILY = Collective()
