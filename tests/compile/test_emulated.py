"""`lean` kernels on the CPU emulator: right ones agree with float64, and planted faults are caught."""

import math

import pytest
import torch

from cutlass_backend.autotune.measure.check import bits
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.ir import interpreter
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.epilogue import Builder
from cutlass_backend.ir.fusion import Fusion, Input, Layout, Output, Workload
from cutlass_backend.ir.problem import classify, geometry_of, measure
from cutlass_backend.ir.product import Product
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.lean import waiting_blocks
from cutlass_backend.kernels.spec import KernelSpec, Schedule, TileOrder, Tiling
from tests import emulator
from tests.emulator.source import translate
from tests.gpu.test_sweep import assert_agrees
from tests.support import launches, sweep
from tests.support.cases import r


def check(spec, workload, order, **options):
    fusion, arguments = workload.fusion, Tensors(torch.device("cpu")).arguments(workload)
    outputs = arguments[-len(fusion.outputs) :]
    for output in outputs:
        bits(output).fill_(-1)
    emulator.run(spec, workload, order, arguments, **options)
    for output, exact in zip(outputs, launches.expected(fusion, arguments), strict=True):
        assert_agrees(output, exact, fusion.product)


def biased(m=136, n=128, k=200):
    """The spec, workload and order of `a @ b + bias`."""
    builder = Builder()
    value = builder.apply("add", builder.accumulator(DType.F32), builder.input(0, DType.F32))
    epilogue = builder.finish([builder.for_output(value, DType.BF16)])
    bias = Input(DType.F32, sweep.INPUTS["row"][0])
    fusion = Fusion(Product(DType.BF16, DType.BF16), (bias,), (Output(DType.BF16),), epilogue)
    workload = Workload(fusion, (Layout((m, k), (k, 1)), Layout((k, n), (1, k)), Layout((n,), (1,))))
    problem = FAMILIES["lean"].accept(classify(fusion, geometry_of(workload)), 90)
    return KernelSpec("lean", problem, Tiling(Schedule.PING_PONG, 64, 32, 2, 1), fast_math=True), workload, TileOrder()


def elements(run):
    return sum(math.prod(layout.shape) for layout in (*run[0].layouts, *run[0].output_layouts))


@pytest.mark.parametrize("seed", [3, 12, 17, 18, sweep.JOINING_ROWS, sweep.CO_RESIDENT, sweep.SLICED, sweep.SLICED + 1])
def test_kernel_agrees_with_float64(seed):
    trial = sweep.trial("lean", seed, 5)
    for index, (workload, order) in enumerate(sorted(trial.runs, key=elements)[:2]):
        check(trial.spec, workload, order, sm_count=4 + 2 * index, seed=index)


@pytest.mark.parametrize("name", launches.FUNCTIONS)
def test_the_kernel_for_a_function_agrees_with_float64(name):
    trial = launches.trial(name)
    check(trial.spec, *trial.runs[0], sm_count=max(4, waiting_blocks(trial.spec.problem, trial.spec.tiling)))


def test_whole_rows_are_refused_where_their_tiles_could_not_run_at_once():
    trial = launches.trial("layer norm")
    with pytest.raises(emulator.EmulationError, match="too few SMs"):
        check(trial.spec, *trial.runs[0], sm_count=waiting_blocks(trial.spec.problem, trial.spec.tiling) - 1)


@pytest.mark.parametrize("seed", range(2))
def test_an_output_may_be_the_input_that_it_adds_to(seed):
    trial = launches.trial_of(lambda total, a, b: total + a @ b, (r(200, 136).float(), r(200, 200), r(200, 136)), seed)
    ((workload, order),) = trial.runs
    a, b, total, _ = Tensors(torch.device("cpu")).arguments(workload)
    (exact,) = interpreter.run(workload.fusion, [a, b, total], torch.float64)
    emulator.run(trial.spec, workload, order, [a, b, total, total], seed=seed)
    assert_agrees(total, exact, workload.fusion.product)


def test_a_cache_keeps_its_other_positions_and_refuses_one_past_its_end():
    trial = launches.trial("cache in any order")
    ((workload, order),) = trial.runs
    *given, at, _ = Tensors(torch.device("cpu")).arguments(workload)
    kept = r(7, 2, 10, 80).transpose(1, 2)
    expected, longer = kept.double(), Layout(tuple(kept.shape), kept.stride())
    geometry = measure(workload.fusion, [*workload.layouts, longer])
    (expected[:, at.mul_(4)],) = interpreter.run(workload.fusion, [*given, at], torch.float64)
    emulator.run(trial.spec, workload, order, [*given, at, kept], geometry=geometry)
    assert_agrees(kept, expected, workload.fusion.product)
    with pytest.raises(emulator.EmulationError, match="the kernel traps"):
        emulator.run(trial.spec, workload, order, [*given, at + 2, kept], geometry=geometry)


def test_the_kernel_that_faults_are_planted_in_is_right():
    check(*biased())


@pytest.mark.parametrize(
    "edit",
    [("^ twist * 16);", "^ twist / 2 * 16);"), ("cute::tma_store_wait<0>();\n    } else", "} else")],
    ids=["wrong swizzle", "missing wait"],
)
def test_a_fault_shows_in_the_output(edit):
    with pytest.raises(AssertionError, match="not close"):
        check(*biased(n=512, k=64), edit=edit)


def test_a_deadlock_names_the_barrier_and_the_line():
    with pytest.raises(emulator.EmulationError, match=r"(?s)deadlock.*lacks 1 of 2 arrivals.*pipeline_\.wait\(at_\)"):
        check(*biased(), edit=("full[stage].init(1 +", "full[stage].init(2 +"))


@pytest.mark.parametrize(("short", "access"), [(0, "a TMA load"), (2, "a load"), (3, "a TMA store")])
def test_an_access_past_the_end_of_a_tensor_is_caught(short, access):
    spec, workload, order = biased()
    arguments = Tensors(torch.device("cpu")).arguments(workload)
    arguments[short] = arguments[short][:-1]
    with pytest.raises(emulator.EmulationError, match=f"{access} of .* outside .* of argument {short},"):
        emulator.run(spec, workload, order, arguments)


def test_the_driver_refuses_a_misaligned_tensor_map():
    spec, workload, order = biased()
    a, *others = Tensors(torch.device("cpu")).arguments(workload)
    with pytest.raises(emulator.EmulationError, match=r"cuTensorMapEncodeTiled needs .*base"):
        emulator.run(spec, workload, order, [a.new_empty(a.numel() + 1)[1:].view_as(a), *others])


# In place of the GEMM, one warp stages the bias in reverse, adds its first element, and writes running sums.
STAGES_THE_BIAS = """
if (blockIdx.x || threadIdx.x >= 32) return;
extern __shared__ char shared[];
const int lane = threadIdx.x;
auto* staged = reinterpret_cast<cute::uint128_t*>(shared);
auto* landed = reinterpret_cast<lean::EmptyBarrier*>(staged + 32);
auto* bias = static_cast<cute::uint128_t*>(arguments.slots[2].bound.datum.pointer);
if (lane == 0) landed->init(32);
__syncwarp();
cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(bias[lane], staged[31 - lane], lane < 30);
cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(landed));
landed->wait(0);
float sum = reinterpret_cast<float&>(staged[lane]);
cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(bias[0], staged[64 + lane], true);
cute::cp_async_fence();
cute::cp_async_wait<0>();
sum += reinterpret_cast<float&>(staged[64 + lane]);
for (int distance = 1; distance < 32; distance *= 2) {
  const float below = __shfl_up_sync(~0u, sum, distance);
  if (lane >= distance) sum += below;
}
static_cast<float*>(arguments.slots[3].bound.datum.pointer)[lane] = sum;
"""


def test_cp_async_copies_fills_with_zeros_and_signals():
    spec, workload, order = biased(n=121)  # TMA cannot write such rows, so the output's slot holds its address
    a, b, _, output = Tensors(torch.device("cpu")).arguments(workload)
    bias = torch.arange(1.0, 121)
    emulator.run(spec, workload, order, [a, b, bias, output], edit=("Kernel::run(arguments);", STAGES_THE_BIAS))
    staged = torch.cat([bias[::4], torch.zeros(2)]).flip(0)
    assert torch.equal(output.flatten()[:64].view(torch.float32), (staged + bias[0]).cumsum(0))


def test_unknown_ptx_is_refused():
    with pytest.raises(emulator.EmulationError, match="does not know the PTX `trap;`"):
        translate('asm volatile("trap;");')
