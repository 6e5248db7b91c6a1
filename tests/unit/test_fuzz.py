"""A minute of the fuzzer on fixed seeds, and checks that it notices a fault and blames the right side."""

import contextlib

import pytest

from tests.fuzz import tiers
from tests.fuzz.judge import judge
from tests.fuzz.program import Line, Program, Settings
from tests.fuzz.shrink import shrink
from tests.fuzz.tasks import Check

RUNS = [("interpreted", range(first, first + 20)) for first in (0, 40, 70)] + [("codegen", range(15, 18))]

PROGRAM = Program(
    inputs=(Line("x0", "make(0, [8, 16], torch.bfloat16)"), Line("x1", "make(1, [16, 8], torch.bfloat16)")),
    body=(Line("v2", "x0 @ x1"), Line("v3", "v2.sigmoid()"), Line("v4", "v3.mT")),
    outputs=("v3", "v4", "v2"),
    settings=Settings(),
)

# Each changes the results of a call of PROGRAM, or its first argument.
FAULTS = {
    "values of output 2": lambda x, y, view, product: (y, view, product + 1),
    "values of output 0": lambda x, y, view, product: (y.mul_(1.1), view, product),
    "strides of output 2": lambda x, y, view, product: (y, view, product.mT.contiguous().mT),
    "aliasing of output 1": lambda x, y, view, product: (y, view.clone(), product),
    "values of input 0": lambda x, y, view, product: (y, view, product + x.zero_()[0, 0]),
}


@pytest.mark.parametrize(("tier", "seeds"), RUNS, ids=str)
def test_random_programs_agree_with_eager(tier, seeds):
    verdicts = {seed: Check(seed, tier)() for seed in seeds}
    assert {seed: verdict.ours for seed, verdict in verdicts.items() if verdict.ours} == {}
    assert sum(verdict.fused and not verdict.stock for verdict in verdicts.values()) >= len(seeds) / 2


def test_a_restored_output_may_be_changed_in_place_under_autograd():
    program = Program(
        inputs=(
            Line("x0", "make(0, [13, 32], torch.bfloat16)"),
            Line("x1", "make(1, [32, 300], torch.bfloat16)"),
            Line("x2", "make(2, [13, 1], torch.float32, grad=True)"),
        ),
        body=(Line("v3", "x0 @ x1"), Line(None, "torch._dynamo.graph_break()"), Line(None, "v3.add_(x2)")),
        outputs=("v3",),
        settings=Settings(choices=(41, 36, None), raced=True),
    )
    verdict = judge(program.load(), "interpreted")
    assert verdict.variants == ["whole, operands realigned, output padded"]
    assert not verdict.ours


def plant(monkeypatch, fault, in_stock_too):
    compiled = tiers.compiled

    @contextlib.contextmanager
    def faulty(module, tier, fusion_pass):
        with compiled(module, tier, fusion_pass) as function:
            yield (lambda x, w: fault(x, *function(x, w))) if fusion_pass or in_stock_too else function

    monkeypatch.setattr(tiers, "compiled", faulty)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_comes_with_our_pass_is_ours(monkeypatch, name):
    plant(monkeypatch, FAULTS[name], in_stock_too=False)
    verdict = judge(PROGRAM.load(), "interpreted")
    assert name in verdict.ours
    assert not verdict.stock


def test_a_fault_that_stays_without_our_pass_is_inductors(monkeypatch):
    plant(monkeypatch, FAULTS["values of output 2"], in_stock_too=True)
    verdict = judge(PROGRAM.load(), "interpreted")
    assert list(verdict.stock) == ["values of output 2"]
    assert not verdict.ours


def test_shrinking_leaves_only_what_the_fault_needs():
    small = shrink(PROGRAM, lambda program: "sigmoid" in program.source(), seconds=60)
    assert [line.name for line in small.body] == ["v3"]
    assert (len(small.inputs), small.outputs) == (1, ("v3",))
