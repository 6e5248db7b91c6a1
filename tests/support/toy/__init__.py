"""A kernel family from outside the package. It declares the least that a family can."""

from pathlib import Path

from cutlass_backend.kernels.family import Family
from cutlass_backend.kernels.spec import Schedule, TileOrder, Tiling


class Toy(Family):
    name = "toy"
    template = Path(__file__).with_name("toy.cu.j2")

    def runs_on(self, arch):
        return arch == 90

    def _adapt(self, problem, arch):
        return problem

    def tilings(self, problem, arch):
        return (Tiling(Schedule.MULTISTAGE, side, side) for side in (8, 16))

    def configure(self, problem, tiling, arch):
        return str(tiling)

    def estimate(self, problem, sizes, tiling, device):
        return 1 / tiling.tile_m

    def tile_orders(self, problem, sizes, tiling, device):
        return [TileOrder()]
