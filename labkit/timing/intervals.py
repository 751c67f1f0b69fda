"""Intervals from rounds. Neighbouring samples are correlated, so each round counts only once."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median, stdev

from scipy import special

_TAIL = 0.025  # on each side: intervals are 95%
_TINY_S = 1e-12  # a clock too coarse for the work can read zero, which has no logarithm


def round_medians(samples: Sequence[float], rounds: Sequence[int]) -> dict[int, float]:
    grouped = defaultdict(list)
    for index, sample in zip(rounds, samples, strict=True):
        grouped[index].append(sample)
    return {index: max(median(values), _TINY_S) for index, values in grouped.items()}


def interval(estimate: float, by_round: Sequence[float]) -> tuple[float, float]:
    """A 95% interval around `estimate`, from its positive value in each round.

    From six rounds on this is the sign test's interval, which assumes no distribution and ignores
    a wild round. Fewer cannot give one, and get Student's on the logarithms. One round gives NaN.
    """
    count = len(by_round)
    if count < 2:
        return math.nan, math.nan
    if rank := _sign_test_rank(count):
        ordered = sorted(by_round)
        return min(estimate, ordered[rank - 1]), max(estimate, ordered[-rank])
    half_width = _student_quantile(count) * stdev(map(math.log, by_round)) / math.sqrt(count)
    return estimate * math.exp(-half_width), estimate * math.exp(half_width)


def ratio_interval(
    ratio: float, above: dict[int, float], below: dict[int, float], *, paired: bool
) -> tuple[float, float]:
    """For a ratio of two medians. Rounds that alternated are paired, which cancels drift."""
    if paired:
        return interval(ratio, [above[index] / below[index] for index in above if index in below])
    (top_low, top_high), (low, high) = (
        interval(median(side.values()), list(side.values())) for side in (above, below)
    )
    if math.isnan(top_low + low):
        return math.nan, math.nan
    return min(ratio, top_low / high), max(ratio, top_high / low)


@functools.cache
def _sign_test_rank(count: int) -> int:
    """The largest k for which the k-th values from each end enclose the median; 0 if none do."""
    return int((special.bdtr(range(count), count, 0.5) <= _TAIL).sum())


def _student_quantile(count: int) -> float:
    return float(special.stdtrit(count - 1, 1 - _TAIL))
