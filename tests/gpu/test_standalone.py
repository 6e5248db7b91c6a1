import re
import shutil
import subprocess

import pytest
import torch

from cutlass_backend import config
from cutlass_backend.autotune import standalone
from cutlass_backend.autotune.task import Sample
from cutlass_backend.jit.pool import Pool
from tests.support import samples, sweep
from tests.support.gpu import ffn, ffn_arguments, forced
from tests.support.sweep import STANDALONE


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


def program(sample):
    with Pool(config.current()) as pool:
        return standalone.generate([sample], pool)[0]


def sample_of(family, seed):
    trial = sweep.trial(family, seed, 1)
    return Sample(trial.spec, *trial.runs[0])


def assert_right_and_clean(path, *other_sizes):
    done = run(path)
    assert re.search(r"us, [\d.]+ TFLOP/s, matches the reference", done.stdout), done
    assert run(path, 1, 2).returncode == 2
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    for tool in ("memcheck", "synccheck"):
        done = run("compute-sanitizer", "--tool", tool, "--error-exitcode", 9, path, *other_sizes)
        assert (done.returncode, "ERROR SUMMARY: 0 errors" in done.stdout) == (0, True), done.stdout[:2000]


@pytest.mark.parametrize(("family", "seed"), STANDALONE)
def test_it_checks_itself_and_is_clean_under_the_sanitizer(family, seed):
    assert_right_and_clean(program(sample_of(family, seed)), 2001, 1904, 200, 2)


@pytest.mark.parametrize(("family", "workload", "splits"), samples.KINDS.values(), ids=samples.KINDS)
def test_every_kind_of_kernel_has_a_program(family, workload, splits):
    major, minor = torch.cuda.get_device_capability()
    assert_right_and_clean(program(samples.sample(family, workload, splits, 10 * major + minor)), 1040, 1104, 592, 2)


def test_a_mismatch_is_a_nonzero_exit(monkeypatch):
    honest = standalone.source
    monkeypatch.setattr(standalone, "source", lambda s: honest(s).replace("term = terms.start", "term = 1"))
    done = run(program(sample_of(*STANDALONE[0])))
    assert (done.returncode, "MISMATCH" in done.stdout) == (1, True)


def test_generate_standalone_leaves_a_program_that_ncu_can_profile(tmp_path, caplog):
    forced(ffn, generate_standalone=True, cache_dir=tmp_path)(*ffn_arguments())
    (source,) = tmp_path.glob("*/standalone/*.cu")
    assert str(source.with_suffix("")) in caplog.text
    assert "M=512 N=512 K=256" in run(source.with_suffix("")).stdout
    if not shutil.which("ncu"):
        pytest.skip("needs ncu")
    done = run("ncu", "--clock-control", "none", "-k", "regex:cutlass_backend", "-c", 1, source.with_suffix(""))
    assert "Duration" in done.stdout, done.stdout[:2000]
