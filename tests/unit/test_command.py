"""The command does what was meant, or names the cause and changes nothing. Nothing here builds a kernel."""

import argparse
import errno
import json
import os
import random
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from cutlass_backend.autotune import ahead, journal
from cutlass_backend.autotune.task import Decision, Trial
from cutlass_backend.cli import main
from cutlass_backend.cli.sizes import parse_sizes
from cutlass_backend.ir.problem import Sizes
from tests.support import tuning

RELEASED = Path(__file__).parents[1] / "release/0.1.0"
SCRIPT = "import sys\nprint('ran with', sys.argv[1:])\n"


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, capsys):
    """The current folder holds a user's files, and a cache with entries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["cutlass-backend"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copy(RELEASED / "report.json", "run.json")
    assert main(["cache", "import", shutil.copy(RELEASED / "cache.zip", "good.zip")]) == 0
    files = {"train.py": SCRIPT, "notes.txt": SCRIPT, "NOTES": "hello\n", "index.html": "<!doctype html>mine"}
    files |= {"go.sh": "#!/bin/sh\nls", "empty.json": "{}", "list.json": "[]", "blank.json": ""}
    files |= {"later.json": '{"entries": [], "format": 3, "new": 1}', "none.json": '{"entries": [], "format": 1}'}
    for name, text in files.items():
        Path(name).write_text(text)
    with zipfile.ZipFile("photos.zip", "w") as photos, zipfile.ZipFile("nothing.zip", "w"):
        photos.writestr("cat.jpg", "meow")
    capsys.readouterr()


@pytest.fixture
def run(capsys):
    def call(line, status=0):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed

    return call


@pytest.fixture
def builds(monkeypatch):
    """What `precompile` asks to have built: an architecture, a type and the shape of A, for each problem."""
    asked = []

    def build(workloads, options, device):
        asked.extend((device.arch, str(each.fusion.product), each.layouts[0].shape) for each in workloads)
        return [SimpleNamespace(key="0", seconds=0, name="kernel")]

    monkeypatch.setattr(ahead, "build", build)
    return asked


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        # A user's file is where the output would go.
        ("explain --html train.py", 1, "train.py is not a name for a page"),
        ("explain --html trian.py", 1, "trian.py is not a name for a page"),
        ("explain --html run.json run.json", 1, "run.json is not a name for a page"),
        ("explain --html notes.txt train.py", 1, "notes.txt exists and is not a page"),
        ("explain run.json --html index.html", 1, "index.html exists and is not a page"),
        ("explain --html cache train.py", 1, "cache is not a name for a page"),
        ("explain --html no/page.html train.py", 1, "there is no folder"),
        ("cache export good.zip --cache-dir cahce", 1, "cahce holds no cache entry"),
        ("cache export new.zip --cache-dir cache/v1", 1, "holds no cache entry"),
        ("cache export train.py", 1, "train.py exists and is not a cache archive"),
        ("cache export photos.zip", 1, "photos.zip exists and is not a cache archive"),
        ("cache export cache", 1, "cache exists and is not a cache archive"),
        ("standalone 54ad -o train.py", 1, "-o takes a folder"),
        ("standalone 54ad -o kernel.cu", 1, "-o takes a folder"),
        # An option does not apply.
        *[(f"cache {action} --max-size 500MB", 1, "takes no --max-size") for action in ("clear", "info", "list")],
        ("cache export good.zip --max-size 1MB", 1, "takes no --max-size"),
        ("cache import good.zip --max-size 1MB", 1, "takes no --max-size"),
        ("cache prune --max-size=", 1, "--max-size '': expected a size"),
        ("cache prune --max-size 0,5GB", 1, "expected a size"),
        ("cache clear good.zip", 1, "takes no archive"),
        ("explain --last 3 run.json", 1, "--last chooses among the cache's graphs"),
        ("explain --last 3 train.py", 1, "--last chooses among the cache's graphs"),
        ("explain --last -1", 1, "from 1 up"),
        ("explain run.json none.json", 2, "unrecognized arguments: none.json"),
        ("explain run.json --jsno", 2, "unrecognized arguments: --jsno"),
        ("precompile --report run.json --dtype fp16", 1, "--dtype can only describe sizes"),
        ("precompile --recorded --layout tn --epilogue acc", 1, "--layout, --epilogue can only describe sizes"),
        # One of two values would be dropped.
        ("precompile 64x64x64 --dtype fp16 --dtype bf16", 2, "--dtype: it is given twice"),
        ("precompile 64x64x64 --epilogue acc 8x8x8 --epilogue=-acc", 2, "--epilogue: it is given twice"),
        ("explain --html a.html run.json --html b.html", 2, "--html: it is given twice"),
        ("cache prune --max-size 1GB --max-size 0", 2, "--max-size: it is given twice"),
        ("standalone 54ad -o a --output b", 2, "it is given twice"),
        ("--cache-dir other cache clear --cache-dir cache", 1, "cache_dir is given twice"),
        ("cache clear --set cache_dir=other --cache-dir cache", 1, "cache_dir is given twice"),
        ("--set contenders=lean demo --set contenders=sm80", 1, "contenders is given twice"),
        ("precompile 64x64x64 64x64x65 --set contenders=lean", 1, "cannot build for 64x64x65"),
        ("precompile 64x64x64 --arch 90 --arch 70", 1, "sm_70"),
        # It can be read in two ways.
        ("precompile 64x64x64 --sm 80", 2, "--sm could mean --arch or --sm-count"),
        ("--ver cache clear", 2, "--ver could mean --verbose or --version"),
        ("precompile 16,384x3072x768", 2, "could mean 16384x3072x768 or 16x384x3072x768"),
        ("precompile 8192x128,256x4096", 2, "could mean 8192x128256x4096 or 8192x128x256x4096"),
        ("precompile 4,096,768,768", 2, "is not MxNxK"),
        *[
            (f"precompile 64x64x64 --epilogue {text}", 1, "a comma separates outputs")
            for text in ("acc*1,000", "0,5*acc", "(acc*0,5+bias)")
        ],
        ("cache prune --max-size 500", 1, "add a unit"),
        # A file is not what it was given as.
        *[
            (f"explain {name}", 1, "neither the output")
            for name in ("notes.txt", "NOTES", "go.sh", "good.zip", "cache")
        ],
        *[(f"explain {name}.json", 1, "not the output of `explain --json`") for name in ("empty", "list", "blank")],
        ("precompile 64x64x64 --report empty.json", 1, 'it has no "entries"'),
        ("explain later.json", 1, "has format 3, and this version reads formats 1 to 2"),
        ("explain missing.py", 1, "No such file"),
        ("precompile --report none.json", 1, "none.json records no GEMM"),
        ("precompile --recorded --cache-dir cahce", 1, "cahce records no GEMM"),
        ("cache import nothing.zip", 1, "it holds no entry"),
        ("cache import photos.zip", 1, "'cat.jpg' is not an entry"),
    ],
)
def test_it_names_the_cause_and_changes_nothing(run, builds, line, status, cause):
    before = snapshot()
    printed = run(line, status)
    assert (cause in printed.err, printed.out, builds) == (True, "", []), printed.err
    assert snapshot() == before


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("64,64,64", (64, 64, 64)),
        ("128,256,512", (128, 256, 512)),
        ("8,128,256,512", (8, 128, 256, 512)),
        ("128 256 512", (128, 256, 512)),
        ("4096, 4096, 768", (4096, 4096, 768)),
        ("2,64x64x64", (2, 64, 64, 64)),
        ("16,384x3,072x768", (16384, 3072, 768)),
        ("4,096x768x768", (4096, 768, 768)),
        ("2x16,384x3072x768", (2, 16384, 3072, 768)),
        ("16,384, 3,072, 768", (16384, 3072, 768)),
        ("4\u202f096 x 768 x 768", (4096, 768, 768)),
        ("16_384x3072x768", (16384, 3072, 768)),
    ],
)
def test_sizes_with_one_reading(text, sizes):
    assert parse_sizes(text) == sizes


def test_sizes_with_thousands_separators_are_never_misread():
    draw, read = random.Random(0), 0
    for _ in range(1000):
        sizes = tuple(
            draw.choice([2 ** draw.randrange(18), draw.randrange(1, 10**5)]) for _ in range(draw.randint(3, 4))
        )
        mark, sign = draw.choice([",", "_", " ", "\u202f"]), draw.choice(["x", " x ", "\u00d7", "*"])
        text = sign.join(f"{size:,}".replace(",", mark) for size in sizes)
        try:
            assert parse_sizes(text) == sizes, text
            read += 1
        except argparse.ArgumentTypeError as error:
            assert f"could mean {'x'.join(map(str, sizes))} or" in str(error)
    assert read > 900


def test_every_architecture_and_size_is_built(run, builds):
    printed = run("precompile 64x64x32 --arch 80 --dtype fp16 128x64x32 --arch sm_90,8.0 --dt FP16").out
    assert builds == [(arch, "f16", (m, 32)) for arch in (80, 90) for m in (64, 128)]
    assert ("for sm_80" in printed, "for sm_90" in printed) == (True, True)


def test_options_after_a_report_apply(run):
    shutil.copy("run.json", "run.out")
    for name in ("run.json", "run.out"):
        assert json.loads(run(f"explain {name} --json --html {name}.html").out)["entries"][0]["place"] == "single"
        assert "siblings" in Path(f"{name}.html").read_text()


def test_all_that_follows_a_script_is_the_scripts(run):
    words = ["--h", "8", "--v", "--ver", "--c", "x", "--last", "1", "--last", "2", "-v", "--html", "a.html"]
    printed = run(f"explain train.py {' '.join(words)}")
    assert f"ran with {words}" in printed.out
    assert ("--html went to train.py" in printed.err, Path("a.html").exists()) == (True, False)


@pytest.mark.parametrize("name", ["train", "train.v2", "package", "app.pyz"])
def test_a_script_needs_no_suffix(run, name):
    Path("train").write_text(SCRIPT)
    Path("train.v2").write_text("#!/usr/bin/env python3\n" + SCRIPT)
    Path("package").mkdir()
    shutil.copy("train.py", "package/__main__.py")
    with zipfile.ZipFile("app.pyz", "w") as application:
        application.writestr("__main__.py", SCRIPT)
    assert "ran with ['a']" in run(f"explain {name} a").out


def test_a_script_that_moves_and_fails_is_still_explained(run):
    Path("train.py").write_text("import os\nos.chdir('cache')\nopen('data.bin')")
    printed = run("explain --html page.html train.py", status=1)
    assert ('train.py", line 3' in printed.err, "No GEMM" in printed.out) == (True, True)
    assert (Path("../page.html").exists(), Path("page.html").exists()) == (True, False)


def test_a_page_replaces_an_earlier_one_unless_it_is_empty(run):
    Path("page.html").touch()
    for source in ("none.json", "none.json", "run.json", "run.json"):
        run(f"explain --html page.html {source}")
    assert "the earlier page" in run("explain --html page.html --cache-dir cahce", status=1).err
    assert "siblings" in Path("page.html").read_text()


def test_an_export_replaces_an_earlier_one_and_nothing_beside_it(run):
    Path("nothing.zip.partial").write_text("mine")
    Path("link.zip").symlink_to("nothing.zip")
    before = set(snapshot())
    run("cache export --cache-dir cache link.zip")
    with zipfile.ZipFile("nothing.zip") as new, zipfile.ZipFile("good.zip") as old:
        assert new.namelist() == old.namelist()
    assert (set(snapshot()), Path("nothing.zip.partial").read_text()) == (before, "mine")


@pytest.mark.parametrize("action", ["clear", "prune --max-size 0"])
def test_only_our_files_are_removed(run, action):
    Path("cache/v1/standalone").mkdir()
    theirs = [Path("cache/v1", name) for name in ("reports/q3.pdf", "standalone/my_copy.cu")]
    for path in [*theirs, Path("cache/v1/standalone/cutlass_backend_lean_bf16-0123abcd.cu")]:
        path.write_text("text")
    run(f"cache {action}")
    assert sorted(Path("cache/v1").glob("*/*")) == theirs
    printed = run(f"cache {action} --cache-dir cahce")
    assert (printed.out, "there is no cache in" in printed.err, Path("cahce").exists()) == ("", True, False)


def test_a_folder_that_cannot_be_read_stops_an_export(run, monkeypatch):
    def listdir(path, real=os.listdir):
        if Path(path).name == "decisions":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    assert "decisions (Permission denied)" in run("cache export good.zip", status=1).err
    assert Path("good.zip").read_bytes() == (RELEASED / "cache.zip").read_bytes()


def test_an_entry_that_cannot_be_read_stops_an_export(run):
    Path("cache/v1/decisions", "a" * 32).mkdir()
    assert "cannot read" in run("cache export good.zip", status=1).err
    assert Path("good.zip").read_bytes() == (RELEASED / "cache.zip").read_bytes()


def test_an_export_keeps_the_times_of_last_use(run):
    entries = list(Path("cache/v1").glob("*/*"))
    for path in entries:
        os.utime(path, (1000, 1000))
    run("cache export good.zip")
    assert {path.stat().st_mtime for path in entries} == {1000}


def test_a_value_may_be_repeated_and_an_option_shortened(run):
    printed = run("--cache-dir cache cache info --cache ./cache --set Cache-Size-Limit=1,500MB").out
    assert ("Decisions:  19" in printed, "limit of 1500 MB" in printed) == (True, True)


@pytest.mark.parametrize(("name", "lines"), [("train.py", 0), ("none.json", 0), ("blank.json", 2), ("new/log", 2)])
def test_the_autotuning_log_goes_only_into_a_log(name, lines, caplog):
    path, decision = Path(name), Decision(trials=(Trial("inductor", "", Sizes(1, 8, 8, 8), 5.0),))
    before = path.read_text() if path.exists() else ""
    for _ in range(2):
        journal.append(path, tuning.task(), decision, ahead.device_for(90))
    assert len(path.read_text().removeprefix(before).splitlines()) == lines
    assert (f"{name} is not an autotuning log" in caplog.text) == (lines == 0)
