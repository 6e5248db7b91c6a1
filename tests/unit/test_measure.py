import json
import sys
import types
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from cutlass_backend import reporting
from cutlass_backend.cli import main
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.measuring import turns
from cutlass_backend.measuring.inputs import Inputs, SavedInputs
from cutlass_backend.measuring.replay import Call

# Its graphs hold only GEMMs, so that Inductor has no C++ to build.
SCRIPT = """
import sys, torch, cutlass_backend

def train(x, w):
    return x @ w

def joined(x):
    return x @ x.T

@torch.library.custom_op("measured::once", mutates_args=())
def once(x: torch.Tensor) -> torch.Tensor:
    if ran:
        raise RuntimeError("<b>only once</b>")
    ran.append(True)
    return x.clone()

ran = []
once.register_fake(torch.empty_like)
torch.manual_seed(0)
w = torch.nn.Parameter(torch.randn(16, 8))
step = torch.compile(train, backend="cutlass", dynamic=True)
for rows in (24, 40):
    step(torch.randn(rows, 16), w).sum().backward()
cutlass_backend.enable()
with torch.inference_mode():
    torch.compile(joined, options={"max_autotune": True, "max_autotune_gemm_backends": "ATEN"})(torch.randn(4, 16))
    torch.compile(lambda x: x.T @ x)(torch.randn(4, 16))
torch.compile(lambda x: once(x @ x), backend="cutlass")(torch.randn(8, 8))
state = [w.tolist(), w.grad.tolist(), torch.rand(1).item()]
open(sys.argv[1], "w").write(repr(state))
"""


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0.002)
    monkeypatch.setattr(sys, "argv", ["cutlass-backend"])
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_a_script_is_measured_and_computes_the_same(tmp_path, capsys):
    script, page, saved = tmp_path / "model.py", tmp_path / "page.html", tmp_path / "run.json"
    script.write_text(SCRIPT)
    command = ["explain", "--measure", "--json", "--html", str(page), str(script), str(tmp_path / "state")]
    for _ in ("cold", "from Inductor's cache"):
        torch._dynamo.reset()
        reporting.report(clear=True)
        assert main(command) == 0
        saved.write_text(capsys.readouterr().out)
        report = reporting.read(saved)
        train, joined, failed = report.measurements
        assert [graph.copies for graph in report.graphs] == [1] * 4  # Inductor's versions did not run our pass
        assert (train.place, train.calls, train.graphs) == ("train (model.py:4) on 24x16", 2, (0, 1))
        assert (train.timing.with_backward, joined.timing.with_backward, joined.graphs) == (True, False, (2,))
        assert (failed.timing, failed.reason) == (None, "running it again failed: <b>only once</b>")
    assert "forward and backward" in str(report)
    assert ("&lt;b&gt;only once" in page.read_text(), "<b>" in page.read_text()) == (True, False)
    assert json.loads(saved.read_text())["measurements"][0]["estimated_saving"] == 0

    torch.manual_seed(0)
    w = torch.nn.Parameter(torch.randn(16, 8))
    for rows in (24, 40):
        (torch.randn(rows, 16) @ w).sum().backward()
    torch.randn(4, 16), torch.randn(4, 16), torch.randn(8, 8)
    weights, gradient, draw = json.loads((tmp_path / "state").read_text())
    assert (weights, draw) == (w.tolist(), torch.rand(1).item())
    torch.testing.assert_close(torch.tensor(gradient), w.grad)


def test_measure_needs_a_script_with_a_graph(tmp_path, capsys):
    assert (main(["explain", "--measure"]), "needs a script" in capsys.readouterr().err) == (1, True)
    (tmp_path / "idle.py").write_text("")
    assert main(["explain", "--measure", str(tmp_path / "idle.py")]) == 0
    assert "nothing was measured" in capsys.readouterr().err


def test_copies_keep_values_layouts_and_aliases_and_not_the_originals():
    base = torch.randn(6, 8)
    given = [base[1:, 2:].T, base[3], torch.arange(3).expand(2, 3), torch.empty(0, 4), TwoTensor(base + 1, base + 2), 7]
    saved = SavedInputs(given)
    made = Inputs(saved).arguments()
    for old, new in zip(given[:4], made, strict=False):
        assert (new.tolist(), new.stride(), new.storage_offset()) == (old.tolist(), old.stride(), old.storage_offset())
    assert (made[4].b.tolist(), made[5]) == (given[4].b.tolist(), 7)
    made[1].zero_()
    assert (made[0][:, 2].any(), base[3].all()) == (False, True)
    alive = weakref.ref(base)
    del base, given, old
    assert alive() is None


@pytest.mark.parametrize(("value", "cause"), [(torch.eye(2).to_sparse(), "sparse"), (torch.Generator(), "Generator")])
def test_an_input_that_cannot_be_copied_is_named(value, cause):
    with pytest.raises(UnsupportedError, match=cause):
        SavedInputs([value])


def test_written_inputs_are_copies_and_positions_stay_in_range():
    position, cache, x = torch.zeros((), dtype=torch.int64), torch.zeros(2), torch.ones(3, requires_grad=True) * 2
    seen = set()

    def graph(position, cache, x):
        seen.add(int(position))
        cache[position] += 1
        position += 1
        return [x.relu_()]

    assert Call([position, cache, x]).time(graph, graph).with_backward
    assert (seen, int(position), cache.tolist()) == ({0}, 0, [0, 0])


def test_only_the_settled_half_of_a_turn_counts(monkeypatch):
    """On a made-up clock, the first runs of each turn are slow."""
    clock = types.SimpleNamespace(now=0.0, slow=0)
    monkeypatch.setattr(turns, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def run(microseconds):
        clock.slow -= 1
        clock.now += microseconds * (10 if clock.slow >= 0 else 1) / 1e6

    times = turns.take_turns(lambda: run(70), lambda: run(100), lambda: setattr(clock, "slow", 5), on_gpu=False)
    assert (*times[:2], *times[2]) == pytest.approx([70, 100] + [30] * turns.ROUNDS)
