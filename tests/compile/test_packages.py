"""AOTInductor packages: one that runs on the emulator in a process without this project, and one built for CUDA."""

import contextlib
import ctypes
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import compile_fx, scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils import cpp_extension

import cutlass_backend
from cutlass_backend.jit import toolkit
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.pool import Pool
from cutlass_backend.kernels.spec import STREAM_K, TileOrder
from tests.support import decoding, packages, quantised
from tests.support.numerics import assert_as_accurate, clone
from tests.support.packages.serve import STREAM

QUICK_BUILD = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}


def r(*shape):
    return (0.3 * torch.randn(shape)).bfloat16()


class Model(nn.Module):
    """A gate whose halves are kept, a number as an input, a transposed GEMM, and one whose rows may be unaligned."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 1024), nn.Linear(512, 64)
        self.register_buffer("quantised", torch.randint(-8, 8, (64, 64), dtype=torch.int8))

    def forward(self, x, y):
        both = self.up(x)
        gate, up = both.chunk(2, -1)
        hidden = self.down(F.silu(gate) * up) / x.shape[0]
        return both, hidden, F.linear(y, self.quantised.to(y.dtype)), x @ x.mT


def choose(workload, options):
    """The long K is split in two ways, so the package has workspaces and a table with several rows."""
    m, k = workload.layouts[0].shape[-2:]
    if k != 512:
        return packages.emulated(workload, replace(options, split_k=False))
    choice = packages.emulated(workload, replace(options, allow_kernels=f"64x{16 if m < 100 else 32}_1x1.*splitk"))
    return replace(choice, order=TileOrder(splits=2 if m < 100 else STREAM_K))


CALLS = {
    "example": lambda: (r(3, 8, 64), r(24, 64)),
    "tuned, few rows": lambda: (r(2, 8, 64), r(16, 64)),
    "tuned, many rows": lambda: (r(3, 64, 64), r(192, 64)),
    "one row": lambda: (r(1, 1, 64), r(1, 64)),
    "odd": lambda: (r(5, 27, 64), r(67, 64)),
    "column-major": lambda: (r(3, 8, 64), r(64, 24).T),
    "wider pitch": lambda: (r(3, 8, 64), r(24, 67)[:, :64]),
    "unaligned": lambda: (r(3, 8, 64), r(24 * 64 + 1)[1:].view(24, 64)),
    "empty": lambda: (r(3, 8, 64), r(0, 64)),
    "wrong type": lambda: (r(3, 8, 64), r(24, 64).half()),
    "wrong shape": lambda: (r(3, 8, 64), r(24, 56)),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The model, its report, and for each call the arguments and the result."""
    torch.manual_seed(0)
    cutlass_backend.report(clear=True)
    folder, model = tmp_path_factory.mktemp("package"), Model().bfloat16()
    calls = {name: make() for name, make in CALLS.items()}
    dynamic = ({0: Dim("batch"), 1: Dim("length")}, {0: Dim("rows")})
    program = torch.export.export(model, calls["example"], dynamic_shapes=dynamic)
    settings = cutlass_backend.aoti_configs(min_gemm_size=0, contenders="lean", tune_sizes=[16, 192]) | QUICK_BUILD
    with packages.tuner(choose), torch.no_grad():
        path = str(folder / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
    results = packages.run(path, list(calls.values()), folder)
    return model, cutlass_backend.report(), {name: (calls[name], x) for name, x in zip(calls, results, strict=True)}


@pytest.mark.parametrize("name", [name for name in CALLS if "wrong" not in name])
def test_a_package_runs_our_kernels_on_the_current_stream(served, name):
    model, _, calls = served
    arguments, result = calls[name]
    assert not isinstance(result.outcome, str), result.outcome
    wide = {key: clone(value, torch.float64) for key, value in model.state_dict().items()}
    with torch.no_grad():
        exact = torch.func.functional_call(model, wide, clone(arguments, torch.float64))
        assert_as_accurate(result.outcome, model(*arguments), exact)
    words = ["gated", "splitk"] + ["i8xbf16"] * (name != "empty")
    assert sorted(word for word in words for kernel in result.kernels if word in kernel) == sorted(words)
    assert (len(result.kernels), result.streams) == (len(words), {STREAM})


def test_each_tuned_size_gets_its_own_kernel(served):
    for name, tile in (("tuned, few rows", "64x16"), ("tuned, many rows", "64x32")):
        (kernel,) = (kernel for kernel in served[2][name][1].kernels if "splitk" in kernel)
        assert tile in kernel


@pytest.mark.parametrize(("name", "cause"), [("wrong type", "another type"), ("wrong shape", "has a shape")])
def test_an_input_that_no_copy_can_mend_is_an_error(served, name, cause):
    assert cause in served[2][name][1].outcome


def test_a_gemm_that_some_sizes_would_leave_without_a_kernel_stays_with_inductor(served):
    (left,) = (entry for entry in served[1].entries if not entry.taken)
    assert (left.op, "needs alignment" in left.reason) == ("bmm", True)


class Quantised(nn.Module):
    """A gate of nibbles, block-scaled FP8, and LoRA."""

    def __init__(self):
        super().__init__()
        tensors = (*quantised.nibbles_weights(256, 128, 64), *quantised.in_blocks(128, 256, 128))
        self.tensors = nn.ParameterList(nn.Parameter(x, False) for x in (*tensors, r(64, 128), r(16, 128), r(64, 16)))

    def forward(self, x, narrow, narrow_scales):
        return self.compute(x, narrow, narrow_scales, *self.tensors)

    @staticmethod
    def compute(x, narrow, narrow_scales, data, scales, w, w_scales, base, down, up):
        gate, linear = quantised.nibbles_linear(x, data, scales).chunk(2, -1)
        adapted = F.linear(x, base) + 2 * F.linear(F.linear(x, down), up)
        return F.silu(gate) * linear, quantised.block_linear(narrow, narrow_scales, w, w_scales), adapted


def packaged_and_run(program, arguments, folder):
    settings = cutlass_backend.aoti_configs(min_gemm_size=0, contenders="lean", split_k=False) | QUICK_BUILD
    with packages.tuner(packages.emulated), torch.no_grad():
        path = str(folder / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
    (result,) = packages.run(path, [arguments], folder)
    assert not isinstance(result.outcome, str), result.outcome
    return result


def test_a_package_holds_quantised_and_adapted_gemms(tmp_path):
    model, rows = Quantised(), {0: Dim("rows")}
    example, other = ((r(m, 128), *quantised.in_blocks(m, 256, 1)) for m in (32, 80))
    program = torch.export.export(model, example, dynamic_shapes=(rows,) * 3)
    result = packaged_and_run(program, other, tmp_path)
    assert_as_accurate(result.outcome, model(*other), model.compute(*clone((*other, *model.tensors), torch.float64)))
    words = ["u4xbf16", "gated", "blockscaled", "summed"]
    assert [word for word in words if any(word in kernel for kernel in result.kernels)] == words


@pytest.mark.parametrize(
    ("name", "words"), [("gemma's norm", ["_norm"]), ("deferred, sibling int8", ["_sum", "_deferred"])]
)
def test_a_package_holds_a_norm(tmp_path, name, words):
    function, arguments = (decoding.CASES | decoding.DEFERRED)[name]()
    arguments = tuple(x.cpu() for x in arguments)
    program = torch.export.export(packages.Function(function), arguments)
    result = packaged_and_run(program, arguments, tmp_path)
    assert_as_accurate(result.outcome, [function(*arguments)], [function(*clone(arguments, torch.float64))])
    assert all(word in kernel for word, kernel in zip(words, result.kernels, strict=True))


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_a_cuda_package_builds_and_holds_the_cubin(tmp_path, monkeypatch):
    """Its tensors are fake, and it is not run."""
    with FakeTensorMode():
        arguments = tuple(torch.empty(shape, device="cuda:0", dtype=torch.half) for shape in ((40, 64), (32, 64)))
    function = packages.Function(lambda x, w: F.linear(x, w).relu())
    program = torch.export.export(function, arguments, dynamic_shapes=(({0: Dim("rows")}, {}),))
    cubins = []

    def built(workload, options):
        choice = packages.unbuilt(workload, options)
        with Pool(options) as pool:
            binary = pool.binary(choice.binary.spec)
        cubins.append(Cache(options.cache_dir).read(Kind.BINARY, binary.key))
        return replace(choice, binary=binary)

    (tmp_path / "libcuda.so").symlink_to(packages.driver())
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(toolkit.find_nvrtc(None).headers.folders[0].parent))
    # These would ask for a GPU.
    monkeypatch.setattr(compile_fx, "get_cuda_device_context", lambda module: contextlib.nullcontext())
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(PythonWrapperCodegen, "generate_and_run_autotune_block", mock.Mock())
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda *_: mock.Mock(major=9, minor=0, multi_processor_count=132)
    )
    settings = cutlass_backend.aoti_configs(min_gemm_size=0, contenders="lean", shape_padding=False) | QUICK_BUILD
    with packages.tuner(built):
        settings["triton.autotune_at_compile_time"] = True
        path = torch._inductor.aoti_compile_and_package(program, inductor_configs=settings)

    with zipfile.ZipFile(path) as archive:
        library, source = (
            Path(archive.extract(next(name for name in archive.namelist() if name.endswith(end)), tmp_path))
            for end in (".so", "wrapper.cpp")
        )
    assert cubins[0] in library.read_bytes()
    body = source.read_text().split("::run_impl(")[1]
    assert body.index("stream_guard(stream") < body.index(" cutlass_backend_")  # it makes the caller's stream current

    symbols = subprocess.check_output(["nm", "--dynamic", library], text=True)
    assert "cutlass_backend" not in symbols
    torch_library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so"))
    needed = [line.split()[-1] for line in symbols.splitlines() if " U aoti_torch" in line]
    assert "aoti_torch_get_current_cuda_stream" in needed
    assert all(hasattr(torch_library, name) for name in needed)
