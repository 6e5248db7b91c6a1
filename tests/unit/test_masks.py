"""Attention is told that its mask is causal, where a formula of the mask's elements proves that."""

import itertools
import random

import pytest
import sympy
import torch

from cutlass_backend.inductor.aten.formulas import Formulas, index_symbol
from cutlass_backend.inductor.graph import savings
from cutlass_backend.inductor.trace import trace
from tests.support import cpu
from tests.support.attention import FLAG, MASK, MASKS, arguments, masked_attention, masking, repeated, self_arguments
from tests.support.experts import with_gradients
from tests.support.numerics import assert_right


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_becomes_the_flag_only_where_it_is_causal(name):
    mask, expected = MASKS[name]
    compiled, fusion_pass = cpu.compiled(function := masked_attention(mask), codegen=False)
    assert_right(with_gradients(function), with_gradients(compiled), [x.float() for x in self_arguments()])
    assert masking(fusion_pass.graphs) == [expected] * 2


@pytest.mark.parametrize("name", ["not packed", "tril", "long window", "short window"])
def test_the_proof_holds_for_any_length_and_adds_no_guard(name):
    mask, expected = MASKS[name]
    compiled, fusion_pass = cpu.compiled(function := masked_attention(mask), codegen=False)
    for tokens in (48, 7, 130):
        given = self_arguments(tokens)
        torch._dynamo.maybe_mark_dynamic(given[0], 1)
        assert_right(function, compiled, given)
    assert masking(fusion_pass.graphs) == [expected]


@pytest.mark.parametrize("step", [lambda at, q: at[q], lambda at, q: q[at], lambda at, q: q + at - at])
def test_a_mask_at_the_end_of_a_long_chain_is_left_alone(step):
    def mask(x):
        at = queries = torch.arange(x.shape[1])
        for _ in range(210):
            queries = step(at, queries)
        return queries[:, None] >= at

    compiled, fusion_pass = cpu.compiled(function := masked_attention(mask), codegen=False)
    assert_right(function, compiled, [x.float() for x in self_arguments()])
    assert masking(fusion_pass.graphs) == [MASK]


def test_more_keys_than_queries_are_left_alone():
    def function(x, memory):
        visible = torch.arange(x.shape[1])[:, None] >= torch.arange(memory.shape[1])
        q, k = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (x, memory))
        return torch.nn.functional.scaled_dot_product_attention(*map(repeated, (q, k, k)), visible)

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    assert_right(function, compiled, arguments()[:2])
    assert masking(fusion_pass.graphs) == [MASK]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_transformers_own_mask_is_causal(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=1, **sizes)
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(64, (2, 24))

    @torch.no_grad()
    def function(ids):
        return model(input_ids=ids, use_cache=False).last_hidden_state

    compiled, fusion_pass = cpu.compiled(function, codegen=False)
    torch.testing.assert_close(compiled(ids), function(ids))
    assert masking(fusion_pass.graphs) == [FLAG]


def _random_mask(seed):
    """A function of a length, which builds a square mask from ranges."""

    def build(x):
        rng = random.Random(seed)

        def vector():
            line = torch.arange(len(x)) + rng.randint(0, 2)
            for _ in range(rng.randint(0, 2)):
                line = rng.choice(
                    [
                        lambda v: v - rng.randint(-1, 1),
                        lambda v: torch.cat([v[:1] - rng.randint(0, 1), v])[rng.randint(0, 1) :][: len(x)],
                        lambda v: v[torch.arange(len(x)) - rng.randint(0, 1)],
                        lambda v: (v.diff(prepend=v[:1] - rng.randint(0, 1)) != 1).cumsum(0),
                    ]
                )(line)
            return line

        def mask(depth):
            if not depth:
                compare = rng.choice([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])
                return compare(vector()[:, None], vector())
            first, second = mask(depth - 1), mask(rng.randrange(depth))
            return rng.choice([first & second, first | ~second, first.T, first.masked_fill(second, rng.random() < 0.5)])

        return mask(rng.randint(0, 2))

    return build


def test_a_formula_gives_the_elements_of_its_mask():
    known = 0
    for seed in range(40):
        build, x, index = _random_mask(seed), torch.zeros(4), [index_symbol(), index_symbol()]
        (result,) = trace(build, [x]).graph.output_node().all_input_nodes
        formula, mask = Formulas().element(result, index), build(x)
        for at in itertools.product(range(4), repeat=2):
            if (value := formula.subs(dict(zip(index, at, strict=True)))) in (sympy.true, sympy.false):
                assert bool(value) == mask[at], (seed, formula, at)
                known += 1
    assert known > 200


def test_the_report_counts_it_beside_the_shared_heads():
    compiled, fusion_pass = cpu.compiled(masked_attention(MASKS["tril"][0]), codegen=False)
    with_gradients(compiled)(*self_arguments())
    forward, backward = ([each.bytes for (each,) in savings.noted(graph).values()] for graph in fusion_pass.graphs)
    assert (len(forward), len(backward)) == (2, 2)
    assert 0 < forward[1] < backward[1]
