import re
from pathlib import Path

import pytest

from cutlass_backend import config
from cutlass_backend.errors import OptionError
from cutlass_backend.inductor.backend import split_options
from cutlass_backend.options import FIELDS, Options, TuneSize


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("epilogue_fusion", "0", False),
        ("epilogue_fusion", " False\r", False),
        ("frozen", '"ON"', True),
        ("frozen", " Strict", "strict"),
        ("min_gemm_size", "1e9", 10**9),
        ("min_gemm_size", "1_000", 1000),
        ("contenders", "Inductor, lean", ("lean", "inductor")),
        ("contenders", "['collective']", ("collective",)),
        ("cache_size_limit", "1.5 GiB", 3 * 2**29),
        ("cache_size_limit", "500M", 5 * 10**8),
        ("cache_dir", "~/my cache ü", Path.home() / "my cache ü"),
        ("tune_sizes", "128 4096", (TuneSize(m=128), TuneSize(m=4096))),
        ("tune_sizes", '[{"M": 8, "k": 64}]', (TuneSize(m=8, k=64),)),
        ("compiler_launcher", "env 'A=b c' sccache", ("env", "A=b c", "sccache")),
        ("max_candidates", "", None),
        ("min_gemm_size", "1,000,000", 10**6),
        ("compile_timeout", "1,200", 1200),
        ("cache_size_limit", "1_000 MB", 10**9),
        ("cache_size_limit", "2,000,000,000", 2 * 10**9),
        ("tune_sizes", "4,096 16_384", (TuneSize(m=4096), TuneSize(m=16384))),
        ("tune_sizes", "128,256", (TuneSize(m=128), TuneSize(m=256))),
        ("tune_sizes", "100,2000", (TuneSize(m=100), TuneSize(m=2000))),
        ("tune_sizes", "100,200,300", (TuneSize(m=100), TuneSize(m=200), TuneSize(m=300))),
        ("tune_sizes", "256,384", (TuneSize(m=256), TuneSize(m=384))),
        ("tune_sizes", "16, 384", (TuneSize(m=16), TuneSize(m=384))),
        ("tune_sizes", "[16,384]", (TuneSize(m=16), TuneSize(m=384))),
        ("deny_kernels", r"x\d{1,2}_", r"x\d{1,2}_"),
        ("autotune_log", "None", None),
        ("cuda_home", "none", None),
    ],
)
def test_the_environment_as_people_type_it(name, text, value, monkeypatch):
    monkeypatch.setenv(f"CUTLASS_BACKEND_{name.upper()}", text)
    options = config.current()
    assert getattr(options, name) == value


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epilog_fusion", True, "did you mean 'epilogue_fusion'"),
        ("epilogue_fusion", "maybe", "true or false"),
        ("min_gemm_size", -1, "from 0 up"),
        ("max_candidates", True, "whole number"),
        ("compile_threads", 1.5, "whole number"),
        ("autotune_timeout", float("nan"), "seconds"),
        ("contenders", [], "one or more of lean"),
        ("contenders", ["leen"], "one or more of lean"),
        ("deny_kernels", "(", "regular expression"),
        ("tune_sizes", [{"rows": 3}], "batch, m, n and k"),
        ("cache_dir", None, "a path"),
        ("tune_sizes", "16,384", "write 16384, or '16, 384'"),
        ("tune_sizes", "512,4,096", "separate the sizes with spaces"),
        ("tune_sizes", "16.000", "decimals or thousands"),
        ("min_gemm_size", "1,5", "whole number"),
        pytest.param("min_gemm_size", 10**400, "too large", id="beyond a float"),
        ("cache_size_limit", "1e999", "a size such as"),
        ("deny_kernels", "pingpong, splitk", r"write 'pingpong\|splitk'"),
    ],
)
def test_a_bad_option_is_named(name, value, message):
    with pytest.raises(OptionError, match=message) as caught, config.patch(**{name: value}):
        pass
    assert name in str(caught.value)


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CACHEDIR", "x")
    with pytest.raises(OptionError, match="CUTLASS_BACKEND_CACHE_DIR"):
        config.current()


def test_code_overrides_the_environment_and_patches_nest(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_MAX_CANDIDATES", "1")
    with config.patch(max_candidates=2):
        with config.patch(max_candidates=3):
            config.max_candidates = "4"
            assert config.max_candidates == 4
            assert split_options(None, {"max_candidates": 5})[0].max_candidates == 5
        assert config.max_candidates == 2
    assert config.max_candidates == 1


def test_options_are_ours_or_inductors():
    ours, theirs = split_options(None, {"max-autotune": True, "epilogue_fusion": False, "triton.cudagraphs": True})
    assert (ours.max_autotune, ours.epilogue_fusion) == (True, False)
    assert theirs == {"max_autotune": True, "triton.cudagraphs": True}
    assert split_options("max-autotune", {})[1]["max_autotune"]
    with pytest.raises(OptionError, match=r"did you mean 'triton\.cudagraphs'"):
        split_options(None, {"triton.cudagraph": True})


def test_every_option_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text()
    assert [name for name in FIELDS if f"`{name}`" not in manual] == []


def test_every_default_in_the_manual_can_be_typed_back_in(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \| `?(.*?)`? \|", manual, re.MULTILINE)
    typed = {name: default for names, default in rows for name in re.findall(r"\w+", names) if name in FIELDS}
    assert (typed.keys(), config.current(**typed)) == (FIELDS.keys(), Options())


def test_none_empties_a_list():
    assert config.current(compiler_launcher=None, tune_sizes=None) == config.current()
