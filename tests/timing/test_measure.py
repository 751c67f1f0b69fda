"""`measure` on real devices. Times are checked against waits of known length, never for speed."""

import itertools
import os
import statistics
import time

import pytest
import torch

import labkit


@pytest.mark.parametrize("filler", ["auto", "none", "spin", "heavy"])
def test_measure_times_a_call_on_the_cpu(filler):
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
def test_measure_refuses_bad_arguments(options, cause):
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
    assert timing.metric == "wall" and "waits for the GPU" in timing.warnings[0]


def test_host_work_without_a_device_named_is_wall_time():
    timing = labkit.measure(lambda: time.sleep(1e-3), max_time_s=0.05)
    assert timing.metric == "wall" and timing.min >= 1e-3 and "wall time" in repr(timing)


@pytest.mark.gpu
def test_a_matmul_on_the_host_is_wall_time():
    x = torch.randn(256, 256)
    timing = labkit.measure(lambda: x @ x, max_time_s=0.05)
    assert (timing.metric, timing.kernels) == ("wall", 0) and timing.median == timing.wall


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["warm", "cold"])
@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("cycles", [4_000, 40_000, 1_000_000])
def test_unjoined_work_on_other_streams_is_timed(cache, streams, cycles):
    sides = itertools.cycle([torch.cuda.Stream() for _ in range(streams)])

    def aside():
        with torch.cuda.stream(next(sides)):
            torch.cuda._sleep(cycles)

    timing = labkit.measure(aside, cache=cache, filler="spin", max_time_s=0.1)
    assert (timing.metric, timing.kernels) == ("device", 1)
    assert timing.median >= timing.kernel_time * 0.98
    assert timing.median * statistics.median(timing.clocks) * 1e6 >= cycles * 0.97


@pytest.mark.gpu
def test_work_on_the_gpu_counts_on_the_cpus_clock():
    on_gpu = labkit.measure(wait := lambda: torch.cuda._sleep(10**6), max_time_s=0.05)
    assert labkit.measure(wait, "cpu", max_time_s=0.05).median >= on_gpu.kernel_time * 0.9


@pytest.mark.gpu
def test_kernels_are_counted_and_the_environment_is_left_alone():
    x, before = torch.randn(32, 32, device="cuda"), dict(os.environ)
    timing = labkit.measure(lambda: [x.sin() for _ in range(10)], max_time_s=0.05)
    assert timing.kernels == 10 and 0 < timing.kernel_time < timing.median
    assert dict(os.environ) == before and labkit.profile(x.sin).by("device").total > 0


@pytest.mark.gpu
def test_more_launches_than_the_driver_queues_do_not_hang():
    x = torch.zeros(8, device="cuda")
    assert labkit.measure(lambda: [x.add_(1) for _ in range(5000)], max_time_s=0.2).n
