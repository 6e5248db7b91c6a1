"""Draws the FUSED rows of the `gemms` suite as an SVG chart: python chart.py OUTPUT.svg RESULTS.json ...

Each bar is a speed relative to default Inductor in the same run, so that several runs can share the chart.
"""

import json
import math
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import workloads

# Mid-tones, which read on light and dark pages alike.
_SERIES = {
    "ours": ("cutlass_backend", "#2da44e"),
    "cublaslt": ("cuBLASLt", "#d98a1f"),
    "torch_cutlass": ("torch's CUTLASS backend", "#a371f7"),
    "max_autotune": ("Inductor max-autotune", "#2f7de1"),
    "inductor": ("Inductor default", "#7db3e8"),
    "eager": ("eager", "#9aa1a9"),
}
_INK = "#7a828e"
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 860, 160, 200, 44, 13, 16


def speeds(runs):
    """For each row, each contender's speed. The first run that has a contender counts."""
    table = {}
    for name in workloads.FUSED:
        for run in runs:
            times = run["rows"].get(name, {}).get("microseconds", {})
            for contender in times.keys() & _SERIES.keys() if "inductor" in times else ():
                table.setdefault(name, {}).setdefault(contender, times["inductor"] / times[contender])
    return table


def _text(x, y, words, extra=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {extra}>{escape(words)}</text>'


def _box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" rx="1.5" fill="{colour}"/>'


def draw(table, title):
    longest = math.ceil(max(max(row.values()) for row in table.values()) * 4) / 4
    unit, y = (_WIDTH - _LEFT - _RIGHT - 36) / longest, _TOP
    parts = [_text(0, 18, title, 'font-size="15" font-weight="600"')]
    for name, row in table.items():
        middle, sizes = y + len(row) * _BAR / 2, " x ".join(map(str, workloads.FUSED[name][1:]))
        parts.append(_text(_LEFT - 10, middle - 3, name, 'text-anchor="end" font-weight="600"'))
        parts.append(_text(_LEFT - 10, middle + 12, sizes, 'text-anchor="end" font-size="11"'))
        for contender in (contender for contender in _SERIES if contender in row):
            length, weight = row[contender] * unit, 700 if contender == "ours" else 400
            parts.append(_box(_LEFT, y, length, _BAR - 2, _SERIES[contender][1]))
            label = f"{row[contender]:.2f}"
            parts.append(_text(_LEFT + length + 5, y + _BAR - 3.5, label, f'font-size="11" font-weight="{weight}"'))
            y += _BAR
        y += _GAP
    parts.insert(0, f'<path d="M{_LEFT + unit:.1f} {_TOP - 6}V{y - _GAP + 4}" stroke="{_INK}" stroke-opacity=".4"/>')
    shown = [series for contender, series in _SERIES.items() if any(contender in row for row in table.values())]
    for index, (label, colour) in enumerate(shown):
        x, top = _WIDTH - _RIGHT + 14, _TOP + 20 * index
        parts += [_box(x, top, 11, 11, colour), _text(x + 17, top + 10, label)]
    frame = f'viewBox="0 0 {_WIDTH} {y}" width="{_WIDTH}" font-family="system-ui, sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} fill="{_INK}">', *parts, "</svg>\n"])


def main():
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[2:]]
    if not (table := speeds(runs)):
        sys.exit("these results have no FUSED row in which `inductor` ran")
    title = f"Speed relative to default Inductor: {runs[0]['gpu']}, bf16, M x N x K. Longer is faster."
    Path(sys.argv[1]).write_text(draw(table, title))


if __name__ == "__main__":
    main()
