"""Which GEMMs go into Inductor's C++ wrapper, and with which table. No C++ is compiled here."""

import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch._inductor import codecache
from torch.export import Dim
from torch.utils._sympy.functions import FloorDiv, Max, Min

import cutlass_backend
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.errors import OptionError
from cutlass_backend.inductor import graph_pass
from cutlass_backend.inductor.compat import real_tensors
from cutlass_backend.inductor.native import admission, polynomials, table
from cutlass_backend.inductor.native.signature import problems
from cutlass_backend.ir.problem import Sizes
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.runtime.cublaslt import Algorithm
from cutlass_backend.runtime.program import Choice
from tests.support import cpu, packages
from tests.support.packages import Generated, stop_compiling
from tests.support.packages.models import Layer

ROWS = ({0: Dim("rows")}, {})


def r(*shape):
    return torch.randn(shape).bfloat16()


def layer(x, w):
    return F.linear(x, w).relu()


def wrapper(function=layer, shapes=((40, 64), (32, 64)), dynamic=None, choose=packages.unbuilt, settings=None, **given):
    """The body of the package's entry point, and the reasons why GEMMs stayed with Inductor."""
    arguments = tuple(r(*shape) if isinstance(shape, tuple) else shape for shape in shapes)
    program = torch.export.export(packages.Function(function), arguments, dynamic_shapes=dynamic and (dynamic,))
    if settings is None:
        settings = cutlass_backend.aoti_configs(**{"min_gemm_size": 0} | given)
    with packages.tuner(choose), mock.patch.object(codecache.AotCodeCompiler, "compile", stop_compiling):
        try:
            torch._inductor.aot_compile(program.module(), arguments, options=settings)
        except Generated as generated:
            body = generated.args[0].split("::run_impl(")[1]
    return body, [entry.reason for entry in cutlass_backend.report(clear=True).entries if not entry.taken]


def calls(body):
    assert "proxy_executor_call_function" not in body
    return [line.split("(")[0].strip() for line in body.splitlines() if line.strip().startswith("cutlass_backend_")]


def test_identical_layers_share_one_function():
    body, reasons = wrapper(lambda x, w, v: layer(layer(x, w), v), [(40, 64), (64, 64), (64, 64)])
    assert (len(calls(body)), len(set(calls(body))), reasons) == (2, 1, [])


def test_a_package_fuses_what_torch_compile_does():
    """In an exported graph the weights are constants, and not inputs."""
    model, x, found = Layer(64).bfloat16(), r(3, 8, 64), []
    compiled, fusion_pass = cpu.compiled(model, codegen=False, contenders="lean inductor")
    torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        compiled(x)
    cutlass_backend.report(clear=True)

    def choose(workload, options):
        found.append(workload.fusion)
        return packages.unbuilt(workload, options)

    body, reasons = wrapper(model, [r(3, 8, 64)], ({0: Dim("batch")},), choose, contenders="lean inductor")
    assert (len(calls(body)), reasons) == (len(fusion_pass.fusions), [])
    assert set(found) >= set(fusion_pass.fusions)


@pytest.mark.parametrize(("dynamic", "is_reduced"), [(None, True), (ROWS, False)])
def test_a_package_fuses_a_reduction_only_with_static_rows(dynamic, is_reduced):
    found = []

    def choose(workload, options):
        found.extend(output.reduction for output in workload.fusion.outputs)
        return packages.unbuilt(workload, options)

    body, reasons = wrapper(lambda x, w: layer(x, w).sum(0), dynamic=dynamic, choose=choose, contenders="lean")
    assert (len(calls(body)), reasons, any(found)) == (1, [], is_reduced)


@pytest.mark.parametrize("every_mode", [False, True])
def test_packaging_works_after_enable(every_mode):
    cutlass_backend.enable(every_mode=every_mode, min_gemm_size=0)
    assert len(calls(wrapper(settings={})[0])) == every_mode
    assert len(calls(wrapper()[0])) == 1


def test_aoti_configs_takes_our_options_and_inductors():
    settings = cutlass_backend.aoti_configs(max_autotune=True, split_k=False, freezing=True)
    ours = settings.pop("post_grad_custom_post_pass").options
    assert settings.pop("joint_custom_pre_pass").options == ours
    assert (settings, ours.max_autotune, ours.split_k) == ({"max_autotune": True, "freezing": True}, True, False)
    with pytest.raises(OptionError, match="did you mean 'split_k'"):
        cutlass_backend.aoti_configs(splitk=False)


def test_only_contenders_that_can_be_packaged_compete():
    seen = []
    wrapper(choose=lambda workload, options: seen.append(options.contenders) or packages.unbuilt(workload, options))
    assert seen == [("lean", "sm80", "inductor")]


def test_the_baseline_is_compiled_for_python_in_the_middle_of_packaging(monkeypatch):
    """Under max-autotune, Inductor compiles even a GEMM alone, and needs no C++ for it."""
    results, keep_best = [], graph_pass.alternatives.keep_best

    def race(decided):
        with real_tensors():
            results.extend(plan.baseline(0)(Tensors(torch.device("cpu")))() for plan in decided)
        return keep_best(decided)

    monkeypatch.setattr(graph_pass.alternatives, "keep_best", race)
    body, _ = wrapper(F.linear, max_autotune=True)
    assert ([y.shape for (y,) in results], len(calls(body))) == ([(40, 32)], 1)


def lost_when_small(workload, options):
    choice = packages.unbuilt(workload, options)
    return choice if choice.sizes.m > 100 else Choice(choice.sizes)


def by_cublaslt(workload, options):
    return Choice(packages.unbuilt(workload, options).sizes, algorithm=mock.Mock(Algorithm))


def by_collective(workload, options):
    binary = packages.stored(packages.best_spec(workload, options, "collective"), options)
    return replace(packages.unbuilt(workload, options), binary=binary)


def barely_won(workload, options):
    return replace(packages.unbuilt(workload, options), sizes=Sizes(1, 16384, 32, 64), speedup=1.01)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (dict(dynamic=ROWS, choose=lost_when_small, tune_sizes=[8, 512]), "Inductor is faster at 8x32x64"),
        (dict(dynamic=ROWS, choose=barely_won), "may be slower than Inductor at the example's size, 40x32x64"),
        (dict(choose=by_cublaslt), "its winner, cublaslt, needs a library"),
        (dict(choose=by_collective), "its winner, cutlass_backend_collective"),
        (dict(dynamic=({1: Dim("k")}, {1: Dim("k")})), "needs alignment"),
        (dict(dynamic=({}, {0: Dim("n")})), "needs alignment"),
    ],
    ids=["lost", "example", "cublaslt", "collective", "dynamic K", "dynamic N"],
)
def test_what_cannot_be_packaged_stays_with_inductor_and_says_why(given, reason):
    body, (found,) = wrapper(**given)
    assert (calls(body), "mm_out(" in body) == ([], True)
    assert "cannot go into an AOTInductor package" in found and reason in found


def test_a_dynamic_size_that_is_always_aligned_is_packaged():
    k = 8 * Dim("eighths")
    body, reasons = wrapper(dynamic=({1: k}, {1: k}))
    assert (len(calls(body)), reasons) == (1, [])


def test_the_table_agrees_with_the_program(monkeypatch):
    def split_when_small(workload, options):
        small = workload.layouts[0].shape[0] < 100
        choice = packages.unbuilt(workload, replace(options, allow_kernels="splitk" if small else None))
        return replace(choice, order=TileOrder(splits=2) if small else TileOrder(4, True))

    spy = mock.Mock(wraps=table.tabulate)
    monkeypatch.setattr(admission, "tabulate", spy)
    wrapper(shapes=[(40, 4096), (32, 4096)], dynamic=ROWS, choose=split_when_small, tune_sizes=[24, 3000])
    program, signature, device = spy.call_args.args
    rows, (problem,) = table.tabulate(program, signature, device).rows, problems(signature)
    assert (len(rows) >= 2, rows[-1].up_to) == (True, math.inf)
    for m in (1, 24, 3000, *(2**power for power in range(1, 24))):
        sizes = Sizes(1, m, 32, 4096)
        row, choice = next(row for row in rows if sizes.volume <= row.up_to), program.choose(problem, sizes, device)
        assert (row.binary, row.order) == (choice.binary, choice.order)


@pytest.mark.parametrize(("choose", "is_native"), [(packages.unbuilt, True), (barely_won, False)])
def test_cpp_wrapper_calls_cpp_unless_a_size_could_go_to_cublas(choose, is_native, monkeypatch):
    def stop(*_, main_code, **__):
        raise Generated(main_code)

    monkeypatch.setattr(codecache.CppWrapperCodeCache, "load_pybinding", stop)
    x, options = r(40, 64), {"min_gemm_size": 0, "cpp_wrapper": True, "fx_graph_cache": False}
    torch._dynamo.mark_dynamic(x, 0)
    with packages.tuner(choose), pytest.raises(Generated) as generated:
        torch.compile(layer, backend="cutlass", options=options)(x, r(32, 64))
    code = generated.value.args[0]
    assert ("invocation.launch(" in code, "cutlass_backend.gemm" in code or "cutlass_backend::gemm" in code) == (
        is_native,
        not is_native,
    )


def test_only_bounds_that_never_bind_are_dropped():
    s, t = sympy.symbols("s t", integer=True, nonnegative=True)
    assert polynomials.without_bounds(Min(64, 64 * s) * Max(1, s * t)) == 64 * s * t
    assert polynomials.without_bounds(Min(128, s) + Max(s, t)) == Min(128, s) + Max(s, t)


def test_cpp_computes_a_polynomial_whose_variables_are_its_other_terms():
    s, t = sympy.symbols("s t", integer=True, positive=True)
    size, variables = 3 * s**2 * t - 8 * FloorDiv(s + 7, 8) + 5, {}
    text = polynomials.cpp(polynomials.polynomial(size, variables))
    assert (set(variables), set(text) <= set("v0123456789 +-*()")) == ({s, t, FloorDiv(s + 7, 8)}, True)
    for _ in range(5):
        point = {s: sympy.Integer(random.randrange(1, 99)), t: sympy.Integer(random.randrange(1, 99))}
        values = {str(name): int(meaning.xreplace(point)) for meaning, name in variables.items()}
        assert eval(text, values) == size.xreplace(point)


def test_the_grid_finds_a_size_that_is_aligned_at_two_points_in_a_row():
    (v,) = sympy.symbols("v0,")
    size = v**2 - v
    assert [polynomials.value_at(size, point) % 16 for point in polynomials.grid({v: 16}, [size])] == [0, 0, 2]
