"""A kernel stores its piece of a `cat` in place, unless that piece is no aligned matrix or has another reader."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.support import cpu
from tests.support.numerics import assert_right
from tests.support.slices import CASES, arguments


def stored_in_place(fusion_pass):
    return sum(len(node.meta.get("cutlass_backend_slices", ())) for node in fusion_pass.graphs[0].nodes)


@pytest.mark.parametrize("name", CASES)
def test_it_is_stored_in_place(name):
    function, pieces = CASES[name]
    compiled, fusion_pass = cpu.compiled(function)
    assert_right(function, compiled, arguments())
    assert (stored_in_place(fusion_pass), "cat" in fusion_pass.leftovers) == (pieces, False)
    assert {"erf", "sigmoid"}.isdisjoint(fusion_pass.leftovers)
    results = torch.utils._pytree.tree_leaves(compiled(*arguments()))
    assert not any(itertools.starmap(torch._C._is_alias_of, itertools.combinations(results, 2)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductors_code_allocates_only_the_cat_and_copies_nothing(dynamic):
    function, _ = CASES["siblings"]
    compiled, fusion_pass = cpu.compiled(function)
    first, later = arguments(), arguments(5, 9) if dynamic else arguments()
    for dim in range(2 * dynamic):
        torch._dynamo.mark_dynamic(first[0], dim)
    _, (code,) = run_and_get_code(assert_right, function, compiled, first)
    assert_right(function, compiled, later)
    assert (len(fusion_pass.graphs), code.count("= empty_strided_cpu("), "cpp_fused" in code) == (1, 1, False)


def _read_again(x, w, v, other):
    y = F.linear(x, w)
    return torch.cat([y, other], -1), y


NEAR_MISSES = {
    "read again": _read_again,
    "twice": lambda x, w, v, other: torch.cat([y := F.linear(x, w), other, y], 0),
    "rows with two strides": lambda x, w, v, other: torch.cat([F.linear(x, w), other], 1),
    "a ragged row": lambda x, w, v, other: torch.cat([F.linear(x, w[:60]), other[..., :4]], -1),
    "an odd start": lambda x, w, v, other: torch.cat([other[..., :3], F.linear(x, w), other[..., :5]], -1),
    "transposed": lambda x, w, v, other: torch.cat([F.linear(x, w).mT, other.mT], -1),
    "a cat that is never stored": lambda x, w, v, other: torch.cat([F.linear(x, w), other], -1).sum(1),
    "many pieces": lambda x, w, v, other: torch.cat([F.linear(x, w), *(other + i for i in range(4))], -1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_to_inductor(name):
    compiled, fusion_pass = cpu.compiled(NEAR_MISSES[name], codegen=False)
    assert_right(NEAR_MISSES[name], compiled, arguments())
    assert (len(fusion_pass.fusions), stored_in_place(fusion_pass)) == (1, 0)


@pytest.mark.parametrize(("is_before_the_peak", "pieces"), [(True, 0), (False, 1)])
def test_a_large_cat_is_not_allocated_early_if_that_raises_the_peak(is_before_the_peak, pieces):
    def peak(other):
        """Its GEMMs are in fp32, so they stay with Inductor."""
        tall = other.float().repeat(1, 8, 1)
        return (tall @ tall.mT)[:, :40] @ tall

    def function(x, w, v, other):
        ours = F.linear(x, w) if is_before_the_peak else None
        theirs = peak(other).to(x.dtype).repeat(1, 1, 8)
        return torch.cat([ours if is_before_the_peak else F.linear(x, w), theirs], -1)

    compiled, fusion_pass = cpu.compiled(function, codegen=False, inductor={"reorder_for_locality": False})
    assert_right(function, compiled, arguments())
    assert (len(fusion_pass.fusions), stored_in_place(fusion_pass)) == (1, pieces)
