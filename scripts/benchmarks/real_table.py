"""The results of the `real` suite as short tables. A figure that is missing shows as a dash."""

import collections

import harness
import profiles
import real_models

_ITEMS_SHOWN = 3


def _at(row, *keys):
    for key in keys:
        row = row.get(key) if row else None
    return row


def _show(value, style, scale=1):
    return "-" if value is None else format(value * scale, style)


def _pair(row, contenders, section, *keys, style=".0f", scale=1):
    return "/".join(_show(_at(row, section, contender, *keys), style, scale) for contender in contenders)


def _speed(row, contenders):
    judged = "gradients" if _at(row, "difference", "gradients") is not None else "output"
    gemms = row.get("gemms", [])
    taken = sum(gemm["count"] for gemm in gemms if gemm["winner"] != "inductor")
    return {
        "step ms": _pair(row, contenders, "time", "microseconds", style=".3f", scale=1e-3),
        "speed-up": _show(row.get("speedup"), ".3f") + "*" * row.get("timed_while_others_compiled", False),
        "spread": "-".join(f"{ratio:.3f}" for ratio in row.get("spread", [])) or "-",
        "at one clock": _show(row.get("speedup_at_one_clock"), ".3f"),
        "saved us": _show(row.get("microseconds_saved"), ".0f"),
        "report us": _show(row.get("estimated_microseconds_saved"), ".0f"),
        "MHz": _pair(row, contenders, "time", "megahertz"),
        "peak MB": _pair(row, contenders, "peak_megabytes"),
        "error x1000": _pair(row, contenders, "error", judged, style=".2f", scale=1e3),
        "ratio": _show(row.get("error_ratio"), ".2f"),
        "apart x1000": _show(_at(row, "difference", judged), ".2f", 1e3),
        "taken": f"{taken} of {sum(gemm['count'] for gemm in gemms)}",
    }


def _compile_time(row, contenders):
    cells = {}
    for start in ("cold", "warm"):
        cells[f"{start} s"] = _pair(row, contenders, start, "seconds", style=".1f")
        cells[f"{start}: waited"] = _pair(row, contenders, start, "waited", style=".1f")
        theirs, ours = (_at(row, start, contender) for contender in contenders)
        ratio = "-"
        if theirs and ours and (unhindered := theirs["seconds"] - theirs["waited"]) > 0:
            ratio = f"{ours['seconds'] / theirs['seconds']:.2f} ({(ours['seconds'] - ours['waited']) / unhindered:.2f})"
        cells[f"{start}: ratio (less waits)"] = ratio
    return cells | {
        "cold: CPU load": _pair(row, contenders, "cold", "cpu_load", style=".2f"),
        "cold: free GB": _pair(row, contenders, "cold", "least_free_gigabytes"),
        "warm: cache hits": _pair(row, contenders, "warm", "graphs_from_cache"),
    }


def _profile(row, contenders):
    cells = {
        f"{kind} ms": _pair(row, contenders, "profile", "microseconds", kind, style=".2f", scale=1e-3)
        for kind in profiles.KINDS
    }
    counts = (_at(row, "profile", contender, "launches") for contender in contenders)
    return cells | {"launches": "/".join(str(sum(each.values())) if each else "-" for each in counts)}


def _remaining(row, candidate):
    kernels = [each for each in _at(row, "profile", candidate, "kernels") or [] if each["kind"] != "our_gemms"]
    return "; ".join(f"{k['microseconds']:.0f} us {k['launches']}x {k['name'][:48]}" for k in kernels[:_ITEMS_SHOWN])


def _declined(row):
    reasons = collections.Counter()
    for gemm in row.get("gemms", []):
        if gemm["winner"] == "inductor":
            reasons[gemm["reason"]] += gemm["count"]
    return "; ".join(f"{count}x {str(reason)[:48]}" for reason, count in reasons.most_common(_ITEMS_SHOWN))


def text(rows, *contenders):
    timed = {name: row for name, row in rows.items() if name in real_models.REAL_MODELS}
    lines = [f"\nPairs are {'/'.join(contenders)}. A * marks a time that was taken while other models compiled."]
    for cells, chosen in ((_speed, rows), (_compile_time, timed), (_profile, timed)):
        lines += [harness.table([{"model": name, **cells(row, contenders)} for name, row in chosen.items()]), ""]
    lines += [f"{name}, left: {left}" for name, row in rows.items() if (left := _remaining(row, contenders[1]))]
    lines += [f"{name}, not taken: {reasons}" for name, row in rows.items() if (reasons := _declined(row))]
    for name, row in rows.items():
        for stage, failure in list(row.get("failures", {}).items())[:2]:
            lines.append(f"FAILED {name}, {stage}: {' '.join(failure.split())[:200]}")
    return "\n".join(lines)
