"""Who competes for a GEMM."""

import contextlib
from dataclasses import dataclass

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import classify, geometry_of
from cutlass_backend.kernels import FAMILIES


@dataclass(frozen=True)
class Contenders:
    families: tuple[str, ...]
    arch: int
    raced: bool  # whether Inductor's code is timed against ours
    thorough: bool = False  # whether transposed layouts are tried too

    def supporting(self, workload: Workload) -> list[str]:
        """The families that have a kernel for it. Raises UnsupportedError if it is past the limits of all kernels."""
        problem, able = classify(workload.fusion, geometry_of(workload)), []
        for name in self.families:
            with contextlib.suppress(UnsupportedError):
                FAMILIES[name].accept(problem, self.arch)
                able.append(name)
        return able
