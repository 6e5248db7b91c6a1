"""The final race, and what the tuner knows about the power limit."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from cutlass_backend import kernels
from cutlass_backend.autotune import final
from cutlass_backend.autotune.ahead import device_for
from cutlass_backend.autotune.measure import race as timing
from cutlass_backend.autotune.measure.rotation import Rotation
from cutlass_backend.autotune.task import Trial
from cutlass_backend.ir.problem import Sizes, classify, geometry_of
from cutlass_backend.kernels.spec import Schedule, TileOrder, Tiling
from tests.support import samples
from tests.support.tuning import FakeRace, workload

GPU = SimpleNamespace(race=lambda factories, _: contextlib.nullcontext(FakeRace([each(None) for each in factories])))
LEAN, H200 = kernels.FAMILIES["lean"], device_for(90)


def finalist(name, times, slowdown=1, overhead=0):
    return final.Finalist(lambda _: times, Trial(name, "", Sizes(1, 1, 1, 1)), overhead, 0, "lean", slowdown)


def race(*ours, inductor):
    """Our winner, and the times that decided."""
    outcome = final.run(ours, finalist("inductor", inductor), GPU)
    deciding = {trial.contender: trial.microseconds for trial in outcome.trials if trial.final}
    return outcome.ranking[0].trial.contender, deciding


def test_times_under_load_decide_and_are_reported():
    outcome = race(finalist("a", (357, 400), overhead=5), finalist("b", (380, 1)), inductor=(400, 430))
    assert outcome == ("a", {"a": 405, "inductor": 430})


def test_of_near_twins_the_more_frugal_goes_on():
    twins = finalist("1x1", (355, 414), slowdown=1.15), finalist("2x1", (357, 399), slowdown=1.12)
    assert race(*twins, inductor=(400, 430)) == ("2x1", {"2x1": 399, "inductor": 430})


@pytest.mark.parametrize(("loaded", "winner"), [(375, "large"), (395, "small")])
def test_a_slower_kernel_that_draws_less_gets_its_chance(loaded, winner):
    ours = finalist("small", (350, 400), slowdown=1.15), finalist("large", (370, loaded), slowdown=1.10)
    assert race(*ours, inductor=(400, 430)) == (winner, {"small": 400, "large": loaded, "inductor": 430})


@pytest.mark.parametrize(("ours", "inductor"), [((420, 1), (400, 430)), ((20, 1), 30), (20, (30, 1))])
def test_bursts_decide_a_clear_loss_and_calls_that_the_host_cannot_sustain(ours, inductor):
    in_bursts = FakeRace([ours, inductor]).in_bursts(1, 1)
    assert list(race(finalist("a", ours), inductor=inductor)[1].values()) == in_bursts


class Card:
    """A simulated GPU. Its clock takes 50 ms to settle at what the running kernel's power allows."""

    def __init__(self, monkeypatch):
        self.now, self._running, self._since = 0, None, 0
        monkeypatch.setattr(timing, "spin", lambda cycles: None)
        monkeypatch.setattr(timing, "_mark", self._mark)

    def _mark(self):
        at = self.now
        return SimpleNamespace(at=at, synchronize=lambda: None, elapsed_time=lambda end: (end.at - at) / 1000)

    def kernel(self, in_bursts, under_load):
        def run():
            if self._running is not run:
                self._running, self._since = run, self.now
            self.now += under_load if self.now - self._since > 50_000 else in_bursts

        return run


@pytest.mark.parametrize(
    ("theirs", "turns"), [((400, 430), 2), ((370, 412), 4), ((370, 340), 2), ((400, 402), 4), ((360, 390), 2)], ids=str
)
def test_a_race_waits_for_the_clock_and_stops_when_the_order_is_clear(theirs, turns, monkeypatch):
    card = Card(monkeypatch)
    monkeypatch.setattr(timing.Race, "can_sustain", lambda self, index: True)
    gpu = SimpleNamespace(race=lambda factories, _: contextlib.nullcontext(timing.Race([f(None) for f in factories])))
    ours, rival = finalist("a", card.kernel(360, 400)), finalist("inductor", card.kernel(*theirs))
    outcome = final.run([ours], rival, gpu)
    assert [trial.microseconds for trial in outcome.trials] == [360, theirs[0], 400, theirs[1]]
    assert card.now // 100_000 == turns


@pytest.mark.parametrize(("microseconds", "calls"), [(400, 5), (5000, 2)])
def test_screening_times_a_long_call_only_once(microseconds, calls, monkeypatch):
    card = Card(monkeypatch)
    assert timing.Race([card.kernel(microseconds, microseconds)]).in_bursts(3, 400) == [pytest.approx(microseconds)]
    assert card.now // microseconds == calls


def test_a_lead_that_only_a_stalled_host_explains_is_not_believed():
    assert race(finalist("a", (24.5, 27)), inductor=(25.4, 36)) == ("a", {"a": 24.5, "inductor": 25.4})


def test_nor_is_the_loss_of_a_large_lead():
    assert race(finalist("a", (300, 423)), inductor=(412, 412)) == ("a", {"a": 300, "inductor": 412})


def problem_and_sizes(m, n, k):
    each = workload(m, n, k, op=None)
    return classify(each.fusion, geometry := geometry_of(each)), geometry.sizes


def slowdown(mnk, tile_n=192, cluster_m=2, swizzle=8):
    tiling = Tiling(Schedule.PING_PONG, 128, tile_n, cluster_m)
    return LEAN.slowdown(*problem_and_sizes(*mnk), tiling, TileOrder(swizzle, along_n=True), H200)


@pytest.mark.parametrize("wasteful", [{"cluster_m": 1}, {"tile_n": 128}, {"swizzle": 1}])
def test_moving_more_data_costs_only_a_large_gemm(wasteful):
    assert 1.02 < slowdown((8192, 32768, 2048), **wasteful) / slowdown((8192, 32768, 2048)) < 1.15
    assert slowdown((16, 32768, 8192), **wasteful) == slowdown((512, 512, 512), **wasteful) == 1


def test_the_shortlist_has_the_kernel_that_wins_under_load_and_no_wasteful_order():
    shortlist = samples.specs("lean", workload(8192, 8192, 2048, op=None))[: LEAN.shortlist.default]
    assert any("128x192_2x1_pingpong" in spec.name for spec in shortlist)
    orders = LEAN.tile_orders(*problem_and_sizes(8192, 128256, 2048), shortlist[0].tiling, H200)
    assert min(order.swizzle for order in orders) >= 4


@pytest.mark.parametrize("mnk", itertools.product((1, 600, 20000), (8, 520, 130000), (64, 100000)))
def test_every_tiling_has_an_order_to_try(mnk):
    problem, sizes = problem_and_sizes(*mnk)
    assert all(LEAN.tile_orders(problem, sizes, tiling, H200) for tiling in LEAN.tilings(problem, 90))


@pytest.mark.parametrize(
    ("m", "l2", "copies"), [(512, 2**20, [1, 8, 1]), (8, 2**17, [2, 2, 2]), (512, 2**17, [1, 1, 1])]
)
def test_weights_rotate_if_l2_could_hold_them(m, l2, copies, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=l2))
    each = workload(m, 512, 256)
    (run,) = Rotation(torch.device("cpu")).runs([lambda tensors: tensors.arguments(each).copy])
    calls = [run() for _ in range(20)]
    assert [len({tensor.data_ptr() for tensor in uses}) for uses in zip(*calls, strict=True)] == copies
