"""int4 weights, scaled 8-bit weights and block-scaled FP8: what is taken, what is declined, and that both are right."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import LaunchError
from cutlass_backend.inductor.plan import baseline
from cutlass_backend.inductor.trace import trace
from cutlass_backend.ir import interpreter
from cutlass_backend.runtime import dispatch
from tests.support import cpu, launches, quantised
from tests.support.cases import r
from tests.support.numerics import assert_right
from tests.support.quantised import BF16, CASES, E4M3, dequantised_linear, in_blocks, int4_linear, int4_weights
from tests.unit.test_forms import labels, lean_name, plans_for

CPU = torch.device("cpu")


def assert_one_launch(name, fusion_pass):
    """Apart from the kernel that interleaves the scales and zeros of nibbles."""
    allowed = {"convert_element_type", "full", "cat"} if "nibbles" in name else set()
    assert (len(fusion_pass.fusions), set(fusion_pass.leftovers) - allowed) == (1, set())


@pytest.mark.parametrize("name", CASES)
def test_it_is_one_launch(name):
    function, arguments, word = CASES[name]
    module, fusion_pass = cpu.rewritten(function, given := arguments(208))
    assert_right(function, module, given)
    assert_one_launch(name, fusion_pass)
    assert word in lean_name(fusion_pass.plans[0])
    assert fusion_pass.fusions[0].product.b.bits <= 8


@pytest.mark.parametrize(
    "name",
    ["int4", "gated int8", "sibling int4", "gated nibbles", "fp8 weights by row", "1x128 by 128x128", "torchao's op"],
)
def test_inductor_generates_the_call_for_any_number_of_rows(name):
    function, arguments, _ = CASES[name]
    compiled, fusion_pass = cpu.compiled(function)
    for rows in (208, 144):
        given = arguments(rows)
        for tensor in (x for x in given if len(x) == rows):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        assert_right(function, compiled, given)
    assert_one_launch(name, fusion_pass)


@pytest.mark.parametrize("name", CASES)
def test_inductors_side_of_the_race_is_the_users_own_op(name):
    function, arguments, _ = CASES[name]
    module, fusion_pass = trace(function, arguments(208)), cpu.cpu_pass()
    plan = fusion_pass.plan(module.graph, fusion_pass.options)[0]
    extraction = baseline._Extraction(plan.baseline_region, {})
    assert plan.gemm.target in [node.target for node in extraction.module.graph.nodes]
    raced = trace(extraction.module, Tensors(CPU).take(extraction.requests))
    results = [[x.meta["val"].numel() for x in each.graph.output_node().all_input_nodes] for each in (raced, module)]
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["int4", "int4 in groups of 32", "1x128 by 128x128", "gated blocks"])
def test_the_check_finds_a_wrong_scale(name):
    ((workload, _),) = launches.trial(name).runs
    fusion, arguments = workload.fusion, Tensors(CPU).arguments(workload)
    dispatch.check_arguments(fusion, arguments)
    named = fusion.arguments(arguments)
    for output, exact in zip(named.outputs, interpreter.run(fusion, arguments, torch.float64), strict=True):
        output.copy_(exact)
    assert check.mismatch(fusion, arguments) is None
    named.parts[0].b.scales[-1].neg_()
    assert "wrong result" in check.mismatch(fusion, arguments)


@pytest.mark.parametrize("ragged", ["rows", "terms"])
def test_a_grouped_gemm_with_block_scales_is_one_launch(ragged):
    def function(*arguments):
        return quantised.grouped_blocks(*arguments).relu()

    module, fusion_pass = cpu.rewritten(function, arguments := quantised.grouped_blocks_arguments(ragged))
    assert_right(function, module, arguments)
    assert_one_launch(ragged, fusion_pass)
    assert "grouped_blockscaled" in lean_name(fusion_pass.plans[0])


def test_scales_of_another_shape_are_refused_at_the_call():
    ((workload, _),) = launches.trial("int4").runs
    x, words, scales, out = Tensors(CPU).arguments(workload)
    with pytest.raises(LaunchError, match="scales of b"):
        dispatch.check_arguments(workload.fusion, [x, words, scales[1:], out])


def test_few_rows_of_block_scaled_fp8_also_race_swapped():
    function, arguments, _ = CASES["1x128 by 128x128"]
    assert labels(*plans_for(function, *arguments(16))) == ["whole", "whole, swapped"]


def test_projections_of_differently_scaled_inputs_are_not_joined():
    def function(x, first, second, w, w_scales):
        return F.silu(quantised.block_linear(x, first, w, w_scales)) * quantised.block_linear(x, second, w, w_scales)

    arguments = (*in_blocks(208, 512, 1), in_blocks(208, 512, 1)[1], *in_blocks(256, 512, 128))
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert_right(function, module, arguments)
    assert [fusion.product.parts for fusion in fusion_pass.fusions] == [1, 1]


def test_siblings_do_not_wait_for_an_unpacking_that_they_do_themselves():
    def function(x, *tensors):
        return [quantised.nibbles_linear(x, *tensors[i : i + 2]).cumsum(-1) for i in (0, 2)]

    arguments = r(16, 256), *quantised.nibbles_weights(256, 256, 64), *quantised.nibbles_weights(128, 256, 64)
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert_right(function, module, arguments)
    assert [fusion.product.parts for fusion in fusion_pass.fusions] == [2]


SCALED_WEIGHTS = {
    "along K": lambda x, w, s: dequantised_linear(x, w, s[:96].T),
    "in groups": lambda x, w, s: F.linear(x, (w.to(s.dtype).view(-1, 3, 32) * s[:3]).flatten(1).to(x.dtype)),
    "read elsewhere": lambda x, w, s: (F.linear(x, (wide := w.to(s.dtype) * s).to(x.dtype)), wide.sum()),
    "with a zero point": lambda x, w, s: F.linear(x, ((w.to(s.dtype) - 3) * s).to(x.dtype)),
}


@pytest.mark.parametrize("name", SCALED_WEIGHTS)
def test_weights_that_the_epilogue_could_not_scale_are_read_as_the_graph_makes_them(name):
    arguments = r(208, 96), r(168, 96, dtype=E4M3), r(168, 1).float()
    module, fusion_pass = cpu.rewritten(SCALED_WEIGHTS[name], arguments)
    assert_right(SCALED_WEIGHTS[name], module, arguments)
    assert [fusion.product.is_mixed for fusion in fusion_pass.fusions] == [False]


def _weights(data, scale, *, pair=lambda data: (data & 15, data >> 4), join=torch.stack, group=64, offset=0):
    q = join(pair(data), -1).view(len(data), -1, group)
    return ((q - offset if offset else q) * scale).flatten(1)


UNPACKINGS = {
    "halves": lambda data, scale: _weights(data, scale, join=torch.cat),
    "three bits": lambda data, scale: _weights(data, scale, pair=lambda data: (data & 7, data >> 4)),
    "one nibble twice": lambda data, scale: _weights(data, scale, pair=lambda data: (data & 15, data & 15)),
    "two tensors": lambda data, scale: _weights(data, scale, pair=lambda data: (data & 15, data.flip(0) >> 4)),
    "a subtraction that wraps": lambda data, scale: _weights(data, scale, offset=8),
    "signed bytes": lambda data, scale: _weights(data.view(torch.int8), scale),
    "a scale for each term": lambda data, scale: _weights(data, scale.flatten()[:64]),
    "groups of 16": lambda data, scale: _weights(data, scale[:, :1], group=16),
}


@pytest.mark.parametrize("name", [*UNPACKINGS, None])
def test_another_unpacking_is_left_to_inductor(name):
    def function(x, data, scales):
        return F.linear(x, UNPACKINGS.get(name, _weights)(data, scales[0, ..., None]))

    arguments = r(208, 256), *quantised.nibbles_weights(64, 256, 64)
    module, fusion_pass = cpu.rewritten(function, arguments)
    assert_right(function, module, arguments)
    assert [fusion.product.is_mixed for fusion in fusion_pass.fusions] == [name is None]


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (int4_linear, (r(8, 1024), *int4_weights(64, 1024, 512)), "groups of a size in"),
        (int4_linear, (r(8, 1024).half(), *int4_weights(64, 1024, 128)), "not supported for torch.float16"),
        (
            lambda x, w, a, b: torch._scaled_mm(x, w.T, a, b, out_dtype=BF16),
            (r(128, 128, dtype=E4M3), r(128, 128, dtype=E4M3), *torch.ones(2, 512).to(torch.float8_e8m0fnu)),
            "scales are not fp32",
        ),
    ],
)
def test_a_format_that_we_do_not_take_has_its_reason(function, arguments, reason):
    (plan,) = plans_for(function, *arguments)
    assert reason in plan.reason
