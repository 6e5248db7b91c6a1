import pytest
import torch

import cutlass_backend
from tests.support.cases import CASES
from tests.support.numerics import assert_ours, assert_right, clone, kernels_run_by

REWRITTEN_FIRST = [case for case in CASES if case.name in ("single_row", "summed_products", "odd_vocabulary")]
UNALIGNED = ("odd_rows_padded", "slice_inside_graph", "odd_vocabulary")  # sm80 must take them


def run_case(case, family, **options):
    options = {
        "min_gemm_size": 0,
        "contenders": [family],
        "max_candidates": 3 if family == "lean" else 1,
    } | options
    compiled = torch.compile(case.fn, backend="cutlass", dynamic=case.dynamic, options=options)
    for index, arguments in enumerate(case.calls()):
        again = clone(arguments)
        assert_right(case.fn, compiled, arguments)
        if index == 0 and (case.ours or (family == "sm80" and case.name in UNALIGNED)):
            assert_ours(kernels_run_by(compiled, *again), family, alone=case.fused)
    assert not [trial for entry in cutlass_backend.report() for trial in entry.trials if trial.failure]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("family", ["lean", "collective", "sm80"])
def test_case(case, family):
    run_case(case, family)


@pytest.mark.parametrize("case", REWRITTEN_FIRST, ids=lambda case: case.name)
def test_case_under_max_autotune(case):
    run_case(case, "lean", max_autotune=True, max_autotune_gemm_backends="ATEN")
