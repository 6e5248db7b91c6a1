"""What to build, with which flags, and under which key."""

import enum
import re
from dataclasses import dataclass, replace
from typing import Any

from cutlass_backend import serial
from cutlass_backend.codegen.render import INCLUDE, flatten, render, render_launcher
from cutlass_backend.jit.toolchain import Toolchain
from cutlass_backend.jit.toolkit import dotted
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.family import Compiler
from cutlass_backend.kernels.spec import DEFAULT_ARCH, KernelSpec
from cutlass_backend.options import Options


class Target(enum.Enum):
    CUBIN = "cubin"  # by NVRTC; the launcher runs it
    LAUNCHER = "launcher"  # by the C++ compiler
    LIBRARY = "library"  # by nvcc; it launches itself
    EXECUTABLE = "executable"  # by nvcc


# Peak memory of one build, rounded up.
_GIGABYTES = {Target.CUBIN: 1, Target.LAUNCHER: 1, Target.LIBRARY: 4, Target.EXECUTABLE: 4}

# libcu++ unrolls its type lists 16 times by macro, which costs NVRTC a second: as much as all the rest of a lean build.
_SHORT_UNROLLING = "-D_CCCL_META_UNROLL_LIMIT=4"

# The first versions of NVRTC that can precompile a header, and that keep a cache of their own unless told not to.
_PRECOMPILES, _CACHES = (12, 8), (12, 9)


@dataclass(frozen=True)
class Job:
    name: str
    source: str
    target: Target
    arch: int = DEFAULT_ARCH
    suffix: str = ""  # as in Family.target_suffix

    @staticmethod
    def kernel(spec: KernelSpec) -> "Job":
        if spec.tiling is None:  # the pointwise kernel, which belongs to no family
            return Job(spec.name, render(spec), Target.CUBIN, spec.arch)
        family = FAMILIES[spec.family]
        target = Target.LIBRARY if family.compiler is Compiler.NVCC else Target.CUBIN
        return Job(spec.name, render(spec), target, spec.arch, family.target_suffix)

    @staticmethod
    def executable(spec: KernelSpec, source: str) -> "Job":
        """A standalone program around a kernel."""
        return replace(Job.kernel(spec), name=f"{spec.name} (standalone)", source=source, target=Target.EXECUTABLE)

    @staticmethod
    def headers(name: str, arch: int) -> "Job":
        """Compiles only the header that all kernels of the named family begin with, if it has one."""
        family = FAMILIES[name]
        include = f"#include <{family.header}>\n" if family.header else ""
        return Job("headers", f"{include}int nothing;\n", Target.CUBIN, arch, family.target_suffix)

    @property
    def library(self) -> "Job":
        """The job for the shared library that launches this kernel."""
        return Job("launcher", render_launcher(), Target.LAUNCHER) if self.target is Target.CUBIN else self

    @property
    def probe(self) -> "Job":
        """This job's headers with an empty kernel. If that does not build, the toolchain is at fault."""
        if self.target is Target.LAUNCHER:  # its source never changes
            return self
        includes = re.findall(r"^#include .*\n", self.source, re.MULTILINE)
        main = "int main() {}\n" if self.target is Target.EXECUTABLE else ""
        return replace(self, source="".join(includes) + "__global__ void probe() {}\n" + main)

    @property
    def needs_nvcc(self) -> bool:
        return self.target in (Target.LIBRARY, Target.EXECUTABLE)

    @property
    def gigabytes(self) -> int:
        return _GIGABYTES[self.target]

    @property
    def code(self) -> str:
        """The compilers' name for the architecture, such as 90a."""
        return f"{self.arch}{self.suffix}"

    def flags(self, options: Options) -> list[str]:
        """The compiler's, but for those that name a path."""
        if self.target is Target.LAUNCHER:
            return ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden"]
        flags = ["-std=c++17", "-DNDEBUG", "-w", f"-Xptxas=-O{options.optimization_level}"]
        flags += ["-lineinfo"] if options.line_info else []
        if self.target is Target.CUBIN:
            return [*flags, f"-arch=sm_{self.code}", "-default-device", _SHORT_UNROLLING]
        flags += [f"-gencode=arch=compute_{self.code},code=sm_{self.code}", "--expt-relaxed-constexpr", "-O1"]
        return [*flags, "-Xcompiler=-fPIC,-fvisibility=hidden"] if self.target is Target.LIBRARY else flags

    @property
    def link_flags(self) -> list[str]:
        if self.target is Target.LAUNCHER:
            return ["-shared", "-Wl,--exclude-libs=ALL,-s", "-ldl", "-lstdc++"]
        return ["-shared", "-Xlinker=--exclude-libs=ALL,-s"] if self.target is Target.LIBRARY else []

    def compiler(self, toolchain: Toolchain) -> str:
        """Its name, for messages."""
        if self.needs_nvcc:
            return str(toolchain.nvcc.program)
        if self.target is Target.CUBIN:
            return f"NVRTC {dotted(toolchain.nvrtc.version)} at {toolchain.nvrtc.library}"
        return f"{toolchain.cxx} with the headers in {toolchain.nvrtc.headers.folders[0]}"

    def key(self, toolchain: Toolchain, options: Options) -> str:
        """Equal on machines that would build the same binary, wherever their tools lie."""
        cuda = toolchain.nvcc if self.needs_nvcc else toolchain.nvrtc
        versions = (cuda.version, cuda.headers.version, toolchain.cutlass_hash)
        return serial.digest(flatten(self.source), self.flags(options), self.link_flags, versions)

    def request(self, toolchain: Toolchain, options: Options, precompile_header: bool = False) -> dict[str, Any]:
        """For the compile server."""
        cuda = toolchain.nvcc if self.needs_nvcc else toolchain.nvrtc
        includes = (INCLUDE, toolchain.cutlass, *cuda.headers.folders)
        flags = [*self.flags(options), *(f"-I{folder}" for folder in includes)]
        if self.target is Target.CUBIN:
            flags += ["--no-cache"] if cuda.version >= _CACHES else []
            flags += ["--pch"] if precompile_header and cuda.version >= _PRECOMPILES else []
            return {"source": self.source, "flags": flags}
        if self.needs_nvcc:
            program, name = toolchain.nvcc.program, "kernel.cu"
            link = [*self.link_flags, *(f"-L{folder}" for folder in toolchain.nvcc.libraries)]
        else:
            program, name, link = toolchain.cxx, "launcher.cpp", self.link_flags
        command = [str(program), *flags]
        return dict(launcher=options.compiler_launcher, command=command, link=link, name=name, source=self.source)
