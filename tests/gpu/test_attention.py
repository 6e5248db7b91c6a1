"""Grouped keys and values reach torch's attention kernels with no copy, and a causal mask as their flag."""

import pytest
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.attention import (
    GROUPS,
    HEADS,
    MASK,
    MASKS,
    arguments,
    attention,
    masked_attention,
    masking,
    self_arguments,
)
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


@pytest.mark.parametrize("name", ["not packed", "finite", "short window", "padded"])
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_a_causal_mask_becomes_the_flag(backend, name):
    (mask, expected), graphs = MASKS[name], []
    compiled = forced(function := masked_attention(mask), post_grad_custom_pre_pass=lambda graph: graphs.append(graph))
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        assert_right(with_gradients(function), with_gradients(compiled), self_arguments(400))
    hides_by_a_finite_value = backend is SDPBackend.CUDNN_ATTENTION
    assert masking(graphs) == [MASK if name == "padded" and hides_by_a_finite_value else expected] * 2
