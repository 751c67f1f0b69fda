import math

import numpy as np
import pytest

from labkit.timing.intervals import interval


@pytest.mark.parametrize("rounds", [3, 5, 6, 9, 40])
def test_intervals_hold_the_true_median_95_times_in_100(rounds):
    draws = np.random.default_rng(0).lognormal(0, 0.1, (2000, rounds))
    intervals = [interval(np.median(values), values) for values in draws]
    assert 0.93 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.99


def test_a_wild_round_does_not_widen_the_interval():
    assert interval(1.0, [0.99, 1.01] * 6 + [50.0]) == (0.99, 1.01)


def test_one_round_gives_no_interval():
    assert all(map(math.isnan, interval(1.0, [1.0])))
