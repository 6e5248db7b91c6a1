"""Finding a CUDA toolkit in each of its layouts, and what a broken one does to tuning and to `doctor`.

$TEST_TOOLKITS lists further real toolkits to build with, separated by colons. `.ci/run` shows how to get some.
"""

import os
import subprocess
from dataclasses import replace

import pytest

from cutlass_backend import config
from cutlass_backend.cli import doctor, main
from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import toolchain, toolkit
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.jit.pool import Pool
from tests.support import sweep
from tests.support.tuning import decide, inject, winner

TARGET = f"targets/{toolkit._TARGET}"
# The folders of cuda.h, the compiler's headers, libcu++ and NVRTC.
LAYOUTS = {
    "system": ("include", "include", "include/cccl", "lib64"),
    "conda": (f"{TARGET}/include", f"{TARGET}/include", f"{TARGET}/include", f"{TARGET}/lib"),
    "wheels": ("cuda_runtime/include", "cuda_nvcc/include", "cuda_cccl/include", "cuda_nvrtc/lib"),
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def lay_out(root, layout="system", version=(12, 8), nvrtc=True, nvcc=False):
    """A toolkit of empty files. Returns the path of its NVRTC."""
    (major, minor), (runtime, compiler, cccl, lib) = version, (root / folder for folder in LAYOUTS[layout])
    write(runtime / "cuda.h", f"#define CUDA_VERSION {major * 1000 + minor * 10}\n")
    write(compiler / "crt/host_defines.h")
    write(cccl / "cuda/std/version")
    if nvrtc:
        write(lib / f"libnvrtc.so.{major}")
        write(lib / f"libnvrtc-builtins.so.{major}.{minor}")
    if nvcc:
        dry_run = f"_HERE_={root}/bin\nVER_MAJOR__={major} VER_MINOR__={minor} VER_BUILD__=1"
        write(root / "bin/nvcc", f"#!/bin/sh\necho '{dry_run}' >&2\n")
    return lib / f"libnvrtc.so.{major}"


@pytest.fixture
def install(monkeypatch):
    """Hides this machine's toolkits. The function that it returns says what NVIDIA's search is to find."""

    def install(nvrtc=None, nvcc=None):
        monkeypatch.setattr(toolkit, "_default_nvrtc", lambda: nvrtc)
        monkeypatch.setattr(toolkit, "_default_nvcc", lambda: nvcc)

    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    install()
    return install


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("route", ["option", "CUDA_HOME", "CUDA_PATH", "torch"])
def test_each_layout_is_found_by_each_route(layout, route, install, tmp_path, monkeypatch):
    library = lay_out(tmp_path, layout)
    if route == "torch":
        install(nvrtc=library)
    elif route != "option":
        monkeypatch.setenv(route, str(tmp_path))
    found = toolkit.find_nvrtc(tmp_path if route == "option" else None)
    assert (found.library, found.version, found.headers.version) == (library, (12, 8), (12, 8))
    assert set(found.headers.folders) == {tmp_path / folder for folder in LAYOUTS[layout][:3]}


def test_pips_nvcc_without_nvrtc_does_not_outrank_cuda_home(install, tmp_path, monkeypatch):
    lay_out(tmp_path / "pip", version=(13, 0), nvrtc=False, nvcc=True)
    install(nvcc=tmp_path / "pip/bin/nvcc")
    library = lay_out(tmp_path / "home", nvcc=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert (toolkit.find_nvrtc(None).library, toolkit.find_nvcc(None).program) == (library, tmp_path / "home/bin/nvcc")


@pytest.mark.parametrize("own_nvrtc", [True, False])
def test_torchs_wheels_alone_give_way_to_the_nvcc_on_path(own_nvrtc, install, tmp_path, monkeypatch):
    torchs = lay_out(tmp_path / "pip", version=(13, 0))
    (tmp_path / "pip/include/crt/host_defines.h").unlink()
    install(nvrtc=torchs)
    own = lay_out(tmp_path / "cuda", version=(13, 0), nvrtc=own_nvrtc, nvcc=True)
    wrapper = write(tmp_path / "local/bin/nvcc", f"#!/bin/sh\nexec '{tmp_path}/cuda/bin/nvcc'\n")
    monkeypatch.setenv("PATH", str(wrapper.parent))
    nvrtc, nvcc = toolkit.find_nvrtc(None), toolkit.find_nvcc(None)
    assert (nvrtc.library, nvcc.program) == (own if own_nvrtc else torchs, wrapper)
    assert nvrtc.headers.folders[0] == nvcc.headers.folders[0] == tmp_path / "cuda/include"


@pytest.mark.parametrize(("version", "advises_pip"), [((12, 8), False), ((13, 0), True)])
def test_pip_is_advised_for_nvcc_only_where_it_has_one(version, advises_pip, install, tmp_path):
    install(nvrtc=lay_out(tmp_path, "wheels", version))
    with pytest.raises(ToolchainError, match="set CUDA_HOME") as raised:
        toolkit.find_nvcc(None)
    assert ("pip install" in str(raised.value)) == advises_pip


@pytest.mark.parametrize(
    ("version", "removed", "cause"),
    [
        ((12, 8), "include/cuda.h", "lacks the header cuda.h"),
        ((12, 8), "lib64/libnvrtc.so.12", "lacks NVRTC 12"),
        ((12, 8), "lib64/libnvrtc-builtins.so.12.8", "lacks its libnvrtc-builtins"),
        ((12, 4), "nothing", "is NVRTC 12.4"),
    ],
)
def test_a_toolkit_that_will_not_do_is_told_why(version, removed, cause, install, tmp_path):
    lay_out(tmp_path, version=version)
    (tmp_path / removed).unlink(missing_ok=True)
    with pytest.raises(ToolchainError, match=cause):
        toolkit.find_nvrtc(tmp_path)


@pytest.mark.parametrize(
    ("version", "flags"), [((12, 6), set()), ((12, 8), {"--pch"}), ((12, 9), {"--pch", "--no-cache"})]
)
def test_nvrtc_gets_only_the_flags_that_its_version_knows(version, flags):
    options = config.current()
    tools = toolchain.find(options)
    tools = replace(tools, nvrtc=replace(tools.nvrtc, version=version))
    request = Job.headers("lean", 90).request(tools, options, precompile_header=True)
    assert {"--pch", "--no-cache"}.intersection(request["flags"]) == flags


@pytest.mark.parametrize("home", [each for each in os.environ.get("TEST_TOOLKITS", "").split(":") if each])
def test_lean_and_its_launcher_build_with_another_real_toolkit(home, tmp_path):
    specs = [sweep.trial(*arguments).spec for arguments in sweep.LEAN[5:7]]
    # With more builds than threads, the header is precompiled.
    with Pool(config.current(cuda_home=home, cache_dir=tmp_path, compile_threads=1)) as pool:
        for spec in specs:
            pool.start(spec)
        binaries = [pool.binary(spec) for spec in specs]
    assert pool.toolchain.nvrtc.library.is_relative_to(home)
    major, minor = pool.toolchain.nvrtc.version
    for binary in binaries:
        image = pool.cache.read(Kind.BINARY, binary.key)
        assert binary.spec.name.encode() in image
        # CUDA 12 puts its version into the ELF header, and later releases put it into a note.
        assert image[20] == major * 10 + minor or f"release {major}.{minor}".encode() in image
    symbols = subprocess.check_output(["nm", "-D", pool.cache.path(Kind.BINARY, binaries[0].library)], text=True)
    assert "T cutlass_backend_launch" in symbols


def broken_nvrtc(folder):
    lay_out(folder)
    return {"cuda_home": folder}, "file too short"


def broken_cutlass(folder):
    write(folder / "include/cutlass/version.h")
    return {"cutlass_dir": folder}, "cannot open source file"


def broken_cxx(folder):
    return {"compiler_launcher": ["sh", "-c", "echo 'cc1plus: error: no such pass'; false"]}, "no such pass"


@pytest.mark.parametrize("damage", [broken_nvrtc, broken_cutlass, broken_cxx])
def test_a_broken_toolchain_is_never_a_stored_decision(damage, fake_gpu, tmp_path):
    options, cause = damage(tmp_path / "tools")
    decision = decide(max_candidates=1, **options)
    assert (decision.variant, decision.cacheable) == (None, False)
    assert ("does not work" in decision.reason, cause in decision.reason) == (True, True), decision.reason
    assert Cache(config.cache_dir).keys(Kind.DECISION) == []


@pytest.mark.parametrize(("rejected", "stored"), [("_128x32_", True), ("_lean_", False)])
def test_a_rejected_source_is_stored_only_if_its_family_can_be_built(rejected, stored, fake_gpu, monkeypatch):
    whole = Job.kernel

    def spoiled(spec):
        job = whole(spec)
        return replace(job, source="nonsense;") if rejected in spec.name else job

    monkeypatch.setattr(Job, "kernel", spoiled)
    decision = decide(inductor=1, allow_kernels="_128x(32|64)_1x1_pingpong")
    assert any("build failed" in trial.failure for trial in decision.trials if trial.failure)
    assert (decision.variant, bool(Cache(config.cache_dir).keys(Kind.DECISION))) == (None, stored)


def test_a_kernel_that_the_driver_cannot_load_is_not_a_stored_decision(fake_gpu):
    inject({"lean": " could not be loaded: device kernel image is invalid"})
    decision = decide(max_candidates=1)
    assert (decision.cacheable, "compares the driver with the toolkit" in decision.reason) == (False, True)
    inject({})
    assert "lean" in winner(decide(max_candidates=1))


def test_tuning_goes_on_without_nvcc(fake_gpu, monkeypatch):
    def missing(cuda_home):
        raise ToolchainError("nvcc was not found")

    monkeypatch.setattr(toolkit, "find_nvcc", missing)
    decision = decide(contenders="lean collective inductor", max_autotune=True, max_candidates=1, allow_kernels=None)
    assert "lean" in winner(decision)
    assert any("collective needs nvcc" in trial.failure for trial in decision.trials if trial.failure)


def examine(capsys, *arguments):
    """The status of `doctor`, and its lines by their subjects."""
    status = main(["doctor", *arguments])
    return status, {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}


def test_doctor_gives_each_fix(capsys, tmp_path):
    status, lines = examine(capsys, "--set", f"cuda_home={tmp_path}", "--cache-dir", "/dev/null/x")
    assert status == 1
    assert "pip install" in lines["compiler"]
    assert "set cache_dir" in lines["cache"]
    assert lines["CUTLASS"].startswith("ok")


def test_doctor_builds_a_kernel_and_compares_the_driver(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_driver_version", lambda: (11, 8))
    _, lines = examine(capsys)
    assert (lines["build"].startswith("ok"), "built a" in lines["build"]) == (True, True)
    assert (lines["driver"].startswith("PROBLEM"), "CUDA 11.8 cannot load" in lines["driver"]) == (True, True)


def test_doctor_finds_out_a_toolkit_that_only_looks_whole(capsys, tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.setattr(doctor, "_driver_version", lambda: (12, 2))
    status, lines = examine(capsys, "--set", f"cuda_home={tmp_path}")
    assert [lines[name].split()[0] for name in ("compiler", "driver", "build")] == ["ok", "ok", "PROBLEM"]
    assert (status, "does not work" in lines["build"]) == (1, True)
