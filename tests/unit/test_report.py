import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from cutlass_backend import reporting
from cutlass_backend.autotune.task import Overhead, Trial
from cutlass_backend.errors import FormatError
from cutlass_backend.inductor import entries
from cutlass_backend.ir.problem import Sizes
from cutlass_backend.jit.cache import Cache
from cutlass_backend.report_data import Rewrite
from cutlass_backend.reporting import Entry, Report

ONE_ROW, SMALL, LARGE = Sizes(1, 1, 4096, 4096), Sizes(1, 96, 128, 64), Sizes(1, 4096, 128, 64)


def race(ours, inductor, sizes=LARGE):
    return Trial("inductor", "", sizes, inductor, final=True), Trial("kernel", "whole", sizes, ours, final=True)


def entry(*trials, place="fc", winner="kernel"):
    return Entry(place, "mm", "bfloat16", LARGE, "relu(acc)", winner, variant="whole", trials=trials)


@pytest.fixture
def record(tmp_path):
    return lambda *gemms, **keywords: reporting.record(gemms, Cache(tmp_path), **keywords)


@pytest.mark.parametrize(
    ("gemm", "saving"),
    [
        (entry(*race(70, 100)), 30),
        (entry(Trial("kernel", "whole", LARGE, 10), *race(70, 100)), 30),  # screening does not count
        (
            entry(Trial("kernel", "bare", LARGE, 60, final=True), *race(70, 100)),
            30,
        ),  # nor a variant that was not chosen
        (entry(*race(70, 100, ONE_ROW)), 27),  # less the head start that it had in its race
        (entry(*race(8, 10, ONE_ROW)), 1),
        (entry(*race(8, 10, SMALL), *race(70, 100)), 2),
        (entry(*race(12, 10, SMALL), *race(70, 100)), 0),
        (entry(*race(9.99, 10, SMALL), *race(70, 100)), 0),
        (entry(*race(99.5, 100), winner="inductor"), 0),
        (entry(Trial("kernel", "whole", LARGE, 70, final=True)), None),
    ],
)
def test_the_saving_of_one_gemm(gemm, saving):
    assert (gemm.saving, Report((gemm,)).saving) == (saving, saving or 0)
    assert ("1 GEMM that did not race" in str(Report((gemm,)))) == (saving is None)


@pytest.mark.parametrize(("under_load", "saving"), [(None, 67.5), (40, 50), (65, 65), (110, 85)])
def test_at_the_power_limit_a_saving_is_held_to_a_share_of_that_in_bursts(under_load, saving):
    sizes = Sizes(1, 4096, 4096, 4096)
    screening, bursts = Trial("kernel", "whole", sizes, 200), race(300, 400, sizes)
    if under_load:
        bursts = *(replace(trial, final=False) for trial in bursts), *race(450 - under_load, 450, sizes)
    assert entry(screening, *bursts).saving == saving


def test_identical_layers_and_identical_graphs_all_count(record, tmp_path):
    layer = entry(*race(70, 100))
    for _ in range(2):
        record(layer, layer, replace(layer, place="other"))
    record(entry(*race(5, 10)))
    report = reporting.report()
    assert (len(report), report.saving) == (4, 185)
    for shown, unit in ((str(report), "us"), (report.to_html(), "µs")):
        texts = ["Graph 1, compiled 2 times", f"Estimated saving: 90.0 {unit}", "Graph 2", f"each graph: 185.0 {unit}"]
        assert [text for text in texts if text not in shown] == []
    data = json.loads(report.to_json())
    assert [each["estimated_saving"] for each in (*data["graphs"], data)] == [90, 5, 185]
    (tmp_path / "saved.json").write_text(report.to_json())
    assert reporting.read(tmp_path / "saved.json") == report


def test_rewrites_count_once_for_each_copy_of_their_graph(record, tmp_path):
    for _ in range(2):
        record(entry(*race(70, 100)), rewrites=[Rewrite("Keys <are> shared", 4, 12.4)])
    report = reporting.report()
    assert (report.saving, json.loads(report.to_json())["graphs"][0]["estimated_saving"]) == (84.8, 42.4)
    assert "Not raced: Keys <are> shared (4 places, about 12 us).\nEstimated saving: 42.4 us" in str(report)
    assert "Keys &lt;are&gt; shared (4 places, about 12 µs)" in report.to_html()
    (tmp_path / "saved.json").write_text(report.to_json())
    assert reporting.read(tmp_path / "saved.json") == report


def test_rewrites_are_priced_on_the_card_of_the_gemms(monkeypatch):
    cards = {1: SimpleNamespace(microseconds=lambda overhead: overhead.bytes / 1000 + overhead.launches)}
    monkeypatch.setattr(entries, "Gpu", cards.get)
    with FakeTensorMode():
        gemms = [SimpleNamespace(meta={"val": torch.empty(2, 2, device=name)}) for name in ("cpu", "cuda:1")]
    noted = {"Keys are shared": [Overhead(5000, launches=2), Overhead(500)]}
    assert entries.describe_rewrites(noted, gemms) == [Rewrite("Keys are shared", 2, 7.5)]


def test_long_places_and_unknown_sizes_keep_the_table_narrow():
    place = ", ".join(f"model.layers.0.self_attn.{name}_proj" for name in "qkv") + " (model.py:3)"
    declined = Entry("experts", "_grouped_mm", "bfloat16", None, None, "inductor", reason="it is grouped")
    lines = str(Report((entry(*race(70, 100), place=place), declined))).splitlines()
    assert max(map(len, lines)) <= 110
    assert place in " ".join(lines)
    assert ["experts", "_grouped_mm", "bfloat16", "?", "inductor", "-", "-"] in [line.split() for line in lines]


def test_a_file_of_format_1_claims_no_division_into_graphs(tmp_path):
    report = reporting.read(Path(__file__).parents[1] / "release/0.1.0/report.json")
    assert ("All graphs together" in str(report), "Graph 1" in str(report), report.saving > 0) == (True, False, True)
    (tmp_path / "again.json").write_text(report.to_json())
    assert reporting.read(tmp_path / "again.json") == report


def test_graphs_that_do_not_match_the_entries_are_refused(tmp_path):
    (tmp_path / "cut.json").write_text('{"format": 2, "entries": [], "graphs": [{"length": 2}]}')
    with pytest.raises(FormatError, match="add up to 2, and it has 0 entries"):
        reporting.read(tmp_path / "cut.json")
