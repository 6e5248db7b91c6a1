"""Dropout's mask, drawn in the epilogue."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.inductor.plan import baseline
from cutlass_backend.ir import philox
from tests.support import cpu
from tests.support.cases import r
from tests.support.forms import K, M, N

SEED = 0x7123456789ABCDEF

TRITON = f"""
import sys, torch, triton, triton.language as tl

@triton.jit
def draw(seed, out):
    offsets = tl.arange(0, 1024)
    tl.store(out + offsets, tl.rand(tl.load(seed), offsets.to(tl.uint32)))

out = torch.empty(1024)
draw[(1,)](torch.tensor([{SEED}]), out)
torch.save(out, sys.argv[1])
"""


def test_the_numbers_are_those_of_triton(tmp_path, monkeypatch):
    (tmp_path / "draw.py").write_text(TRITON)
    command = [sys.executable, tmp_path / "draw.py", tmp_path / "numbers"]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "1"})
    monkeypatch.setattr(philox, "_BLOCK", 300)
    assert torch.equal(philox.uniform(torch.tensor(SEED), 1024), torch.load(tmp_path / "numbers"))


def dropped(x, w, down):
    y = F.dropout(F.linear(x, w).sigmoid(), 0.25)
    return y, F.linear(y, down)


def arguments(rows=M):
    return [x.requires_grad_() for x in (r(2, rows // 2, K) / 8, r(N, K), r(4 * N, N))]


def draws(fusion_pass):
    return [fusion.draws for fusion in fusion_pass.fusions].count(True)


def assert_one_mask(compiled, x, w, down):
    """The gradient must be that of the elements which the forward pass kept."""
    y, _ = compiled(x, w, down)
    assert 0.73 < y.ne(0).float().mean() < 0.77
    expected = F.linear(x, w).sigmoid() * y.ne(0) / 0.75
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.01)
    ours, theirs = (torch.autograd.grad(each.float().sum(), w)[0] for each in (y, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    return y


def test_forward_and_backward_see_one_mask_and_each_call_draws_another():
    compiled, fusion_pass = cpu.compiled(dropped)
    given = arguments()
    torch.manual_seed(1)
    first, second = (assert_one_mask(compiled, *given) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(compiled(*given)[0], first)
    assert not torch.equal(first, second)
    assert draws(fusion_pass) == 1
    assert {"inductor_random", "inductor_lookup_seed", "gt"}.isdisjoint(fusion_pass.leftovers)


def test_dynamic_rows():
    compiled, fusion_pass = cpu.compiled(dropped, codegen=False)
    for rows in (M, 300):
        given = arguments(rows)
        torch._dynamo.mark_dynamic(given[0], 1)
        assert_one_mask(compiled, *given)
    assert draws(fusion_pass) == 1


def test_two_masks_have_two_seeds():
    def function(x, w, v):
        return F.dropout(F.linear(x, w).sigmoid()), F.dropout(F.linear(x, v).sigmoid())

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    first, second = compiled(r(M, K) / 8, r(N, K), r(N, K))
    assert 0.48 < (first.eq(0) == second.eq(0)).float().mean() < 0.52
    assert sum(read.draws for fusion in fusion_pass.fusions for read in fusion.inputs) == 2


def test_it_races_a_kernel_that_reads_the_mask_and_inductors_code_that_draws_it():
    class Planner(cpu.CpuPass):
        def decide(self, plans, options):
            codes.extend(baseline._Extraction(plan.baseline_region, {}) for plan in plans)
            return super().decide(plans, options)

    codes, fusion_pass = [], Planner(cpu.cpu_pass().options)
    with torch._inductor.config.patch(post_grad_custom_post_pass=fusion_pass):
        torch.compile(dropped)(*(x.detach() for x in arguments()))
    whole, apart = fusion_pass.plans[0].task.variants[:2]
    assert (whole.workloads[0].fusion.draws, apart.label) == (True, "mask apart")
    assert [each.overheads[0].random_numbers for each in (whole, apart)] == [0, M * N]
    (y,) = codes[0].module(*Tensors(torch.device("cpu")).take(codes[0].requests))
    assert 0.73 < y.ne(0).float().mean() < 0.77


@pytest.mark.parametrize(
    ("function", "inductor"),
    [
        (dropped, {"fallback_random": True}),
        (lambda *xs: checkpoint(dropped, *xs, use_reentrant=False), {}),
    ],
    ids=["fallback_random", "recomputed"],
)
def test_a_mask_that_we_could_not_repeat_is_left_to_inductor(function, inductor):
    compiled, fusion_pass = cpu.compiled(function, inductor=inductor)
    assert_one_mask(compiled, *arguments())
    assert draws(fusion_pass) == 0


def test_a_mask_in_another_order_or_of_another_shape_is_read():
    def function(x, w):
        y = F.linear(x, w)
        return F.dropout(y.transpose(0, 1).contiguous()), y * (torch.rand(N) > 0.5)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    compiled(r(2, M // 2, K), r(N, K))
    assert (len(fusion_pass.fusions), draws(fusion_pass)) == (1, 0)
