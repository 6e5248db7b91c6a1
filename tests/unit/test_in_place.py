"""`grad += a @ b` is one launch that writes `grad`, unless something could see that it changes early."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from tests.support import cpu
from tests.support.cases import r
from tests.support.in_place import CASES, K, N, arguments, assert_same_effect


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_it_is_one_launch_with_no_copy(name, dtype):
    compiled, fusion_pass = cpu.compiled(CASES[name], codegen=False)
    assert_same_effect(CASES[name], compiled, arguments(dtype))
    assert ([fusion.outputs[0].in_place for fusion in fusion_pass.fusions], fusion_pass.leftovers) == ([True], [])


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductors_code_allocates_nothing(dynamic):
    def function(total, x, w):
        total += x @ w
        return total

    compiled, fusion_pass = cpu.compiled(function, dynamic=dynamic)
    _, (code,) = run_and_get_code(assert_same_effect, function, compiled, (r(3, 40, N).float(), r(3, 40, K), r(K, N)))
    rows = 40 + 8 * dynamic
    assert_same_effect(function, compiled, (r(3, rows, N).float(), r(3, rows, K), r(K, N)))
    assert (len(fusion_pass.graphs), "= empty_strided_cpu(" in code, "cpp_fused" in code) == (1, False, False)


def _read_before(total, a, b):
    old = total.sum(0)
    total += a @ b
    return old


def _read_after(total, a, b):
    total += a @ b
    return total.sum(0)


def _shared_producer(total, a, b):
    half = total * 0.5
    total.copy_(half + a @ b)
    return half


def _returned_too(total, a, b):
    total.copy_(result := total + a @ b)
    return result


NEAR_MISSES = {
    "read before": _read_before,
    "read after": _read_after,
    "a producer with another user": _shared_producer,
    "returned too": _returned_too,
    "an operand": lambda total, a, b: total.add_(total @ b[:N]),
    "read transposed": lambda total, a, b: total.copy_(a @ b + total.T),
    "read by its first row": lambda total, a, b: total.copy_(a @ b + total[0]),
    "part of it": lambda total, a, b: total[:32].add_(a[:32] @ b),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_to_inductor(name):
    compiled, fusion_pass = cpu.compiled(NEAR_MISSES[name], codegen=False)
    assert_same_effect(NEAR_MISSES[name], compiled, arguments(torch.bfloat16))
    assert [output.in_place for fusion in fusion_pass.fusions for output in fusion.outputs].count(False) > 0
    assert "copy_" in fusion_pass.leftovers
