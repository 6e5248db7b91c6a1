"""A head that stores exponentials, and LoRA's shared launches: end to end."""

import functools

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.task import Decision
from cutlass_backend.inductor.graph_pass import FusionPass
from cutlass_backend.inductor.joint import exponentials, scalings, thin
from cutlass_backend.inductor.ops.add_rows import add_rows
from cutlass_backend.inductor.ops.settle import settle
from cutlass_backend.inductor.ops.thin_products import thin_products
from tests.gpu.test_forms import assert_ran
from tests.support import forms, losses
from tests.support.cases import r
from tests.support.gpu import forced
from tests.support.numerics import assert_right, kernels_run_by


def losing_every_race(monkeypatch, function, **options):
    """The joint graph is rewritten, but all GEMMs stay with Inductor. Its cache would hold another test's code."""
    monkeypatch.setattr(FusionPass, "decide", lambda _, plans, options: [Decision(reason="lost")] * len(plans))
    return forced(function, fx_graph_cache=False, **options)


@pytest.mark.parametrize("name", losses.CASES)
def test_a_head_stores_exponentials(monkeypatch, name):
    losses.take_any_size(monkeypatch, exponentials)
    function, arguments = losses.CASES[name]()
    compiled = losses.with_gradients(forced(function))
    assert_right(losses.with_gradients(function), compiled, arguments)
    assert_ran(["_exp"], compiled, arguments)
    assert "add_rows" in kernels_run_by(compiled, *arguments)


@pytest.mark.parametrize("name", losses.CASES)
def test_a_head_whose_gemms_stay_with_inductor_is_right(monkeypatch, name):
    losses.take_any_size(monkeypatch, exponentials)
    function, arguments = losses.CASES[name]()
    compiled = losses.with_gradients(losing_every_race(monkeypatch, function))
    assert_right(losses.with_gradients(function), compiled, arguments)
    assert "add_rows" in kernels_run_by(compiled, *arguments)
    assert not any(entry.taken for entry in cutlass_backend.report())


@pytest.mark.parametrize("wins", [True, False])
@pytest.mark.parametrize("name", ["mean", "scaled", "soft-capped"])
def test_a_head_needs_no_more_memory_than_under_inductor(monkeypatch, name, wins):
    function, _ = losses.CASES[name]()
    x, w, targets = r(4096, 1024), r(32768, 1024) / 32, torch.randint(32768, (4096,), device="cuda")

    def peak(compiled):
        step = losses.with_gradients(compiled)
        step(x, w, targets)
        torch.cuda.reset_peak_memory_stats()
        step(x, w, targets)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    ours = forced(function) if wins else losing_every_race(monkeypatch, function)
    assert peak(ours) < peak(torch.compile(function)) + x.nbytes / 8  # a few columns may differ
    assert "add_rows" in kernels_run_by(losses.with_gradients(ours), x, w, targets)


@pytest.mark.parametrize("wins", [True, False])
@pytest.mark.parametrize("name", ["each", "smoothed", "soft-capped", "preferred", "tied"])
def test_a_loss_in_chunks_is_right(monkeypatch, name, wins):
    function, arguments = losses.CASES[name]()
    compile_ = forced if wins else functools.partial(losing_every_race, monkeypatch)
    compiled = compile_(function, loss_memory="low")
    assert_right(losses.with_gradients(function), losses.with_gradients(compiled), arguments)
    terms = [entry.taken for entry in cutlass_backend.report() if "wide_mm" in entry.place]
    assert (len(terms) > 1, any(terms)) == (True, wins)


@pytest.mark.parametrize("family", ["lean", "inductor"])
def test_a_loss_in_chunks_rounds_the_inputs_gradient_only_once(family):
    assert max(losses.gradient_errors(forced(losses.mean, family, loss_memory="low"))) < 1.1
    terms = [entry for entry in cutlass_backend.report() if "wide_mm" in entry.place]
    assert [entry.taken for entry in terms] == [family == "lean"] * 12


@pytest.mark.parametrize(("width", "is_transposed"), [(64, False), (5056, False), (2100, True)])
def test_settling_agrees_with_its_reference(width, is_transposed):
    codes, offsets = (r(width, 70).T if is_transposed else r(70, width)).abs(), r(70, 1).float()
    codes[::2, 3], codes[::4, -1], offsets[4] = -70 * 2.0**60, -3 * 2.0**-60, -90
    totals = torch.where(codes < 0, torch.inf, codes.float()).sum(1, keepdim=True)
    expected = [tensor.cpu() for tensor in (codes, totals, offsets)]
    settle(*expected), settle(codes, totals, offsets)
    torch.testing.assert_close([x.cpu() for x in (codes, totals, offsets)], expected, rtol=0.01, atol=1e-30)


@pytest.mark.parametrize(("count", "width", "is_transposed"), [(1, 1, False), (300, 1030, False), (77, 64, True)])
def test_adding_rows_agrees_with_its_reference(count, width, is_transposed):
    matrix, index = r(width, 40).T if is_transposed else r(40, width), torch.randint(40, (count,), device="cuda")
    index[::2] = 39
    arguments = matrix, index, r(count, width), r(count, 1).float().relu()
    expected = [tensor.cpu() for tensor in arguments]
    add_rows(*expected), add_rows(*arguments)
    torch.testing.assert_close(matrix.cpu(), expected[0], rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(("m", "n", "rank"), [(1024, 512, 16), (600, 1030, 8), (33, 70, 3)])
def test_thin_products_agree_with_their_reference(m, n, rank):
    arguments = r(m, n), r(rank, n).T, r(m, rank)
    got, expected = thin_products(*arguments), thin_products(*(x.cpu() for x in arguments))
    torch.testing.assert_close([x.cpu() for x in got], [*expected], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [forms.BF16, forms.F32])
@pytest.mark.parametrize(
    ("function", "count", "word"),
    [(forms.lora_swiglu, 2, "gated_adapter"), (forms.lora_projections, 3, "siblings_adapter")],
)
def test_adapted_projections_share_a_launch(monkeypatch, function, count, word, dtype):
    for module, name in ((thin, "_LEAST_BYTES"), (thin, "_BEYOND_L2"), (scalings, "_LEAST_BYTES")):
        monkeypatch.setattr(module, name, 0 if module is scalings else 2**15)
    compiled, arguments = forms.with_gradients(forced(function)), forms.several_adapted(forms.M, count, dtype)
    assert_right(forms.with_gradients(function), compiled, arguments)
    assert_ran([word], compiled, arguments)
    assert ("thin_products" in kernels_run_by(compiled, *arguments)) == (dtype is forms.BF16)
