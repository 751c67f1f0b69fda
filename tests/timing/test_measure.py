"""`measure` on real devices. Times are checked against waits of known length, never for speed."""

import statistics
import time

import pytest
import torch

import labkit


@pytest.mark.parametrize("filler", ["auto", "none", "spin", "heavy"])
def test_on_the_cpu(filler):
    state = torch.get_rng_state()
    timing = labkit.measure(lambda: time.sleep(0.002), "cpu", filler=filler, max_time_s=0.05)
    assert 0.002 <= timing.min <= timing.median == timing.wall <= timing.max
    assert timing.interval[0] <= timing.median <= timing.interval[1]
    assert timing.std == statistics.stdev(timing.samples)
    assert timing.n == len(timing.clocks) == len(timing.flags) and min(timing.clocks) > 0
    assert filler in ("auto", timing.filler) and "warm cache" in repr(timing)
    assert torch.equal(torch.get_rng_state(), state)


def test_cold_samples_are_single_calls():
    timing = labkit.measure(lambda: None, "cpu", cache="cold", max_time_s=0.05)
    assert (timing.cache, timing.calls_per_sample) == ("cold", 1)


def test_an_error_in_the_function_is_raised():
    with pytest.raises(ZeroDivisionError):
        labkit.measure(lambda: 1 / 0, "cpu")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fn": torch.ones(1)}, "takes a function"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"device": "meta"}, "not 'meta'"),
        ({"filler": "hot"}, "filler must be one of"),
        ({"cache": True}, "cache must be one of"),
        ({"max_time_s": 0}, "positive"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.measure(**{"fn": print, **options})


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_device_time_times_the_clock_is_the_cycles_spent(cache):
    def slow_to_launch():
        time.sleep(0.003)
        torch.cuda._sleep(1_000_000)

    timing = labkit.measure(slow_to_launch, cache=cache, max_time_s=0.3)
    assert timing.median * statistics.median(timing.clocks) * 1e6 == pytest.approx(1e6, rel=0.03)
    assert timing.wall > 0.003


@pytest.mark.gpu
def test_a_function_that_synchronizes_does_not_hang():
    x = torch.randn(1000, device="cuda")
    timing = labkit.measure(lambda: x.sum().item(), max_time_s=0.2)
    assert timing.n and any("waits for the device" in warning for warning in timing.warnings)


@pytest.mark.gpu
def test_more_launches_than_the_driver_queues_do_not_hang():
    x = torch.zeros(8, device="cuda")
    assert labkit.measure(lambda: [x.add_(1) for _ in range(5000)], max_time_s=0.2).n
