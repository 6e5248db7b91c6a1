"""cuBLASLt as the only contender."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_backend
from cutlass_backend.runtime import cublaslt
from cutlass_backend.runtime.dispatch import FusedGemm
from tests.support.gpu import forced
from tests.support.numerics import assert_right, kernels_run_by

pytest.importorskip("nvmath")


def r(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype) / 4


def ffn(x, w, bias):
    return F.gelu(F.linear(x, w, bias), approximate="tanh")


def assert_it_won():
    assert [entry.winner for entry in cutlass_backend.report()] == ["cublaslt"], cutlass_backend.report()


@pytest.fixture
def launches(monkeypatch):
    """A fallback gives the right values too, so the library's calls are counted."""
    library, calls = cublaslt.bindings(), []
    matmul = library.matmul
    monkeypatch.setattr(library, "matmul", lambda *arguments: calls.append(matmul(*arguments)))
    return calls


CASES = {
    "gelu": (ffn, lambda: (r(300, 136), r(520, 136), r(520))),
    "bias and residual": (
        lambda x, w, bias, aux: F.linear(x, w, bias) + aux,
        lambda: (r(300, 136), r(520, 136), r(520), r(300, 520)),
    ),
    "column-major half": (torch.mm, lambda: (r(136, 304, dtype=torch.half).T, r(136, 520, dtype=torch.half))),
    "baddbmm": (
        lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5, beta=-2),
        lambda: (r(3, 72, 200), r(3, 72, 64), r(3, 64, 200)),
    ),
    "odd sizes": (torch.mm, lambda: (r(67, 131), r(131, 93))),
}


@pytest.mark.parametrize("name", CASES)
def test_it_computes_the_whole_function(name, launches):
    function, make = CASES[name]
    compiled, arguments = forced(function, "cublaslt"), make()
    assert_right(function, compiled, arguments)
    assert_it_won()
    launches.clear()
    names = kernels_run_by(compiled, *arguments)
    assert len(launches) == 1
    assert name == "odd sizes" or not any("triton" in each for each in names), names


def test_relu_keeps_nan_whether_or_not_it_is_fused():
    def function(x, w, bias):
        return F.linear(x, w, bias).relu()

    arguments = r(256, 128), r(512, 128), r(512)
    arguments[0][3, 5] = torch.nan
    assert_right(function, forced(function, "cublaslt"), arguments)
    assert_it_won()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
def test_types_that_no_family_takes(dtype, launches):
    def function(c, a, b):
        return torch.addmm(c, a, b, alpha=2, beta=0.5) if dtype is torch.float64 else a @ b

    arguments = r(70, 90, dtype=dtype), r(70, 130, dtype=dtype), r(90, 130, dtype=dtype).T
    compiled, expected = forced(function, "cublaslt"), function(*arguments)
    assert float((compiled(*arguments) - expected).norm() / expected.norm()) < 100 * torch.finfo(dtype).eps
    assert_it_won()
    launches.clear()
    compiled(*arguments)
    assert len(launches) == 1


def test_fp8_with_tensor_wise_scales():
    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)

    operands = (r(rows, 256).to(torch.float8_e4m3fn) for rows in (272, 528))
    arguments = (*operands, *(torch.tensor(scale, device="cuda") for scale in (0.75, 3.0)))
    expected = function(*arguments).float()
    assert float((forced(function, "cublaslt")(*arguments) - expected).norm() / expected.norm()) < 5e-3
    assert_it_won()


@pytest.fixture(scope="module")
def gemm():
    """A long K, so that it may be split through a workspace."""
    program = cutlass_backend.tune(ffn, r(64, 8192), r(256, 8192), r(256), contenders="cublaslt").program
    fused = FusedGemm(program)

    def run(x, w, bias):
        fused(x, w.T, bias, out := x.new_empty(len(x), len(w)))
        return out

    return run


def test_other_sizes_and_misaligned_tensors(gemm, launches):
    w, bias = r(256, 8192), r(256)
    for rows in (64, 1, 333):
        assert_right(ffn, gemm, (r(rows, 8192), w, bias))
    assert len(launches) == 3
    assert_right(ffn, gemm, (r(64 * 8192 + 1)[1:].view(64, 8192), w, bias))
    assert_right(ffn, gemm, (r(64, 8192), w, r(257)[1:]))


def test_two_streams_and_a_cuda_graph(gemm):
    calls = [(r(64, 8192), r(256, 8192), r(256)) for _ in range(2)]
    expected, streams = [gemm(*arguments) for arguments in calls], [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for stream, arguments in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                results.append(gemm(*arguments))
    torch.cuda.synchronize()
    assert sum(int((got != right).sum()) for got, right in zip(results, expected * 20, strict=True)) == 0

    graph, new_size = torch.cuda.CUDAGraph(), (r(48, 8192), *calls[0][1:])
    with torch.cuda.graph(graph):
        captured = gemm(*calls[0]), gemm(*new_size)
    for target, source in zip(calls[0], calls[1], strict=True):
        target.copy_(source)
    graph.replay()
    assert torch.equal(captured[0], expected[1])
    assert torch.equal(captured[1], gemm(*new_size))


def test_it_races_under_max_autotune():
    compiled = forced(ffn, contenders=["lean", "cublaslt"], max_autotune=True, max_autotune_gemm_backends="ATEN")
    assert_right(ffn, compiled, (r(512, 256), r(512, 256), r(512)))
    (entry,) = cutlass_backend.report()
    assert {trial.contender.split("_")[0] for trial in entry.finalists} == {"cublaslt", "cutlass"}, entry.trials
