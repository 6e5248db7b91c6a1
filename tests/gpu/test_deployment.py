"""What one process tuned serves another that has empty caches at other paths and no compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, logging, pathlib, sys, torch
rows, mode, load, save = sys.argv[1:]
if load:
    assert torch.compiler.load_cache_artifacts(pathlib.Path(load).read_bytes())
import cutlass_backend
from tests.support.gpu import ffn, ffn_arguments
from tests.support.numerics import kernels_run_by
logging.basicConfig(); logging.getLogger("cutlass_backend").setLevel("DEBUG")
x, w, bias = ffn_arguments(int(rows))
torch._dynamo.mark_dynamic(x, 0)
options = {"min_gemm_size": 0, "contenders": ["lean"], "max_candidates": 1, "shape_padding": False}
compiled = torch.compile(ffn, backend="cutlass", options=options | torch._inductor.list_mode_options(mode))
for _ in range(3):
    torch.testing.assert_close(compiled(x, w, bias), ffn(x, w, bias), atol=0.05, rtol=0.02)
ran = list(kernels_run_by(compiled, x, w, bias))
print(json.dumps({"winner": cutlass_backend.report()[0].winner, "ran": ran}))
if save:
    pathlib.Path(save).write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def python(machine, *arguments, **options):
    """Runs with the caches that lie in the folder `machine`."""
    variables = {f"CUTLASS_BACKEND_{name.upper()}": str(value) for name, value in options.items()}
    variables |= {"CUTLASS_BACKEND_CACHE_DIR": str(machine / "ours"), "TORCHINDUCTOR_CACHE_DIR": str(machine / "torch")}
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    return subprocess.run(command, env=os.environ | variables, cwd=root, capture_output=True, text=True, timeout=600)


def serve(machine, rows=1024, mode="default", load="", save="", **options):
    """The winner, and the log."""
    done = python(machine, "-c", SCRIPT, rows, mode, load, save, **options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["winner"] in result["ran"]
    return result["winner"], done.stderr


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    winner, log = serve(folder)
    assert "cutlass_backend: tuning 1 GEMM" in log
    assert "cutlass_backend: took 1 of 1 GEMM" in log
    assert serve(folder, save=folder / "artifacts")[0] == winner  # from a warm cache
    assert python(folder, "-m", "cutlass_backend", "cache", "export", folder / "kernels.zip").returncode == 0
    return folder, winner


@pytest.mark.parametrize("carrier", ["artifacts", "archive"])
@pytest.mark.parametrize(
    ("rows", "mode", "frozen"), [(1024, "default", False), (1000, "default", True), (1000, "reduce-overhead", "strict")]
)
def test_another_machine_builds_and_times_nothing(tuned, carrier, rows, mode, frozen, tmp_path):
    folder, winner = tuned
    if carrier == "archive":
        assert python(tmp_path, "-m", "cutlass_backend", "cache", "import", folder / "kernels.zip").returncode == 0
    load = folder / "artifacts" if carrier == "artifacts" else ""
    served, log = serve(tmp_path, rows, mode, load, frozen=frozen, cuda_home=tmp_path / "no toolkit")
    assert served == winner
    ours = [line for line in log.splitlines() if "cutlass_backend:" in line]
    assert [line for line in ours if "building" in line or "tuning" in line or "WARNING" in line] == []


def test_strict_names_what_differs(tuned, tmp_path):
    artifacts = tuned[0] / "artifacts"
    done = python(tmp_path, "-c", SCRIPT, 1024, "default", artifacts, "", frozen="strict", fast_math=False)
    assert (done.returncode, "fast_math (True there, False here)" in done.stderr) == (1, True), done.stderr
