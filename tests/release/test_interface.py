"""The names, options and commands of version 0.1.0. More may be added, and none of these may change."""

import inspect
import json
import os
import re
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import cutlass_backend
from cutlass_backend import config

# Users get these from `explain`, `report()` and `tune()`, and never import them.
from cutlass_backend.direct import TunedKernel
from cutlass_backend.reporting import read

REPORT = Path(__file__).parent / "0.1.0/report.json"

# Each option's default, a value as it was typed, and what that is read as.
OPTIONS = {
    "min_gemm_size": (None, "1e9", 10**9),
    "epilogue_fusion": (True, "0", False),
    "aux_inputs": (True, "false", False),
    "fast_math": (True, "off", False),
    "max_autotune": (False, "1", True),
    "max_candidates": (None, "4", 4),
    "ranker": ("model", "nvMatmulHeuristics", "nvmatmulheuristics"),
    "split_k": (True, "no", False),
    "allow_kernels": (None, "lean|sm80", "lean|sm80"),
    "deny_kernels": (None, "pingpong", "pingpong"),
    "autotune_timeout": (30, "2.5", 2.5),
    "frozen": (False, "yes", True),
    "compile_threads": (None, "8", 8),
    "compile_timeout": (600, "60", 60),
    "cuda_home": (None, "/cuda", Path("/cuda")),
    "cutlass_dir": (None, "/cutlass", Path("/cutlass")),
    "compiler_launcher": ((), "sccache", ("sccache",)),
    "optimization_level": (3, "0", 0),
    "line_info": (False, "on", True),
    "cache_dir": (Path.home() / ".cache/cutlass_backend", "/cache", Path("/cache")),
    "cache_size_limit": (2 * 10**9, "2GiB", 2**31),
    "autotune_log": (None, "/log.jsonl", Path("/log.jsonl")),
    "generate_standalone": (False, "true", True),
    "check_arguments": (False, "True", True),
}
COMMANDS = {
    "": "--version doctor demo explain precompile standalone cache",
    "doctor": "",
    "demo": "",
    "explain": "--json --html --last",
    "precompile": "--dtype --layout --epilogue --report --recorded --arch --sm-count bf16 fp16 tn tt nn nt",
    "standalone": "-o --output",
    "cache": "--max-size info list prune clear export import",
}


@pytest.fixture
def no_settings(monkeypatch):
    for variable in [name for name in os.environ if name.startswith(("CUTLASS_BACKEND_", "XDG_CACHE_HOME"))]:
        monkeypatch.delenv(variable)


def test_the_names():
    names = {"CutlassBackendError", "__version__", "config", "disable", "enable", "report", "tune"}
    assert names <= set(cutlass_backend.__all__) & set(vars(cutlass_backend))
    assert issubclass(cutlass_backend.CutlassBackendError, Exception)
    assert callable(entry_points(group="torch_dynamo_backends")["cutlass"].load())
    assert callable(entry_points(group="console_scripts")["cutlass-backend"].load())


@pytest.mark.parametrize(
    ("function", "released"),
    [
        (cutlass_backend.enable, lambda **options: ...),
        (cutlass_backend.disable, lambda: ...),
        (cutlass_backend.report, lambda clear=False: ...),
        (cutlass_backend.tune, lambda function, *examples, **options: ...),
        (config.patch, lambda **changes: ...),
        (config.current, lambda **overrides: ...),
        (TunedKernel.__call__, lambda self, *arguments: ...),
    ],
)
def test_the_signatures(function, released):
    """A new parameter needs a default, and must not take the place of an old one."""
    old, new = (inspect.signature(each).parameters for each in (released, function))
    kept = [(p.name, p.kind, p.default) for p in new.values() if p.name in old or p.default is p.empty]
    assert kept == [(p.name, p.kind, p.default) for p in old.values()]
    positional = [name for name, p in old.items() if p.kind < p.KEYWORD_ONLY]
    assert list(new)[: len(positional)] == positional


def test_the_attributes_of_a_report():
    report, saved = read(REPORT), json.loads(REPORT.read_text())["entries"]
    assert (type(report), isinstance(report, Sequence)) == (type(cutlass_backend.report()), True)
    assert (len(report[1:]), len(json.loads(report.to_json())["entries"])) == (len(saved) - 1, len(saved))
    assert "siblings" in report.to_html() and "siblings" in str(report)

    def agree(value, stored, names):
        assert {name: getattr(value, name) for name in names.split()} == {name: stored[name] for name in names.split()}

    for entry, old in zip(report, saved, strict=True):
        agree(entry, old, "place op dtype expression winner speedup reason variant")
        agree(entry.sizes, old["sizes"], "batch m n k")
        assert (entry.taken, len(entry.workloads)) == (old["winner"] != "inductor", len(old["workloads"]))
        assert not entry.taken or entry.finalists[0].contender == entry.winner
        for trial, old_trial in zip(entry.trials, old["trials"], strict=True):
            agree(trial, old_trial, "contender variant microseconds final key compile_seconds failure")
            agree(trial.sizes, old_trial["sizes"], "batch m n k")
            if old_trial["walk"]:
                agree(trial.walk, old_trial["walk"], "swizzle along_n splits")


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(name, no_settings, monkeypatch):
    default, text, value = OPTIONS[name]
    assert getattr(config, name) == default
    with config.patch(**{name: value}):
        assert getattr(config, name) == value
    monkeypatch.setenv(f"CUTLASS_BACKEND_{name.upper()}", text)
    assert getattr(config, name) == value


def test_the_options_that_are_lists(no_settings):
    for name in ("lean", "collective", "sm80", "cublaslt", "inductor"):
        assert (name in config.contenders, config.current(contenders=[name]).contenders) == (True, (name,))
    sizes = config.current(tune_sizes=[8, {"batch": 2, "m": 3, "n": 4, "k": 5}]).tune_sizes
    assert [(size.batch, size.m, size.n, size.k) for size in sizes] == [(None, 8, None, None), (2, 3, 4, 5)]
    assert config.tune_sizes == ()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(run, command):
    words = set(re.findall(r"[\w-]+", run(*command.split(), "--help")))
    assert {*COMMANDS[command].split(), "--cache-dir", "--set", "-v", "--verbose"} - words == set()
