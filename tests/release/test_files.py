"""Files that the release wrote open whole. README.md says what is in them."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

# No command prints a whole decision, sample or build, or writes a log without tuning. Only these imports are internal.
from cutlass_backend import serial
from cutlass_backend.autotune import journal
from cutlass_backend.autotune.task import Decision, Sample
from cutlass_backend.jit.pool import Build
from tests.support import tuning

FILES = Path(__file__).parent / "0.1.0"
ARCHIVE, REPORT, LOG = FILES / "cache.zip", FILES / "report.json", FILES / "autotune.jsonl"
ENTRIES = json.loads(REPORT.read_text())["entries"]
SEAL_BYTES = 66  # the checksum that ends each entry of a cache


def members(archive):
    with zipfile.ZipFile(archive) as file:
        return {name: file.read(name) for name in file.namelist()}


def records(folder):
    return [content[:-SEAL_BYTES] for name, content in members(ARCHIVE).items() if name.startswith(f"v1/{folder}/")]


def cut_to(old, new):
    """`new`, less the fields that `old` did not have yet."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: cut_to(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


@pytest.mark.parametrize(
    ("folder", "record", "count"), [("decisions", Decision, 19), ("kernels", Sample, 19), ("builds", Build, 23)]
)
def test_every_record_keeps_every_value(folder, record, count):
    old = [json.loads(text) for text in records(folder)]
    new = [json.loads(serial.dumps(serial.loads(record, text))) for text in records(folder)]
    assert (cut_to(old, new), len(old)) == (old, count)


def test_the_archive_is_imported_listed_and_exported_again(run, tmp_path):
    assert f"Added {len(members(ARCHIVE))} entries" in run("cache", "import", ARCHIVE)
    info = " ".join(run("cache", "info").split())
    assert [text for text in ("Binaries: 3", "Decisions: 19", "Reports: 17") if text not in info] == []
    rows = {line.split()[0]: line.split() for line in run("cache", "list").splitlines()}
    assert "launcher" in rows["38a3de65cf05"]
    assert "cutlass_backend_pointwise_bf16_relu_mul" in rows["de7731f74b80"]
    assert {"cutlass_backend_lean_bf16_tn_64x16_1x1_pingpong", "208x72x96", "208x64x96"} <= {*rows["54ad90124b6a"]}
    run("cache", "export", shutil.copy(ARCHIVE, tmp_path))  # onto an archive of the release
    assert members(tmp_path / ARCHIVE.name) == members(ARCHIVE)


def test_standalone_knows_every_kernel_by_its_key_and_name(run):
    run("cache", "import", ARCHIVE)
    offered = {tuple(line.split()[:2]) for line in run("standalone", "cutlass_backend", status=1).splitlines()}
    tried = {(t["key"][:12], t["contender"]) for entry in ENTRIES for t in entry["trials"] if t["key"]}
    assert (tried - offered, len(tried) > 15) == (set(), True)


def test_the_reports_in_the_archive_keep_every_value(run):
    run("cache", "import", ARCHIVE)
    shown = {entry["place"]: entry for entry in json.loads(run("explain", "--json", "--last", 100))["entries"]}
    assert cut_to(ENTRIES, [shown[entry["place"]] for entry in ENTRIES]) == ENTRIES


def test_the_saved_report_keeps_every_value(run):
    old = json.loads(REPORT.read_text())
    assert cut_to(old["entries"], json.loads(run("explain", "--json", REPORT))["entries"]) == old["entries"]


def test_the_saved_report_is_shown_as_a_table_and_a_page(run, tmp_path):
    table = run("explain", "--html", tmp_path / "page.html", REPORT)
    texts = [entry[field] for entry in ENTRIES for field in ("place", "expression") if entry[field]]
    texts += ["lean 64x64 1x1 pingpong splitk", "wrong result", "as fast or faster", "14 of 17 GEMMs"]
    for shown in (table, (tmp_path / "page.html").read_text()):
        assert [text for text in texts if text not in shown] == []


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e["winner"].startswith("cutlass")], ids=lambda e: e["place"])
def test_precompile_plans_the_recorded_winner(run, tmp_path, entry):
    """It asks for a compiler only once it has kernels to build, so with none it shows its plan and builds nothing."""
    (tmp_path / "one.json").write_text(json.dumps({"entries": [entry], "format": 1}))
    command = ["precompile", "--report", tmp_path / "one.json", "--set", f"cuda_home={tmp_path / 'no toolkit'}"]
    assert "no toolkit" in run(*command, "--set", f"allow_kernels=^{entry['winner']}$", status=1)
    assert "no kernel can run" in run(*command, "--set", "allow_kernels=^$", status=1)


def test_the_log_is_continued_with_the_same_fields_and_values(tmp_path):
    log, before = Path(shutil.copy(LOG, tmp_path)), LOG.read_text()
    for text in records("decisions"):
        journal.append(log, tuning.task(), serial.loads(Decision, text), tuning.Device("Fake H100", 90, 132))
    assert log.read_text().startswith(before)
    old, new = ([*map(json.loads, text.splitlines())] for text in (before, log.read_text().removeprefix(before)))
    like = next(line for line in old if line["walk"])

    def comparable(line):
        """The time, the type and the epilogue come from this run and its task, and not from the stored decision."""
        line = cut_to(like, line)
        line["problem"] |= {name: type(line["problem"][name]).__name__ for name in ("dtype", "epilogue")}
        return json.dumps(line | {"time": len(line["time"])}, sort_keys=True)

    assert sorted(map(comparable, new)) == sorted(map(comparable, old))
