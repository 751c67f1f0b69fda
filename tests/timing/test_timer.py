"""The timer's decisions, on a simulated GPU whose true times are known."""

import itertools
import math
import random
from collections import Counter

import pytest

from labkit.timing.gpu.kernel_trace import Kernel, activity
from labkit.timing.probe import Activity, Reading
from labkit.timing.series import Series
from labkit.timing.stabilize import choose_filler, settle
from labkit.timing.timer import Settings, alternate, resolve_filler, round_order


class FakeGpu:
    """A function returns its true time at 2000 MHz."""

    clock_unit, clock_tolerance, asynchronous = "MHz", 0.03, True
    sees_all_streams, seen = True, Activity(kernels=2, kernel_s=3e-6)

    def __init__(self, mhz=lambda filler: 2000, launch_s=20e-6, waits=False, queue=math.inf):
        self.mhz, self.launch_s, self.waits, self.queue = mhz, launch_s, waits, queue
        self.time_s, self.throttles = 0.0, ()

    def now_s(self):
        return self.time_s

    def synchronize(self):
        pass

    def activity(self, fn, pace):
        return self.seen

    def reference_work(self):
        return 10e-6

    def throttle_reasons(self):
        return self.throttles

    def time_device(self, fn, pace):
        self.pace = pace
        lead_s = 0 if pace.filler == "none" else pace.lead_s
        launch_s, mhz = self.launch_s * pace.calls, self.mhz(pace.filler)
        late = self.waits or launch_s > lead_s or pace.calls > self.queue
        time_s = fn() * 2000 / mhz + late * self.launch_s
        self.time_s += lead_s + time_s * pace.calls
        return Reading(time_s, mhz, late, launch_s)

    def time_wall(self, fn, pace):
        mhz = self.mhz(pace.filler)
        time_s = fn() * 2000 / mhz + self.launch_s
        self.time_s += time_s + (0 if pace.filler == "none" else pace.lead_s)
        return Reading(time_s, mhz)


def timed(probe, *fns, wall=False, **options):
    settings = Settings(**options)
    series = [Series(fn, probe, wall=wall) for fn in fns]
    for one in series:
        one.warm(resolve_filler(probe, settings), settings.cache)
    timings = list(alternate(series, probe, settings).values())
    return timings[0] if len(fns) == 1 else timings


@pytest.mark.parametrize("launch_s", [5e-6, 3e-3])
def test_launch_cost_is_in_wall_time_only(launch_s):
    timing = timed(FakeGpu(launch_s=launch_s), lambda: 4e-6)
    assert timing.median == pytest.approx(4e-6) and timing.wall == pytest.approx(4e-6 + launch_s)
    assert timing.calls_per_sample > 1 and not timing.warnings
    assert (timing.metric, timing.kernels, timing.kernel_time) == ("device", 2, 3e-6)
    assert "3.00 µs in 2 kernels" in repr(timing)


def test_a_full_launch_queue_means_fewer_calls():
    timing = timed(FakeGpu(queue=5), lambda: 4e-6)
    assert (timing.calls_per_sample, timing.median) == (4, pytest.approx(4e-6))


def test_the_wall_metric_reports_wall_time():
    assert timed(FakeGpu(), lambda: 1e-3, wall=True).median == pytest.approx(1.02e-3)


@pytest.mark.parametrize(
    ("traits", "cause"),
    [
        ({"waits": True}, "waits for the GPU"),
        ({"launch_s": 0.05}, "most of its work on the host"),
        ({"seen": Activity(0, 0)}, "nothing on the GPU"),
        ({"seen": None}, "profiler could not"),
        ({"seen": Activity(1, 1e-4, on_other_gpu=True)}, "another GPU"),
        ({"seen": Activity(1, 1e-4, unjoined=True), "sees_all_streams": False}, "cannot time"),
    ],
)
def test_work_that_device_time_would_miss_gets_wall_time_and_says_so(traits, cause):
    vars(probe := FakeGpu()).update(traits)
    timing = timed(probe, lambda: 1e-4)
    assert timing.metric == "wall" and timing.median == pytest.approx(1e-4 + probe.launch_s)
    assert cause in timing.warnings[0] and "wall time" in repr(timing) and not any(timing.flags)


def test_variants_share_one_kind_of_time():
    probe = FakeGpu()
    probe.activity = lambda fn, pace: Activity(int(fn() > 0), fn())
    on_gpu, on_host = timed(probe, lambda: 1e-4, lambda: 0)
    assert on_gpu.metric == on_host.metric == "wall" and "another variant" in on_gpu.warnings[0]


@pytest.mark.parametrize(
    ("streams", "unjoined", "cache", "joins"),
    [(1, True, "warm", False), (2, True, "warm", True), (1, True, "cold", True),
     (2, False, "cold", False)],
)  # fmt: skip
def test_calls_that_could_overlap_are_joined(streams, unjoined, cache, joins):
    (probe := FakeGpu()).seen = Activity(1, 4e-6, streams, unjoined)
    assert timed(probe, lambda: 4e-6, cache=cache).metric == "device" and probe.pace.joins == joins


@pytest.mark.parametrize("kernel_s", [3e-6, 4.4e-6, 12e-6])
def test_the_closing_event_does_not_slow_short_kernels_on_a_side_stream(kernel_s):
    class SlowedWhileAnEventWaits(FakeGpu):
        seen = Activity(1, kernel_s, unjoined=True)

        def time_device(self, fn, pace):
            slowed_calls = max(0, pace.calls - pace.hold_s / kernel_s)
            span_s = max(pace.hold_s, pace.calls * kernel_s + slowed_calls * 1.4e-6)
            return super().time_device(lambda: span_s / pace.calls, pace)

    assert kernel_s <= timed(SlowedWhileAnEventWaits(), lambda: kernel_s).median < kernel_s * 1.03


def test_a_trace_is_split_into_calls_at_its_markers():
    def trace(*kernels):
        """Times are within a call, whose markers run from 0 to 1 and from 10 to 11."""
        call = [("mark", 0, 7, 0, 1), *kernels, ("mark", 0, 7, 10, 11)]
        return [Kernel("filler", 0, 7, -9, -1)] + [Kernel(*each) for each in call] * 2

    assert activity(trace(), 2) == Activity(0, 0, streams=0)
    assert activity(trace(("a", 0, 7, 2, 4), ("b", 0, 9, 3, 9)), 2) == Activity(2, 8e-9, 2)
    assert activity(trace(("late", 0, 9, 2, 12)), 2).unjoined
    assert activity(trace(("early", 0, 9, -5, -3)), 2).unjoined
    assert activity(trace(("abroad", 1, 7, 2, 4)), 2).on_other_gpu
    assert activity(trace()[:-1], 2) is None and activity([], 2) is None


def test_without_a_filler_launch_cost_is_declared():
    timing = timed(FakeGpu(), lambda: 4e-6, filler="none")
    assert timing.median == pytest.approx(24e-6) and "launch cost" in timing.warnings[0]


def test_a_short_cold_call_declares_its_event_pair():
    assert "event pair" in timed(FakeGpu(), lambda: 6e-6, cache="cold").warnings[0]
    assert not timed(FakeGpu(), lambda: 1e-4, cache="cold").warnings


def test_the_first_call_is_reported_apart():
    probe, calls = FakeGpu(), itertools.count()

    def compiles():
        probe.time_s += 7 * (next(calls) == 0)
        return 1e-3

    timing = timed(probe, compiles)
    assert timing.first_call == pytest.approx(7) and timing.max == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("clocks", "best"),
    [
        ({"none": 2000, "spin": 2000, "heavy": 1400}, "spin"),  # a large card at its power cap
        ({"none": 600, "spin": 900, "heavy": 2000}, "heavy"),  # an integrated GPU
        ({"none": 2000, "spin": 1990, "heavy": 2000}, "spin"),  # no real difference
    ],
)
def test_the_filler_is_chosen_by_its_effect(clocks, best):
    assert choose_filler(FakeGpu(clocks.get)) == best


def test_sampling_waits_for_a_climbing_clock():
    probe = FakeGpu(lambda filler: min(2000, 300 * 1.05 ** (probe.time_s / 0.01)))
    assert min(timed(probe, lambda: 1e-4, filler="spin").clocks) == 2000


def test_a_clock_that_never_settles_does_not_hang():
    clocks = itertools.cycle([1000, 2000])
    assert not settle(FakeGpu(lambda filler: next(clocks)), "spin")


def test_disturbed_samples_are_flagged_and_kept():
    rng = random.Random(0)
    probe = FakeGpu(lambda filler: 1500 if rng.random() < 0.1 else 2000)
    timing = timed(probe, lambda: 9e-4 if rng.random() < 0.1 else 1e-4, filler="spin")
    assert set(timing.flags) == {"", "clock", "outlier"}
    for time_s, mhz, flag in zip(timing.samples, timing.clocks, timing.flags, strict=True):
        assert flag == ("clock" if mhz == 1500 else "outlier" if time_s > 2e-4 else "")
    assert timing.median == pytest.approx(1e-4) and timing.max >= 9e-4


def test_sampling_stops_early_when_steady_and_at_the_limit_when_not():
    rng, calm, noisy = random.Random(0), FakeGpu(), FakeGpu()
    steady = timed(calm, lambda: 1e-4, max_time_s=5, filler="spin")
    unsteady = timed(noisy, lambda: rng.uniform(1e-5, 1e-3), max_time_s=5, filler="spin")
    assert calm.time_s < 1 and 5 < noisy.time_s < 5.5 and steady.n < unsteady.n


def test_a_slow_function_still_gets_an_interval():
    timing = timed(FakeGpu(), lambda: 30.0)
    assert timing.n == 3 and timing.interval == pytest.approx((30, 30))


def test_burst_and_sustained_regimes():
    rng = random.Random(0)

    def noisy():
        return rng.uniform(1e-3, 2e-3)

    assert timed(FakeGpu(), noisy, filler="spin").regime == "burst"
    assert timed(FakeGpu(), noisy, filler="heavy").regime == "sustained"
    assert timed(FakeGpu(), lambda: 0.2, filler="spin").regime == "sustained"


def test_alternation_spreads_drift_over_both_variants():
    probe = FakeGpu(lambda filler: 2000 - 100 * probe.time_s)
    first, second = timed(probe, lambda: 2e-3, lambda: 2e-3, filler="spin")
    assert first.max > 1.1 * first.min
    assert first.median == pytest.approx(second.median, rel=0.005)


def test_throttling_is_reported():
    probe = FakeGpu()
    probe.throttles = ("power cap",)
    assert "power cap" in timed(probe, lambda: 1e-3).warnings[0]


@pytest.mark.parametrize("count", range(1, 8))
def test_the_order_of_variants_is_balanced_over_rounds(count):
    orders = [round_order(range(count), index) for index in range(2 * count)]
    assert all(sorted(order) == list(range(count)) for order in orders)
    assert Counter(order[0] for order in orders) == dict.fromkeys(range(count), 2)
    neighbours = Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert neighbours == dict.fromkeys(itertools.permutations(range(count), 2), 2)
