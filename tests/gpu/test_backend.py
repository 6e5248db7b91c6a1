"""The ways in, and the settings of torch's that must keep working."""

import copy
import json
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import cutlass_backend
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.errors import LaunchError, UnsupportedError
from tests.support.cases import r
from tests.support.gpu import ffn, ffn_arguments, forced
from tests.support.numerics import assert_as_accurate, assert_ours, assert_right, kernels_run_by

LARGE = (8192, 3072, 256)  # the epilogue is most of Inductor's time, so we win by far


def test_default_mode_races_inductor_and_wins():
    compiled, arguments = torch.compile(ffn, backend="cutlass"), ffn_arguments(*LARGE)
    state = torch.cuda.get_rng_state()
    assert_right(ffn, compiled, arguments)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert_ours(kernels_run_by(compiled, *arguments), "lean", alone=True)
    (entry,) = cutlass_backend.report()
    assert "inductor" in {trial.contender for trial in entry.finalists}
    assert not any("collective" in trial.contender or trial.failure for trial in entry.trials)


def test_enable_joins_stock_max_autotune_where_collective_competes():
    arguments = ffn_arguments(*LARGE)
    cutlass_backend.enable(max_candidates=1, allow_kernels="128x128_2x1_pingpong")
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"):
        compiled = torch.compile(ffn, mode="max-autotune")
        for _ in range(3):
            assert_right(ffn, compiled, arguments)
        assert_ours(kernels_run_by(compiled, *arguments))
    (entry,) = cutlass_backend.report()
    assert {"lean", "collective"} == {t.contender.split("_")[2] for t in entry.finalists if t.key}


def test_small_gemms_are_left_alone():
    compiled, arguments = torch.compile(ffn, backend="cutlass"), ffn_arguments(64, 64, 64)
    assert_right(ffn, compiled, arguments)
    assert "min_gemm_size" in cutlass_backend.report()[0].reason


@pytest.mark.parametrize(
    "options", [{}, {"fast_math": False}, {"check_arguments": True}, {"cpp_wrapper": True}], ids=str
)
def test_fp16_with_options(options):
    compiled, arguments = forced(ffn, **options), ffn_arguments(dtype=torch.float16)
    assert_right(ffn, compiled, arguments)
    assert_ours(kernels_run_by(compiled, *arguments), alone=True)


def test_fp16_tanh_is_as_accurate_as_eager():
    def function(a, b):
        y = a @ b
        return y.tanh(), F.gelu(y, approximate="tanh"), F.silu(y)

    assert_right(function, forced(function), (r(512, 64, dtype=torch.float16), r(64, 512, dtype=torch.float16)))


def test_without_epilogue_fusion_inductor_does_the_activation():
    compiled, arguments = forced(ffn, epilogue_fusion=False), ffn_arguments()
    assert_right(ffn, compiled, arguments)
    names = kernels_run_by(compiled, *arguments)
    assert_ours(names)
    assert any("triton" in name for name in names)


def test_emulate_precision_casts_gives_eagers_bits():
    def function(a, b, c):
        return ((a @ b) * c + c) * 0.3

    arguments = ((r(256, 64) * 8).round(), (r(64, 256) * 8).round() / 8, r(256, 256))  # so that the product is exact
    compiled = forced(function, emulate_precision_casts=True)
    assert torch.equal(compiled(*arguments), function(*arguments))
    assert_ours(kernels_run_by(compiled, *arguments), alone=True)


def test_deterministic_algorithms_take_timing_out_of_the_numerics(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        compiled, arguments = torch.compile(ffn, backend="cutlass"), ffn_arguments(*LARGE)
        first = assert_right(ffn, compiled, arguments)
        assert_ours(kernels_run_by(compiled, *arguments))
        assert cutlass_backend.report()[0].speedup is None
        for tile in ("64x128_1x1_pingpong", "128x256_1x2_cooperative"):
            torch._dynamo.reset()
            assert torch.equal(forced(ffn, allow_kernels=tile)(*arguments), first)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_column_major_output(family):
    def function(a, b, c):
        return (a @ b + c).T.contiguous()

    compiled, arguments = forced(function, family), (r(384, 128), r(128, 256), r(256))
    assert assert_right(function, compiled, arguments).is_contiguous()
    assert_ours(kernels_run_by(compiled, *arguments), family, alone=True)


def test_inputs_that_are_views():
    def function(x, w, positions, scales, flipped, wide):
        y = (F.linear(x, w) + positions[:96]) * scales[:, None, :1].expand(-1, 96, 256)
        return y + flipped.mT - wide[..., 8:520:2]

    compiled, arguments = forced(function), (r(6, 96, 64), r(256, 64), r(128, 256), r(6, 4), r(6, 256, 96), r(96, 528))
    assert_right(function, compiled, arguments)
    assert_ours(kernels_run_by(compiled, *arguments), alone=True)


@pytest.mark.parametrize("layout", ["A transposed", "B transposed", "output transposed"])
def test_a_layout_that_wins_is_used(layout, monkeypatch, tmp_path):
    def function(a, b):
        return (a.flip(0) @ b.flip(1)).flip(0).amax(1)  # a reduction keeps the new order from reaching the caller

    # The variants' charges differ, as the three tensors' sizes do. Make one of them a reward.
    size = 2 * {"A": 256 * 64, "B": 64 * 384, "output": 256 * 384}[layout.split()[0]]
    monkeypatch.setattr(Gpu, "microseconds", lambda self, overhead: 0 if overhead.bytes == size else 10**6)
    options = {"contenders": "lean inductor", "max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
    compiled, arguments = forced(function, cache_dir=tmp_path, **options), (r(256, 64), r(64, 384))
    assert_right(function, compiled, arguments)
    (entry,) = cutlass_backend.report()
    assert entry.variant == f"whole, {layout}"
    assert entry.winner in kernels_run_by(compiled, *arguments)


def test_odd_vocabulary_is_padded_in_both_directions():
    def function(x, w, target):
        loss = F.cross_entropy(F.linear(x, w).float(), target)
        return loss, *torch.autograd.grad(loss, (x, w))

    x, w = r(512, 256).requires_grad_(), r(5003, 256).requires_grad_()
    target = torch.randint(5003, (512,), device="cuda")
    loss = forced(lambda x, w: F.cross_entropy(F.linear(x, w).float(), target))(x, w)
    got = torch.autograd.grad(loss, (x, w))
    assert_as_accurate(got, function(x, w, target)[1:], function(x.double(), w.double(), target)[1:])
    assert [entry.taken for entry in cutlass_backend.report()] == [True] * 3


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_more_than_2_to_the_32_elements(family):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    a, b = r(66000, 64), r(64, 65544)
    compiled = forced(lambda a, b: (a @ b).relu(), family, autotune_timeout=120)
    got = compiled(a, b)
    assert got.numel() > 2**32
    assert cutlass_backend.report()[0].taken
    for rows in (slice(0, 256), slice(32700, 32900), slice(65400, None)):
        assert_as_accurate(got[rows], (a[rows] @ b).relu(), (a[rows].double() @ b.double()).relu())


def test_vit_eagerly_under_cuda_graphs_and_on_a_side_stream():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_base_patch16_224", depth=2).to("cuda", torch.bfloat16).eval()
    images = torch.randn(8, 3, 224, 224, device="cuda").bfloat16()
    with torch.no_grad():
        eager, exact = model(images), copy.deepcopy(model).double()(images.double())
        compiled = forced(model, **{"triton.cudagraphs": True})
        for _ in range(4):
            assert_as_accurate(compiled(images), eager, exact)
        assert_ours(kernels_run_by(compiled, images))
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

        compiled, stream = forced(model), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            compiled(images)
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would now run too early
            got = compiled(images.clone())
        stream.synchronize()
        assert_as_accurate(got, eager, exact)
    assert "blocks.0.mlp.fc1" in str(cutlass_backend.report())


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_two_threads_two_streams_and_a_thousand_replays(family):
    inputs = [ffn_arguments() for _ in range(2)]
    tuned = cutlass_backend.tune(ffn, *inputs[0], contenders=[family], max_candidates=1)
    expected = [assert_right(ffn, tuned, arguments) for arguments in inputs]
    torch.cuda.synchronize()
    agreed = []

    def work(arguments, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.append(all([torch.equal(out, right) for out in [tuned(*arguments) for _ in range(200)]]))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True, True]

    graph, wrong = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        wrong += (tuned(*inputs[0]).ne_(expected[0])).sum()
    for _ in range(1000):
        graph.replay()
    assert wrong.item() == 0


def test_direct_api():
    arguments = ffn_arguments()
    tuned = cutlass_backend.tune(ffn, *arguments, max_candidates=1)
    assert_right(ffn, tuned, arguments)  # after a stored decision, the first call also loads the kernel
    assert kernels_run_by(tuned, *arguments) == [tuned.name]
    assert "normal_cdf" in tuned.source
    with pytest.raises(LaunchError, match=r"argument 0 .*'shape': \(8, 256\)"):
        tuned(arguments[0][:8], *arguments[1:])
    with pytest.raises(UnsupportedError, match="cannot be fused"):
        cutlass_backend.tune(lambda a, b: (a @ b).sum(0), r(64, 64), r(64, 64))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    arguments = [tensor.to("cuda:1") for tensor in ffn_arguments()]
    assert_right(ffn, forced(ffn), arguments)
    assert_right(ffn, cutlass_backend.tune(ffn, *arguments, max_candidates=1), arguments)
    assert torch.cuda.current_device() == 0
    assert all(entry.taken for entry in cutlass_backend.report())


SCRIPT = """
import logging, sys, torch
logging.basicConfig(stream=sys.stdout, format="%(message)s"); logging.getLogger("cutlass_backend").setLevel("DEBUG")
x = torch.ones(512, 512, device="cuda", dtype=torch.bfloat16)
options = {"min_gemm_size": 0, "contenders": "lean", "max_candidates": 1}
assert torch.compile(lambda x: (x @ x).relu() + 4 * x, backend="cutlass", options=options)(x).eq(512 + 4).all()
import cutlass_backend
print("WINNER", cutlass_backend.report()[0].winner)
"""


def test_a_second_process_and_a_shipped_cache_build_and_time_nothing(tmp_path, monkeypatch):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True, timeout=300
        ).stdout

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "mein Zwischenspeicher ü"))
    first = run("-c", SCRIPT)
    assert "building cutlass_backend_lean" in first
    assert "tuning process early" in first
    second = run("-c", SCRIPT)
    assert "decision" not in second, "Inductor's own cache should have answered"
    run("-m", "cutlass_backend", "cache", "export", str(tmp_path / "kernels.zip"))
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("CUTLASS_BACKEND_CUDA_HOME", str(tmp_path / "no toolkit"))
    run("-m", "cutlass_backend", "cache", "import", str(tmp_path / "kernels.zip"))
    for later in (second, run("-c", SCRIPT)):
        assert "building" not in later
        assert "tuning" not in later
        assert f"runs {first.split()[-1]}" in later
        assert later.split()[-2:] == first.split()[-2:]


def test_kernels_keep_to_the_sm_carveout(tmp_path):
    def blocks():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            assert_right(ffn, compiled, arguments)
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return next(event["args"]["grid"][0] for event in events if event["name"].startswith("cutlass_backend_lean"))

    compiled, arguments = forced(ffn), ffn_arguments(8192, 2048)
    compiled(*arguments)
    everything = blocks()
    torch._C._set_sm_carveout_experimental(32)
    try:
        assert blocks() == everything - 32
    finally:
        torch._C._set_sm_carveout_experimental(None)


def test_a_kernel_stays_in_a_green_context(tmp_path):
    """It calls the kernel directly, because Inductor's own code makes the primary context current."""
    script = """
import json, sys, torch, cutlass_backend
from tests.support.gpu import ffn, ffn_arguments

arguments = ffn_arguments()
kernel = cutlass_backend.tune(ffn, *arguments, max_candidates=1)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    outside = kernel(*arguments).neg_()
    torch.cuda.synchronize()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    inside = kernel(*arguments).neg_()
    green.pop_context()
    torch.cuda.synchronize()
assert torch.equal(inside, outside)
profile.export_chrome_trace(sys.argv[1])
events = [e for e in json.load(open(sys.argv[1]))["traceEvents"] if e.get("cat") == "kernel"]
places = lambda word: sorted((e["args"]["context"], e["args"]["stream"]) for e in events if word in e["name"])
ours, torchs = places("cutlass_backend_lean"), places("neg")
assert ours == torchs and len(set(ours)) == 2, (ours, torchs, [e["name"] for e in events])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "trace.json"], check=True, timeout=300)
