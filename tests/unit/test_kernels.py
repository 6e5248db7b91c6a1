"""Problems, plans, ranking, and the choice of a kernel at run time."""

from dataclasses import replace

import pytest
import torch

from cutlass_backend import config, kernels, serial
from cutlass_backend.autotune.measure import check
from cutlass_backend.autotune.measure.screening import check_orders
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.codegen.render import flatten, render
from cutlass_backend.errors import FormatError, LaunchError, UnsupportedError
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import Fusion, Layout
from cutlass_backend.ir.operands import Arguments
from cutlass_backend.ir.problem import Sizes, classify, covers, geometry_of, named_views
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import lean
from cutlass_backend.kernels.spec import STREAM_K, Binary, Device, KernelSpec, Schedule, TileOrder, Tiling
from cutlass_backend.runtime.dispatch import FusedGemm
from cutlass_backend.runtime.program import Choice, Program, decode
from tests.support import routed, sweep, table
from tests.support.tuning import workload

H100 = Device("H100", 90, 132)


def problem_of(each):
    return classify(each.fusion, geometry_of(each))


def shortlist(each, family="lean", device=H100, **options):
    return kernels.candidates(family, problem_of(each), geometry_of(each).sizes, device, config.current(**options))


@pytest.mark.parametrize(("name", "dtype"), table.ROWS, ids=lambda value: getattr(value, "value", value))
def test_the_interpreter_gives_each_row_eagers_meaning(name, dtype):
    operands = table.operands(name, dtype, "cpu")
    fusion = table.fusion(name, dtype, operands)
    (got,) = interpreter.finish(fusion, [torch.zeros(operands[0].shape)], Arguments((), tuple(operands)))
    wide = [x.float() if x.is_floating_point() and name not in ("nextafter", "div_trunc") else x for x in operands]
    expected = table.eager(name, wide).to(fusion.outputs[0].dtype.native)
    torch.testing.assert_close(got.to(expected.dtype), expected, equal_nan=True)


@pytest.mark.parametrize("seed", range(42))
def test_views_address_the_elements_that_the_interpreter_reads(seed):
    trial = sweep.trial("lean", seed, 3)
    each = min((run for run, _ in trial.runs), key=lambda run: geometry_of(run).sizes.volume)
    geometry, arguments = geometry_of(each), Tensors(torch.device("cpu")).arguments(each)
    views = named_views(each.fusion, geometry).inputs
    for read, view, tensor in zip(each.fusion.inputs, views, each.fusion.arguments(arguments).inputs, strict=True):
        view = view.transposed if geometry.transposed else view
        shape = (geometry.sizes.batch, view.rows, view.columns)
        if not read.by_value:
            offsets = torch.zeros((), dtype=torch.int64)
            for axis, extent in zip(view[:3], shape, strict=True):
                i, period = torch.arange(extent), axis.period or extent
                offsets = offsets[..., None] + i % period * axis.stride + i // period * axis.outer_stride
            tensor = check.bits(tensor)
            flat = tensor.as_strided((int(offsets.max()) + 1,), (1,))
            assert torch.equal(flat[offsets], interpreter.spread(read, tensor, shape, tensor.device).expand(shape))
    assert serial.loads(KernelSpec, serial.dumps(trial.spec)) == trial.spec
    assert "#include <cutlass_backend" not in flatten(render(trial.spec))


def test_the_sweep_reaches_every_schedule_500_times():
    tilings = [sweep.trial(*arguments).spec.tiling for arguments in sweep.LEAN]
    assert len({(t.schedule, t.tile_m, t.cluster_m, t.cluster_n) for t in tilings}) == 20
    assert len({(t.schedule, t.tile_m) for t in tilings if t.splits_k}) == 8
    assert sum(launches for _, _, launches in sweep.LEAN) >= 500


def test_the_check_finds_one_wrong_row():
    each = workload(64, 64, 32)
    a, b, out = Tensors(torch.device("cpu")).arguments(each)
    out.copy_((a @ b).relu())
    assert check.mismatch(each.fusion, [a, b, out]) is None
    check.poison([out[5]])
    assert "64 of 4096" in check.mismatch(each.fusion, [a, b, out])


@pytest.mark.parametrize(("k", "is_fast", "passes"), [(16384, True, True), (16384, False, False), (1024, True, False)])
def test_the_check_allows_for_fast_accumulation_over_a_long_k(k, is_fast, passes):
    each = workload(32, 32, k, op=None)
    fusion = replace(each.fusion, product=Product(DType.E4M3, DType.E4M3, fast_accumulation=is_fast))
    a, b, out = Tensors(torch.device("cpu")).arguments(replace(each, fusion=fusion))
    out.copy_(a.float() @ b.float() * 0.96)
    assert (check.mismatch(fusion, [a, b, out]) is None) == passes


def test_a_stored_tile_that_is_too_large_for_narrow_weights_is_refused():
    spec = replace(sweep.trial("lean", sweep.CO_RESIDENT + 3, 1).spec, tiling=Tiling(Schedule.COOPERATIVE, 128, 256))
    with pytest.raises(UnsupportedError, match="no room for 3 stages"):
        render(spec)


def test_a_stride_that_a_gathering_kernel_cannot_hold_is_refused():
    each, _ = routed.trial(5, 1).runs[0]
    a, *others = each.layouts
    with pytest.raises(UnsupportedError, match=r"2\^30 for a stride"):
        geometry_of(replace(each, layouts=(replace(a, strides=(2**30, 1)), *others)))


@pytest.mark.parametrize(
    ("order", "error", "failure"),
    [
        (TileOrder(4), 0, None),
        (TileOrder(4), 2**-7, "other bits"),
        (TileOrder(splits=2), 2**-7, None),
        (TileOrder(splits=STREAM_K), 2**-7, None),
        (TileOrder(splits=2), 1, "differ from the reference"),
    ],
)
def test_only_an_order_that_divides_k_may_round_differently(order, error, failure):
    each = workload(64, 64, 32)
    a, b, out = Tensors(torch.device("cpu")).arguments(each)
    right = (a @ b).relu()
    runs = {order: lambda: out.copy_(right * (1 + error)), TileOrder(): lambda: out.copy_(right)}
    found = check_orders(each.fusion, [a, b, out], runs, [])
    assert failure in found if failure else found is None


def test_sizes_are_no_part_of_a_kernel():
    assert problem_of(workload(512, 512, 256)) == problem_of(workload(77, 4096, 64))
    assert not covers(problem_of(workload(512, 512, 256)), problem_of(workload(512, 513, 256)))


def test_an_operand_that_tma_cannot_read_is_refused():
    each = replace(workload(), layouts=(Layout((8, 65), (65, 1)), Layout((65, 8), (8, 1))))
    with pytest.raises(UnsupportedError, match="pitch of an operand"):
        shortlist(each)


def test_inputs_load_directly_when_shared_memory_runs_short():
    problem = problem_of(workload())
    full = replace(problem.outputs[0], dtype=DType.F32)
    chosen = lean.FAMILY.configure(replace(problem, inputs=(full,) * 16), Tiling(Schedule.PING_PONG, 128, 192), 90)
    assert chosen.stages >= 3
    assert (chosen.tma_inputs[0], chosen.tma_inputs[-1], chosen.tma_outputs) == (True, False, (True,))


def test_a_narrowed_shortlist_is_not_filled_with_twins():
    specs = shortlist(workload(), allow_kernels="_(64|128)x128_1x1_pingpong")
    assert {spec.tiling.tile_m for spec in specs[:2]} == {64, 128}


def test_ranking_fills_the_card():
    best = shortlist(workload(1000, 7168, 2048))[0].tiling
    tiles = -(-1000 // best.tile_m) * -(-7168 // best.tile_n)
    assert tiles / (-(-tiles // 132) * 132) > 0.9
    assert shortlist(workload(16384, 3072, 768))[0].tiling.ping_pong


def test_patterns_and_architecture_filter_kernels():
    names = [
        spec.name for spec in shortlist(workload(), allow_kernels="128x128", deny_kernels="cooperative|1x2|splitk")
    ]
    assert sorted(name.split("_")[6] for name in names) == ["1x1", "2x1"]
    with pytest.raises(UnsupportedError, match="sm_80"):
        shortlist(workload(), device=Device("A100", 80, 108))


def test_a_call_gets_the_nearest_winner_or_cublas():
    each = workload()
    problem = problem_of(each)
    small, large = (
        Binary(KernelSpec("lean", problem, Tiling(Schedule.PING_PONG, m, 128), True), "", "") for m in (64, 128)
    )
    sizes = [Sizes(1, m, 4096, 1024) for m in (16, 512, 8192)]
    choices = (Choice(sizes[0]), Choice(sizes[1], small, speedup=1.2), Choice(sizes[2], large, speedup=1.4))
    program = decode(Program(each.fusion, choices, None, config.current()).encode())

    def chosen(m, k=1024):
        choice = program.choose(problem, Sizes(1, m, 4096, k), H100)
        return choice and choice.binary

    assert [chosen(m) for m in (1, 16, 130, 500, 6000, 10**6)] == [None, None, None, small, large, large]
    assert chosen(8192, k=16384) is None
    with pytest.raises(FormatError, match="another version"):
        decode("v0.AAAA")


def test_with_no_fast_fallback_every_call_gets_the_kernel_that_suits_it(monkeypatch):
    monkeypatch.setattr(Fusion, "has_fast_fallback", False)
    each = workload()
    problem = problem_of(each)
    small, large = (
        Binary(KernelSpec("lean", problem, Tiling(Schedule.PING_PONG, 64, n), True), "", "") for n in (32, 256)
    )
    choices = (Choice(Sizes(1, 16, 4096, 1024), small, speedup=0.9), Choice(Sizes(1, 16384, 4096, 1024), large))
    program = Program(each.fusion, choices, None, config.current())
    chosen = [program.choose(problem, Sizes(1, m, 4096, 1024), H100).binary for m in (1, 16, 500, 16384, 10**6)]
    assert chosen == [small, small, large, large, large]


def test_a_call_with_the_wrong_tensors_is_refused():
    each = workload(16, 16, 16)
    a, b, out = Tensors(torch.device("cpu")).arguments(each)
    gemm = FusedGemm(Program(each.fusion, (), None, config.current(check_arguments=True)))
    gemm(a, b, out)
    assert torch.equal(out, (a @ b).relu())
    for arguments, message in (
        ((a, b.half(), out), "argument 1"),
        ((a, b[:8], out), "multiply"),
        ((a, b, out[:8]), "shape"),
    ):
        with pytest.raises(LaunchError, match=message):
            gemm(*arguments)
