"""A few of the fuzzer's programs on real kernels. `python -m tests.fuzz gpu` runs more."""

import pytest

from tests.fuzz.tasks import Check


@pytest.mark.parametrize("first", [0, 4, 8])
@pytest.mark.parametrize("family", ["lean", "sm80"])
def test_random_programs_agree_with_eager(family, first):
    verdicts = {seed: Check(seed, "gpu", family)() for seed in range(first, first + 4)}
    assert {seed: verdict.ours for seed, verdict in verdicts.items() if verdict.ours} == {}
    assert any(verdict.fused for verdict in verdicts.values())
