import json
import subprocess
import sys

# A training step, and then under CUDA graphs a step that advances a position in a cache.
SCRIPT = """
import torch

def train(x):
    return torch.relu(layer(x))

def decode(x):
    cache.index_copy_(0, position, torch.relu(layer(x))[None])
    position.add_(1)
    return cache.sum()

options = {"min_gemm_size": 0, "contenders": ["lean", "inductor"], "max_candidates": 1}
layer = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
x = torch.randn(4096, 1024, device="cuda", dtype=torch.bfloat16)
torch.compile(train, backend="cutlass", options=options)(x).sum().backward()

cache, position = x.new_zeros(4, 4096, 1024), torch.zeros(1, dtype=torch.int64, device="cuda")
torch._dynamo.mark_static_address(cache)
torch._dynamo.mark_static_address(position)
step = torch.compile(decode, backend="cutlass", options=options | {"triton.cudagraphs": True})
with torch.no_grad():
    for _ in range(3):
        step(x)
assert position.item() == 3
"""


def test_training_and_cuda_graphs_are_measured(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "cutlass_backend", "explain", "--measure", "--json", tmp_path / "model.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    train, decode = measured = report["measurements"]
    assert [(each["reason"], each["calls"], len(each["graphs"])) for each in measured] == [(None, 1, 2), (None, 3, 1)]
    assert (train["timing"]["with_backward"], decode["timing"]["with_backward"]) == (True, False)
    assert all(each["timing"][side] > 0 for each in measured for side in ("ours", "inductor"))
    assert abs(train["estimated_saving"] + decode["estimated_saving"] - report["estimated_saving"]) < 0.1
