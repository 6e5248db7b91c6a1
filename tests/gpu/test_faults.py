"""Candidates that really misbehave on the GPU."""

import logging
import re
import subprocess
from dataclasses import replace

import pytest
import torch

import cutlass_backend
from cutlass_backend.jit.job import Job
from tests.support.gpu import ffn, ffn_arguments, forced
from tests.support.numerics import assert_ours, assert_right, kernels_run_by

SABOTAGE = {
    "illegal": ("if (acc > 0.f) *reinterpret_cast<volatile int*>(8) = 0;", "illegal memory access"),
    "spins": ("while (*reinterpret_cast<volatile float*>(&acc) == acc) __nanosleep(1000);", "timed out"),
    "wrong": ("if (threadIdx.x == 133 && blockIdx.x == 0) acc += 1.f;", "wrong result"),
    "no_build": ("syntax error", "build failed"),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_a_bad_candidate_is_dropped(fault, monkeypatch, tmp_path, caplog):
    statement, expected = SABOTAGE[fault]
    honest = Job.kernel

    def sabotaged(spec):
        job = honest(spec)
        if "64x128_1x1" in spec.name:
            return replace(job, source=re.sub(r"(void apply\(.*\{)", rf"\1 {statement}", job.source))
        return job

    monkeypatch.setattr(Job, "kernel", sabotaged)
    caplog.set_level(logging.INFO, "cutlass_backend")
    options = {"allow_kernels": "_(64|128)x128_1x1_pingpong", "autotune_timeout": 6 if fault == "spins" else 60}
    compiled, arguments = forced(ffn, max_candidates=2, cache_dir=tmp_path, **options), ffn_arguments()
    assert_right(ffn, compiled, arguments)
    assert_ours(kernels_run_by(compiled, *arguments), "lean_bf16_tn_128x128")
    (failure,) = [trial.failure for trial in cutlass_backend.report()[0].trials if trial.failure]
    assert expected in failure
    if fault == "illegal":
        command = caplog.text.split("To reproduce it: ")[1].splitlines()[0]
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
        assert (done.returncode, "illegal memory access" in done.stderr) == (2, True), done.stderr


def test_too_little_memory_to_tune_is_not_remembered(tmp_path, caplog):
    arguments = ffn_arguments(16384, 4096, 256)
    # Inductor times its own pointwise kernels on copies, and would run out of memory itself.
    options = {"cache_dir": tmp_path, "max_candidates": 1, "triton.autotune_pointwise": False}
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 16384 * 4096 * 2 * 1.5  # for the model's output, but not for a race
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        got = torch.compile(ffn, backend="cutlass", options=options)(*arguments)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(got, ffn(*arguments), atol=0.05, rtol=0.02)
    assert "too little free GPU memory" in cutlass_backend.report(clear=True)[0].reason
    assert "tuned again next time" in caplog.text

    torch._dynamo.reset()
    assert_ours(kernels_run_by(torch.compile(ffn, backend="cutlass", options=options), *arguments))
