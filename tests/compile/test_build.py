"""Every family through its real compiler."""

import ctypes
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from cutlass_backend import config, kernels
from cutlass_backend.autotune import standalone
from cutlass_backend.autotune.ahead import device_for
from cutlass_backend.autotune.task import Sample
from cutlass_backend.codegen.render import render
from cutlass_backend.errors import BuildError, ChildError, ToolchainError
from cutlass_backend.ir.problem import Access, OperandLayout, Problem
from cutlass_backend.jit import pool as pool_module
from cutlass_backend.jit import toolchain
from cutlass_backend.jit.cache import Kind
from cutlass_backend.jit.job import Job, Target
from cutlass_backend.jit.pool import Pool
from tests.support import launches, routed, sweep, table


def build(jobs, **options):
    with Pool(config.current(**options)) as pool:
        builds = [future.result() for future in [pool.submit(job) for job in jobs]]
        return builds, [pool.cache.read(Kind.BINARY, each.key) for each in builds]


def small(text="", target=Target.CUBIN):
    return Job("small", f'extern "C" __global__ void kernel() {{ {text} }}', target)


def test_lean_and_collective_kernels_build():
    specs = [sweep.trial(*arguments).spec for arguments in [sweep.COLLECTIVE[0], *sweep.LEAN[5:23]]]
    specs += [routed.trial(seed, 1).spec for seed in (0, 1, 2, 3)]
    specs += [
        launches.trial(name).spec
        for name in ("qkv with norms", "chunks", "alternating gate", "loss", "int4", "gated nibbles", "gated blocks")
    ]
    specs += [launches.trial("dropout", family=family).spec for family in ("lean", "sm80")]
    builds, images = build(map(Job.kernel, specs))
    assert all(spec.name.encode() in image for spec, image in zip(specs, images, strict=True))
    assert ctypes.CDLL(str(config.cache_dir / "v1/binaries" / builds[0].key)).cutlass_backend_launch


# Turing has the fewest instructions. They are checked only in code that is used, so a kernel applies every functor.
APPLY = """
template <class Functor, int... I>
__noinline__ void apply(const Bound* tensors, Indices<I...>) {
  using Output = typename Functor::Outputs::template At<0>;
  Wide<typename Output::Element> result;
  Functor::apply(0, Functor::Inputs::template At<I>::load(tensors[I], 0, 0, 0)..., result);
  *Output::address(tensors[0], 0, 0, 0) = narrow<typename Output::Element>(result);
}
"""


def test_every_row_of_the_op_table_builds_for_turing():
    functors, calls = [], []
    for name, dtype in table.ROWS:
        fusion = table.fusion(name, dtype, table.operands(name, dtype, "cpu"))
        accesses = [tuple(Access(x.dtype) for x in tensors) for tensors in (fusion.inputs, fusion.outputs)]
        problem = Problem(fusion.product, OperandLayout(), OperandLayout(), *accesses, fusion.epilogue)
        spec = kernels.pointwise(problem, device_for(75), config.current())
        text, row = render(spec), f"{name}_{dtype.value}"
        functors.append(f"namespace {row} {{ {text[text.index('struct Functor') : text.index('using Kernel')]} }}")
        calls.append(f"apply<{row}::Functor>(tensors, {row}::Functor::Inputs::Positions{{}});")
    source = "\n".join([text, APPLY, *functors, "__global__ void table(const Bound* tensors) {", *calls, "}"])
    (image,) = build([Job("table", source, Target.CUBIN, 75)], optimization_level=0)[1]
    assert spec.name.encode() in image


def test_a_standalone_program_needs_no_python():
    trial = sweep.trial("lean", 2, 1)
    with Pool(config.current()) as pool:
        (program,) = standalone.generate([Sample(trial.spec, *trial.runs[0])], pool)
    done = subprocess.run([program, "64", "x", "64"], capture_output=True, text=True, env={})
    assert (done.returncode, "M N K" in done.stderr) == (2, True)


def test_the_key_covers_flags_and_headers_but_not_places(tmp_path):
    options, job = config.current(), Job.kernel(sweep.trial("lean", 0, 1).spec)
    tools = toolchain.find(options)
    nvrtc = tools.nvrtc
    moved = replace(tools, nvrtc=replace(nvrtc, library=tmp_path), cutlass=tmp_path)
    assert job.key(tools, options) == job.key(moved, replace(options, cache_dir=tmp_path))
    older = [replace(nvrtc, version=(12, 0)), replace(nvrtc, headers=replace(nvrtc.headers, version=(12, 0)))]
    others = [(replace(tools, cutlass_hash=""), options), *((replace(tools, nvrtc=each), options) for each in older)]
    others += [(tools, replace(options, **change)) for change in ({"line_info": True}, {"optimization_level": 1})]
    assert len({job.key(tools, options), *(job.key(*other) for other in others)}) == 6


def test_a_users_own_cutlass_checkout(tmp_path):
    with pytest.raises(ToolchainError, match="has no include/cutlass"):
        build([small()], cutlass_dir=tmp_path)
    (tmp_path / "include/cutlass").mkdir(parents=True)
    (tmp_path / "include/cutlass/version.h").write_text("#define MINE 1\n")
    job = Job("mine", "#include <cutlass/version.h>\nstatic_assert(MINE);", Target.CUBIN)
    assert build([job], cutlass_dir=tmp_path)[1][0]


@pytest.mark.skipif(not Path("/usr/local/cuda/bin/nvcc").exists(), reason="needs a system toolkit")
def test_a_system_toolkit(tmp_path):
    jobs = [small(), small(target=Target.LIBRARY)]
    assert all(build(jobs, cuda_home="/usr/local/cuda", cache_dir=tmp_path)[1])


def test_a_compiler_launcher_gets_a_command_that_it_can_cache(tmp_path):
    script = f'echo "$TMPDIR" "$@" > "{tmp_path}/seen"; exec "$@"'
    build([small(target=Target.LIBRARY)], cache_dir=tmp_path, compiler_launcher=["sh", "-c", script, "sh"])
    temporary, *command = (tmp_path / "seen").read_text().split()
    assert (temporary, "-c" in command, "-shared" in command) == (tempfile.gettempdir(), True, False)


def test_a_compiler_launcher_runs_and_its_arguments_stay_text(tmp_path):
    script = tmp_path / "my launcher"
    script.write_text(f'#!/bin/sh\necho "$1" > "{tmp_path}/seen"; shift; exec "$@"\n')
    script.chmod(0o755)
    build([small().library], cache_dir=tmp_path, compiler_launcher=[script, "$(false); `x`"])
    assert (tmp_path / "seen").read_text() == "$(false); `x`\n"
    with pytest.raises(ToolchainError, match="compiler_launcher"):
        build([small()], compiler_launcher="no-such-program")


@pytest.mark.parametrize("target", [Target.CUBIN, Target.LIBRARY])
def test_a_rejected_source_names_the_error(target):
    with pytest.raises(BuildError, match="nonsense"):
        build([small("nonsense;", target)])


@pytest.mark.parametrize(
    ("command", "message"), [("kill -9 $$", "status -9"), ("kill -9 $PPID", "SIGKILL"), ("sleep 99", "timed out")]
)
def test_a_compiler_that_dies_or_hangs_costs_one_build(command, message, tmp_path):
    with pytest.raises(ChildError, match=message):
        build([small().library], cache_dir=tmp_path, compiler_launcher=["sh", "-c", command], compile_timeout=3)
    assert build([small().library], cache_dir=tmp_path)[1][0]


@pytest.mark.parametrize(("gigabytes", "together"), [(100, 3), (9, 2), (0, 1)])
def test_builds_run_in_parallel_as_memory_allows(gigabytes, together, tmp_path, monkeypatch):
    monkeypatch.setattr(pool_module, "free_gigabytes", lambda: gigabytes)
    script = f'echo 1 >> "{tmp_path}/log"; sleep 2; echo -1 >> "{tmp_path}/log"; g++ -c -x c++ /dev/null -o object.o'
    jobs = [small(f"// {i % 3}\n", Target.LIBRARY) for i in range(6)]
    build(jobs, cache_dir=tmp_path, compiler_launcher=["sh", "-c", script], compile_threads=4)
    steps = list(map(int, (tmp_path / "log").read_text().split()))
    assert (len(steps), max(sum(steps[: i + 1]) for i in range(len(steps)))) == (6, together)
