"""What to build, with which flags, and under which key."""

import enum
from dataclasses import dataclass
from typing import Any

from cutlass_backend import serial
from cutlass_backend.codegen.render import INCLUDE, flatten, render, render_launcher
from cutlass_backend.jit.toolchain import Toolchain
from cutlass_backend.kernels.spec import KernelSpec
from cutlass_backend.options import Options


class Target(enum.Enum):
    CUBIN = "cubin"  # by NVRTC; the launcher runs it
    LAUNCHER = "launcher"
    LIBRARY = "library"  # by nvcc; it launches itself
    EXECUTABLE = "executable"


# Peak memory of one build, rounded up.
_GIGABYTES = {Target.CUBIN: 1, Target.LAUNCHER: 1, Target.LIBRARY: 4, Target.EXECUTABLE: 4}

# libcu++ unrolls its type lists 16 times by macro, which costs NVRTC a second: as much as all the rest of a lean build.
_SHORT_UNROLLING = "-D_CCCL_META_UNROLL_LIMIT=4"


@dataclass(frozen=True)
class Job:
    name: str
    source: str
    target: Target
    arch: int = 90

    @staticmethod
    def kernel(spec: KernelSpec) -> "Job":
        return Job(spec.name, render(spec), Target.LIBRARY if spec.family == "collective" else Target.CUBIN, spec.arch)

    @staticmethod
    def headers(family: str, arch: int) -> "Job":
        """What all of a family's kernels begin with."""
        return Job("headers", f"#include <cutlass_backend/{family}/kernel.cuh>\nint nothing;\n", Target.CUBIN, arch)

    @property
    def library(self) -> "Job":
        """The job for the shared library that launches this kernel."""
        return Job("launcher", render_launcher(), Target.LAUNCHER) if self.target is Target.CUBIN else self

    @property
    def gigabytes(self) -> int:
        return _GIGABYTES[self.target]

    @property
    def code(self) -> str:
        """The compilers' name for the architecture. Only on Hopper do we use instructions that later cards lack."""
        return f"{self.arch}a" if self.arch == 90 else str(self.arch)

    def flags(self, options: Options) -> list[str]:
        """Those that name no path."""
        shared = ["-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL,-s"]
        if self.target is Target.LAUNCHER:
            return ["-std=c++17", "-O2", "-cudart=none", "-cudadevrt=none", "-ldl", *shared]
        flags = ["-std=c++17", "-DNDEBUG", "-w", f"-Xptxas=-O{options.optimization_level}"]
        flags += ["-lineinfo"] if options.line_info else []
        if self.target is Target.CUBIN:
            return [*flags, f"-arch=sm_{self.code}", "-default-device", _SHORT_UNROLLING]
        flags += [f"-gencode=arch=compute_{self.code},code=sm_{self.code}", "--expt-relaxed-constexpr", "-O1"]
        return flags + shared if self.target is Target.LIBRARY else flags

    def key(self, toolchain: Toolchain, options: Options) -> str:
        return serial.digest(flatten(self.source), self.flags(options), toolchain.identity)

    def request(self, toolchain: Toolchain, options: Options, precompile_header: bool = False) -> dict[str, Any]:
        """For the compile server."""
        flags = [*self.flags(options), *(f"-I{folder}" for folder in (INCLUDE, *toolchain.includes))]
        if self.target is Target.CUBIN:
            flags += ["--no-cache", *["--pch"] * precompile_header]
            return {"library": str(toolchain.nvrtc), "source": self.source, "flags": flags}
        command = [str(toolchain.nvcc), *flags, f"-L{toolchain.libraries}"]
        name = "launcher.cpp" if self.target is Target.LAUNCHER else "kernel.cu"
        return {"launcher": options.compiler_launcher, "command": command, "name": name, "source": self.source}
