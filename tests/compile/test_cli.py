import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch

from cutlass_backend import reporting
from cutlass_backend.cli import main
from cutlass_backend.reporting import Entry, Report
from tests.support import wheel
from tests.support.tuning import decide, task, winner

pytestmark = pytest.mark.usefixtures("fake_gpu")

ONE = ("--set", "max_candidates=1")


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed.err if status else printed.out

    return call


def test_precompile_list_standalone_and_ship(run, tmp_path):
    built = run(
        "precompile",
        "2x512 \u00d7 256,128",
        "--epilogue",
        "gelu(acc + bias) * aux2",
        "--dtype",
        "FP16",
        "--arch",
        "9.0",
        *ONE,
    )
    key, *_, name = built.splitlines()[0].split()
    assert name.startswith("cutlass_backend_lean_f16_tn_")
    assert name in run("cache", "list")
    run("standalone", key, "-o", tmp_path / "out put")
    source, program = sorted((tmp_path / "out put").iterdir(), reverse=True)
    assert ("Work defaults{2, 512, 256, 128," in source.read_text(), os.access(program, os.X_OK)) == (True, True)
    run("standalone", key, "-o", tmp_path / "out put")
    source.write_text("// edited")
    assert "may be your edits" in run("standalone", key, "-o", tmp_path / "out put", status=1)
    assert source.read_text() == "// edited"

    run("cache", "export", tmp_path / "a.zip")
    run("cache", "prune", "--max-size", "0")
    assert "Binaries:   0" in run("cache", "info")
    run("--cache-dir", tmp_path / "other", "cache", "import", tmp_path / "a.zip")
    assert name in run("cache", "list", "--cache-dir", tmp_path / "other")
    run("cache", "clear", "--cache-dir", tmp_path / "other")
    assert "no kernel" in run("standalone", name, "--cache-dir", tmp_path / "other", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epilogue", "__import__('os').abort() + acc"], "not a known input, function or operator"),
        (["--epilogue", "acc + weights"], "'weights' is not a known"),
        (["--epilogue", "acc +"], "invalid syntax"),
        (["--epilogue", "acc * 9 ** 9 ** 9 ** 9"], "cannot use the epilogue"),
        (["--epilogue", " " + "-" * 1500 + "acc"], "cannot use the epilogue"),
        (["--epilogue", "bias"], "must use `acc`"),
        (["--arch", "sm_70"], "no kernel for sm_70"),
        (["--arch", "sm_75"], "float16 operands only"),
        (["--arch", "sm_990"], "does not know sm_990; install a CUDA toolkit that does"),
        (["64x64x65", "--set", "contenders=lean"], "16 bytes"),
        (["--set", "max_candidate=1"], "did you mean 'max_candidates'"),
        (["--report", "missing.json"], "No such file"),
    ],
)
def test_precompile_names_the_cause(run, arguments, message):
    assert message in run("precompile", "64x64x64", *arguments, status=1)


def test_precompile_for_another_card(run):
    *kernels, summary = run("precompile", "100x72x64", "--arch", "8.6", *ONE).splitlines()
    assert ["cutlass_backend_sm80_bf16_tn_" in line for line in kernels] == [True]
    assert summary.startswith("1 kernels for sm_86")


@pytest.fixture
def saved_report(tmp_path):
    each = task()
    decision, workloads = decide(each), each.variants[0].workloads
    sizes = decision.choices[0].sizes
    entries = [
        Entry(
            place,
            "mm",
            "bfloat16",
            sizes,
            "relu(acc)",
            winner(decision),
            4.8,
            None,
            "whole",
            decision.trials,
            workloads,
        )
        for place in ("<script>alert(1)</script>", "layers.1")
    ]
    entries.append(Entry("head", "mm", "float32", sizes, None, "inductor", reason="its operands are torch.float32"))
    path = tmp_path / "report.json"
    path.write_text(Report(tuple(entries)).to_json(), encoding="utf-16")  # as PowerShell's `>` saves it
    return path


def test_explain_a_saved_report_and_build_from_it(run, saved_report, tmp_path):
    table = run("explain", "--html", tmp_path / "page.html", saved_report)
    for text in (
        "+1 more",
        "relu(acc)",
        "4.80x",
        "inductor 500.0 us",
        "its operands are torch.float32",
        "2 of 3 GEMMs",
    ):
        assert text in table
    page = (tmp_path / "page.html").read_text()
    assert ("<script" in page, "http" in page, "&lt;script&gt;" in page) == (False, False, True)
    assert page.count('class="chart"') == 4
    assert json.loads(run("explain", "--json", saved_report))["entries"][2]["place"] == "head"
    assert "1 kernels" in run("precompile", "--report", saved_report, *ONE)

    reporting.record(reporting.read(saved_report), reporting.Cache(Path(os.environ["CUTLASS_BACKEND_CACHE_DIR"])))
    assert run("explain") == table
    assert "1 kernels" in run("precompile", "--recorded", *ONE)
    saved_report.write_text("{")
    assert "not the output of" in run("explain", saved_report, status=1)


def test_explain_runs_a_script(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "import os, sys, torch\nprint('chatter')\nos.system('echo chatter')\n"
        "torch.compile(torch.nn.Linear(int(sys.argv[2]), 8), backend='cutlass')(torch.ones(4, 24))\nsys.exit(3)"
    )
    command = [sys.executable, "-m", "cutlass_backend", "explain", "--json", script, "--width", "24"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["entries"][0]["sizes"]["k"]) == (3, 24)


def test_settings_on_both_sides_of_the_subcommand_apply(run, tmp_path):
    info = run("--set", f"cache_dir={tmp_path}/mine", "cache", "info", "--set", "cache_size_limit=7MB")
    assert (f"{tmp_path}/mine" in info, "limit of 7 MB" in info) == (True, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is the demo for machines without a GPU")
def test_the_installed_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    site = wheel.install(tmp_path)
    script = (
        "import sys, cutlass_backend.cli as c, cutlass_backend.version as v; print(v.TEMPLATES); sys.exit(c.main())"
    )
    command = [sys.executable, "-c", script, "demo", "--set", "contenders=lean"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.stdout.startswith(str(site)), done.stderr
    assert ("No GPU" in done.stdout, done.stdout.count("cutlass_backend_lean")) == (True, 2), done.stderr


def test_the_progress_bar_shows_on_a_terminal_only():
    command = [sys.executable, "-m", "cutlass_backend", "precompile", "64x64x64", *ONE]
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"cutlass_backend: building" in terminal.read(4096)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
