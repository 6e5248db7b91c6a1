"""`cutlass-backend run`, mostly in real processes. None of those imports torch, because that is slow."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import compile_fx as compiler

import cutlass_backend
from cutlass_backend.cli import main
from cutlass_backend.cli.startup import sitecustomize
from cutlass_backend.inductor import joining

RUN = [sys.executable, "-m", "cutlass_backend", "run"]
PROBE = """
import json, os, sys, __main__
loaded = [name for name in ("torch", "cutlass_backend") if name in sys.modules]
state = [sys.argv, sys.path, __name__, __main__.__file__, loaded, getattr(sys, "customised", None), sys.stdin.read()]
print(json.dumps(state))
sys.exit(7)
"""
TRAIN = """
import torch
w = torch.randn(16, 24, requires_grad=True)
torch.compile(torch.mm)(torch.randn(8, 16), w).backward(torch.ones(8, 24))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The environment has a sitecustomize of its own, and `python` is this Python."""
    monkeypatch.chdir(tmp_path)
    for folder in ("site", "my tools"):
        Path(folder).mkdir()
    Path("site/sitecustomize.py").write_text("import sys\nsys.customised = True")
    for name in ("probe.py", "-dash.py", "my tools/probe.py", "my tools/__main__.py"):
        Path(name).write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(cutlass_backend.__file__).parents[1]}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, input="typed", timeout=300)


@pytest.mark.parametrize(
    ("ours", "pythons"),
    [
        (["my tools/probe.py"], None),
        (["my tools"], None),
        (["-m", "probe"], None),
        (["--", "-dash.py"], None),
        (["python", "probe.py"], ["probe.py"]),
    ],
)
def test_a_script_sees_what_it_would_under_python(ours, pythons):
    words = [
        "--",
        "-h",
        "--v",
        "--ver",
        "--set",
        "a",
        "-m",
        "x",
        "--cache-dir=y",
        "-vv",
        "",
        "two words",
        "$HOME",
        "--",
    ]
    arguments = words[1:] if pythons else words  # after a leading `--`, argparse would leave the rest alone anyway
    done, expected = call(*RUN, *ours, *arguments), call(sys.executable, *(pythons or ours), *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (7, expected.stdout, "")
    assert json.loads(done.stdout)[4:] == [[], True, "typed"]


def test_a_traceback_is_the_scripts_alone():
    Path("fail.py").write_text("open('data.bin')")
    done = call(*RUN, "fail.py")
    assert (done.returncode, done.stderr) == (1, call(sys.executable, "fail.py").stderr)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 3)])
def test_a_signal_reaches_the_script_and_the_interpreters_flags_are_kept(number, status):
    Path("wait.py").write_text(
        "import signal, sys, time\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))\n"
        "print(__debug__)\ntime.sleep(60)"
    )
    with subprocess.Popen([RUN[0], "-u", "-O", *RUN[1:], "wait.py"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "False\n"
        process.send_signal(number)
        assert process.wait() == status


def test_our_options_reach_a_script_that_moves():
    Path("show.py").write_text(
        "import os\nos.chdir('site')\nfrom cutlass_backend import config\nprint(config.cache_dir, config.contenders)"
    )
    done = call(*RUN[:-1], "--cache-dir", "here", "run", "--set", "contenders=lean sm80", "show.py")
    assert done.stdout == f"{Path('here').absolute()} ('lean', 'sm80')\n", done.stderr


def test_a_launchers_child_joins_once_as_its_first_compilation_begins():
    """A stand-in for torch keeps this fast. The next test has the real one."""
    Path("site/torch/_inductor").mkdir(parents=True)
    Path("site/torch/__init__.py").touch()
    Path("site/torch/_inductor/compile_fx.py").write_text("def compile_fx(graph): print('compiled', graph)")
    Path("train.py").write_text(
        "from cutlass_backend.cli import run\nrun.join = lambda: print('joined')\n"
        "from torch._inductor.compile_fx import compile_fx\nprint('imported')\ncompile_fx(1)\ncompile_fx(graph=2)"
    )
    done = call(*RUN, "sh", "-c", "python train.py; echo ended")
    assert done.stdout.splitlines() == ["imported", "joined", "compiled 1", "compiled 2", "ended"], done.stderr


@pytest.mark.parametrize("has_enabled", [False, True])
def test_the_first_compilation_is_joined_forward_and_backward(has_enabled, monkeypatch, caplog):
    monkeypatch.setattr(joining, "_by_command", False)
    monkeypatch.setattr(compiler, "compile_fx", compiler.compile_fx)
    sitecustomize._load_compiler(lambda module: None, compiler)
    if has_enabled:
        cutlass_backend.enable()
    Path("train.py").write_text(TRAIN)
    runpy.run_path("train.py")
    assert [entry.sizes.m for entry in cutlass_backend.report()] == [8, 16]
    assert "max-autotune" not in caplog.text


def test_explain_joins_every_mode_when_asked_and_only_for_its_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cutlass-backend"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("train.py").write_text(TRAIN)
    for flags, gemms in ((["--every-mode"], 2), ([], 0)):
        cutlass_backend.report(clear=True)
        assert main(["explain", "--json", *flags, "train.py"]) == 0
        assert len(json.loads(capsys.readouterr().out)["entries"]) == gemms
        torch.compiler.reset()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run", "run needs something to run"),
        ("run -m", "run needs something to run"),
        ("run trian.py", "there is no script or command named trian.py"),
        ("run site", "site is neither a Python script nor a command"),
        ("run --set frozn=1 probe.py", "did you mean 'frozen'"),
        ("explain --every-mode", "--every-mode needs a script"),
    ],
)
def test_it_names_the_cause_and_runs_nothing(line, cause, capsys, monkeypatch):
    monkeypatch.setattr(os, "execvpe", None)
    assert (main(line.split()), cause in capsys.readouterr().err) == (1, True)
