import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cutlass_backend
from tests.support import language_model
from tests.support.cases import r
from tests.support.forms import with_gradients
from tests.support.gpu import forced
from tests.support.numerics import assert_as_accurate, assert_ours, assert_right, kernels_run_by


class Block(nn.Module):
    def __init__(self, activation=F.gelu, checkpointed=False):
        super().__init__()
        self.up, self.down = nn.Linear(256, 512), nn.Linear(512, 256)
        self.activation, self.checkpointed = activation, checkpointed

    def inner(self, x):
        return self.down(self.activation(self.up(x)))

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.checkpointed else self.inner(x))


class Masked(Block):
    """Nothing else needs ReLU's result in the backward pass, so only its mask is saved."""

    def forward(self, x):
        return self.down(self.up(x)).relu() + x


def gradients(model, x, autocast=False):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        y = model(x)
    y.backward(x.detach().flip(0).to(y.dtype))
    grads = [parameter.grad for parameter in model.parameters()]
    return [y.detach(), x.grad, *(getattr(grad, "full_tensor", grad.clone)() for grad in grads)]


def check(model, compile_model, autocast=False):
    """Returns the epilogues that ran."""
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = model.to("cuda", dtype), torch.randn(4, 96, 256, device="cuda").to(dtype)
    eager, exact = gradients(model, x, autocast), gradients(copy.deepcopy(model).double(), x.double())
    compiled = compile_model(model)
    assert_as_accurate(gradients(compiled, x, autocast), eager, exact)
    assert_ours(kernels_run_by(gradients, compiled, x, autocast))
    report = cutlass_backend.report()
    assert len(report) >= 6
    assert all(entry.taken and not any(trial.failure for trial in entry.trials) for entry in report), report
    return [entry.expression for entry in report]


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_gelu_and_its_derivative_are_epilogues(family):
    expressions = check(Block(), lambda model: forced(model, family))
    assert sum("normal_cdf" in expression for expression in expressions) == 2


@pytest.mark.parametrize("family", ["lean", "collective"])
def test_relu_saves_its_mask_from_the_gemm(family):
    expressions = check(Masked(), lambda model: forced(model, family))
    assert any("le(" in expression for expression in expressions)


def test_autocast_with_fp32_parameters():
    check(Block(F.silu), forced, autocast=True)


def test_activation_checkpointing():
    assert len(check(Block(checkpointed=True), forced)) == 7


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("cpu:gloo,cuda:nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp(one_rank):
    check(
        nn.Sequential(Block(), Block(), Block()),
        lambda model: forced(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)),
    )


def test_fsdp2(one_rank):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for block in model:
            block.compile(backend="cutlass", options={"min_gemm_size": 0, "contenders": "lean", "max_candidates": 1})
            fully_shard(block)
        return fully_shard(model)

    check(nn.Sequential(Block(), Block()), shard)


def test_200_steps_follow_inductors_loss_curve():
    def losses(compile_model):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), nn.LayerNorm(256), Block(F.silu)).cuda()
        teacher = torch.randn(256, 256, device="cuda") / 16
        compiled, optimizer, curve = compile_model(model), torch.optim.AdamW(model.parameters(), 1e-3), []
        for _ in range(200):
            x = torch.randn(1024, 256, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.mse_loss(compiled(x), (x @ teacher).tanh().float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.detach())
        return torch.stack(curve)

    theirs, ours = losses(torch.compile), losses(forced)
    assert all(entry.taken for entry in cutlass_backend.report())
    assert ours[-1] < ours[0] / 4
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)


@pytest.mark.parametrize("loss_memory", ["default", "low"])
def test_a_language_model_with_dropout_follows_inductors_loss_curve(loss_memory):
    """Masks may differ from Inductor's, so the curves are compared as means of 20 steps."""

    def losses(compile_loss):
        return language_model.losses(compile_loss, steps=200, device="cuda").view(-1, 20).mean(1)

    theirs, ours = losses(torch.compile), losses(lambda loss: forced(loss, loss_memory=loss_memory))
    assert any("_dropout" in entry.winner for entry in cutlass_backend.report() if entry.taken)
    assert ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.02)


@pytest.mark.parametrize("family", ["lean", "sm80"])
def test_dropout_keeps_the_elements_that_inductor_keeps(family):
    def function(x, w, down):
        y = F.dropout(F.linear(x, w).sigmoid(), 0.25)
        return y, F.linear(y, down)

    arguments, results = (r(2, 300, 96) / 8, r(264, 96), r(1024, 264)), []
    for compiled in (torch.compile(function), forced(function, family)):
        torch.manual_seed(0)
        results.append(compiled(*arguments)[0])
    assert any("_dropout" in name for name in kernels_run_by(compiled, *arguments))
    assert 0.74 < results[1].ne(0).float().mean() < 0.76
    if not hasattr(torch._inductor.runtime.triton_helpers, "rand4x"):  # with that, Inductor's own mask varies
        torch.testing.assert_close(*results, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("vocabulary", [32000, 50257])
def test_cross_entropy_takes_its_statistics_from_the_epilogue(vocabulary):
    def function(x, w):
        return F.cross_entropy(F.linear(x, w).float(), target, ignore_index=7)

    target = torch.randint(vocabulary, (1000,), device="cuda").index_fill_(0, torch.arange(50, device="cuda"), 7)
    compiled, arguments = with_gradients(forced(function)), (r(1000, 128), r(vocabulary, 128) / 4)
    assert_right(with_gradients(function), compiled, arguments)
    assert any("_sumexp" in name for name in kernels_run_by(compiled, *arguments))
