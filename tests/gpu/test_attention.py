"""Grouped keys and values reach torch's attention kernels with no copy."""

import pytest
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.attention import GROUPS, HEADS, arguments, attention
from tests.support.experts import with_gradients
from tests.support.gpu import forced
from tests.support.numerics import assert_right


@pytest.mark.parametrize(
    ("backend", "masked", "queries", "training"),
    [
        (SDPBackend.CUDNN_ATTENTION, True, 1, False),
        (SDPBackend.CUDNN_ATTENTION, True, 200, True),
        (SDPBackend.CUDNN_ATTENTION, False, 128, True),
        (SDPBackend.FLASH_ATTENTION, False, 1, False),
        (SDPBackend.FLASH_ATTENTION, False, 200, True),
        (SDPBackend.EFFICIENT_ATTENTION, True, 200, True),
    ],
    ids=str,
)
def test_it_agrees_with_eager(backend, masked, queries, training):
    wrap, function = with_gradients if training else lambda each: each, attention(masked=masked)
    compiled = forced(function, fx_graph_cache=False)
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        _, sources = run_and_get_code(assert_right, wrap(function), wrap(compiled), arguments(queries, 264))
    assert f"_scaled_dot_product_{backend.name.lower()}" in sources[0]
    has_copies = f"(2, {GROUPS}, {HEADS // GROUPS}, 264, 64)" in sources[0]
    assert has_copies == (backend is SDPBackend.EFFICIENT_ATTENTION)  # that kernel takes no groups
