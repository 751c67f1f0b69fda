"""The gate's rule, on rows whose samples the test sets."""

import shutil

import pytest
from helpers import ROOT, result

import labkit
from labkit.results.compare.gate import Gate


def sampled(*samples_s, **fields):
    rounds = list(range(len(samples_s)))
    return result(sorted(samples_s)[len(rounds) // 2], samples_s=samples_s, rounds=rounds, **fields)


def regressed(old, new):
    return Gate([old]).judge(new).regressed


@pytest.mark.parametrize(
    ("old_s", "new_s", "expected"),
    [
        ((0.4, 0.4, 1.6), (1.21, 1.21, 1.21), True),
        ((0.4, 0.41, 0.4, 0.4, 0.42, 0.4, 9.0), (0.5,) * 7, True),
        ((0.4, 0.4, 0.4), (1.21, 1.21, 9.0), True),
        ((0.4, 0.4, 1.6), (0.4, 1.21, 1.21), False),
        ((0.4, 0.4, 1.6), (0.41, 0.41, 0.41), False),
    ],
)
def test_one_outlier_neither_hides_nor_makes_a_regression(old_s, new_s, expected):
    assert regressed(sampled(*old_s), sampled(*new_s)) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ((20.7, 11.6, 10), (22.1, 11.7, 10), False),  # another hardware queue
        ((22.1, 11.6, 10), (22.8, 12.8, 11), True),  # a kernel more, and a faster queue
        ((12.9, 11.6, 10), (20.7, 11.6, 10), True),  # no longer in a CUDA graph
        ((20.7, 11.6, 10), (23.0, 13.9, 10), True),
    ],
)
def test_a_launch_bound_case_is_judged_without_its_launch_gaps(old, new, expected):
    rows = (
        result(time_us / 1e6, kernel_s=own_us / 1e6, kernels=count)
        for time_us, own_us, count in (old, new)
    )
    assert regressed(*rows) == expected


def test_a_regression_that_the_gaps_hide_is_shown_by_its_kernels():
    old = result(25.2e-6, kernel_s=14.1e-6, kernels=10)
    change = Gate([old]).judge(result(25.1e-6, kernel_s=15.5e-6, kernels=11))
    assert change.regressed
    assert change.words.endswith("(-0.4%); 14.1 µs in 10 kernels → 15.5 µs in 11 kernels")


@pytest.mark.parametrize(("wall_s", "expected"), [(2.0, False), (3.0, True)])
def test_a_variant_that_begins_to_wait_is_held_to_its_wall_time(wall_s, expected):
    old = result(1.0, wall_s=2.0, wall_samples_s=[2.0] * 9)
    new = result(wall_s, metric="wall", wall_s=wall_s, wall_samples_s=[wall_s] * 9)
    assert regressed(old, new) == expected


def test_losing_its_check_is_a_regression_and_unchecked_times_are_compared():
    settings = {"settings": {"check": "on"}}
    unchecked = {"status": "unchecked", "reason": "why", **settings}
    assert regressed(result(1.0, **settings), result(0.1, **unchecked))
    assert not regressed(result(1.0, **unchecked), result(1.0, **unchecked))
    assert regressed(result(1.0, **unchecked), result(2.0, **unchecked))


def test_the_latest_result_of_the_same_settings_counts():
    earlier = [
        result(time_s, settings={"threads": threads}) for time_s, threads in [(1, 2), (5, 1)]
    ]
    assert Gate(earlier).judge(result(2.0, settings={"threads": 2})).regressed
    assert Gate(earlier).judge(result(9.0, settings={"threads": 4})).unlike == "threads 1 → 4"


def test_a_result_of_the_first_release_is_a_baseline_and_its_file_is_left_alone(tmp_path):
    original = ROOT / "tests/results/store/format-1.sqlite"
    store = labkit.Store(shutil.copy(original, tmp_path))
    old = store.results().iloc[0].to_dict()
    assert not store.steps().size and store.path.read_bytes() == original.read_bytes()
    settings = {"cache": old["cache"], "threads": old["environment"]["threads"], "inputs": "new"}
    new = old | {"settings": settings, "status": "unchecked"}
    assert Gate([old]).judge(new)[1:3] == (old["median_s"], False)
    assert "cache" in Gate([old]).judge(new | {"settings": settings | {"cache": "cold"}}).unlike
