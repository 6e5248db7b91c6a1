"""Joint attention: each stream's launch stores its rotated Q and K, and its V, in their `cat`s."""

import pytest
import torch

import cutlass_backend
from tests.support.gpu import forced
from tests.support.numerics import assert_right, kernels_run_by
from tests.support.streams import ROTATIONS, arguments, attention


def assert_only_two_launches(compiled, given):
    """Inductor only writes the two flags that tell V from Q and K."""
    names = kernels_run_by(compiled, *given)
    ours = [name for name in names if name.startswith("cutlass_backend_lean")]
    assert ["_heads" in name for name in ours] == [True, True], names
    assert sum("triton" in name for name in names) <= 2, names


@pytest.mark.parametrize("name", ["as in FLUX", "halves"])
def test_each_stream_is_one_launch(name):
    function, given = attention(ROTATIONS[name]), arguments((77, 200))
    compiled = forced(function)
    assert_right(function, compiled, given)
    assert_only_two_launches(compiled, given)


def test_the_numbers_of_tokens_may_be_dynamic():
    function, first = attention(ROTATIONS["as in FLUX"]), arguments((77, 200))
    for tensor, dim in (*((x, 1) for x in first[0]), *((table, 0) for table in first[3:])):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    compiled = forced(function)
    for given in (first, arguments((300, 9))):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_right(function, compiled, given)
            assert_only_two_launches(compiled, given)


def test_it_is_right_whoever_wins_the_races():
    function = attention(ROTATIONS["as in FLUX"])
    compiled = torch.compile(function, backend="cutlass", options={"min_gemm_size": 0, "max_candidates": 1})
    assert_right(function, compiled, arguments((77, 200)))
    trials = [trial for entry in cutlass_backend.report() for trial in entry.trials]
    assert [trial.failure for trial in trials if trial.failure] == []
    assert {"inductor"} < {trial.contender for trial in trials}
