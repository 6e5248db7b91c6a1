"""The examples at full size, each copied out of the checkout and run on an installed copy of the project."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wheel

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = [sys.executable, "-m", "cutlass_backend"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
CACHE = ["--cache-dir", "cache"]
RUN = ["run", *CACHE]

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the `examples` extra")


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    return wheel.install(tmp_path_factory.mktemp("wheel"), from_git=getattr(request, "param", None) == "git")


@pytest.fixture(autouse=True)
def our_kernels_win(site, tmp_path, monkeypatch):
    """Inductor does not compete, so no result depends on a timing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.setenv("CUTLASS_BACKEND_CONTENDERS", "lean")
    monkeypatch.setenv("CUTLASS_BACKEND_MAX_CANDIDATES", "1")


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("site", ["wheel", "git"], indirect=True)
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_runs_on_our_kernels(name):
    Path("example.py").write_text((EXAMPLES / f"{name}.py").read_text())
    done = call(*COMMAND, "explain", "--json", "example.py")
    assert any(entry["winner"] != "inductor" for entry in json.loads(done.stdout)["entries"])
    verdict = re.search(r"differs? from eager.* ([\d.]+)%|loss went from ([\d.]+) to ([\d.]+)\.", done.stderr)
    if name != "generate":
        assert float(verdict[1]) < 3 if verdict[1] else float(verdict[3]) < float(verdict[2])


@pytest.mark.parametrize(
    "launcher",
    [[*COMMAND, *RUN], [*COMMAND, *RUN, *TORCHRUN], [*TORCHRUN, "-m", "cutlass_backend", *RUN]],
    ids=["alone", "around torchrun", "under torchrun"],
)
def test_an_unedited_trainer_script_trains_on_our_kernels_forward_and_backward(launcher):
    lines = (EXAMPLES / "finetune.py").read_text().splitlines(keepends=True)
    profiled = """with torch.profiler.profile() as profile:
        trainer.train()
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert any(name.startswith("cutlass_backend_lean") for name in launches)"""
    script = "".join(line for line in lines if "cutlass_backend" not in line).replace("trainer.train()", profiled)
    Path("train.py").write_text(script)
    call(*launcher, "train.py")
    entries = json.loads(call(*COMMAND, "explain", "--json", *CACHE).stdout)["entries"]
    assert {"backward" in entry["place"] for entry in entries if entry["winner"] != "inductor"} == {False, True}
