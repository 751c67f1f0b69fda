"""Where a series of times moves to another level and stays there.

Every point starts as a level of its own, and neighbours that noise could explain are joined. All
series lie end to end in one array, so that a round of joining is a few NumPy calls for all of them.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from labkit.results.compare.verdict import MAD_TO_DEVIATION

LEAST_STEP = 1.02  # twice what the layout of code and data alone does to a time
NEAR_RUNS = 2  # how far noise may have moved a step from its cause
_MOVED_DEVIATIONS = 4
_LEAST_RUNS = 2  # on a level: one run alone is a blip
_LEAST_FIRST_STEP = 1.2  # after a single run, which tells nothing of its level's scatter
_LEAST_NOISE = 0.002  # a clock's resolution can make reruns agree exactly
_BLIP_DEVIATIONS = 5
# The first pass leaves too many steps on purpose. Each is then moved to where it fits best, which
# it could not be once it was gone.
_FIRST_PASS_DEVIATIONS = 2.0
# The chance of a false step at one place is one of these over the series' length. Several steps
# can be placed in many more ways than one, so each needs more evidence.
_CHANCE_OF_ONE, _CHANCE_OF_SEVERAL = 0.05, 0.002


class Levels(NamedTuple):
    starts: np.ndarray  # of every level, a series' first included
    times_s: np.ndarray  # each level's median


def levels(
    times_s: np.ndarray, series_starts: np.ndarray, is_edited: np.ndarray | None = None
) -> Levels:
    """`times_s` are positive. `series_starts` rise from 0. `is_edited` marks new code."""
    if not len(times_s):
        return Levels(series_starts, times_s)
    fit = _Fit(np.log(times_s), series_starts)
    starts = fit.joined(np.arange(len(times_s)), final=False)
    for _ in range(2):
        starts = fit.joined(fit.moved(starts), final=True)
    if is_edited is not None:
        starts = fit.at_edits(starts, is_edited)
    return Levels(starts, _medians(times_s, starts))


class _Fit:
    def __init__(self, logs: np.ndarray, series_starts: np.ndarray) -> None:
        self._count = len(logs)
        self._lengths = np.diff(series_starts, append=self._count)
        self._series = np.repeat(np.arange(len(series_starts)), self._lengths)
        self._is_first = np.zeros(self._count, bool)
        self._is_first[series_starts] = True
        logs = logs - logs[series_starts][self._series]  # keeps the running sums small
        # From the jumps between neighbours, of which a step spoils only one.
        jumps = np.abs(np.diff(logs, prepend=0)) * ~self._is_first
        middle = _medians(jumps, series_starts, skip=1)
        self._noise = np.maximum(MAD_TO_DEVIATION * middle / np.sqrt(2), _LEAST_NOISE)
        cleaned = self._without_blips(logs)
        # Noise makes a run slower, and never far faster. So a fast first run is a level of its own.
        self._is_fast_start = self._is_first & (logs < cleaned - np.log(_LEAST_FIRST_STEP))
        logs = np.where(self._is_fast_start, logs, cleaned)
        self._sums = np.concatenate([[0], logs.cumsum()])
        self._squares = np.add.reduceat(logs**2, series_starts)

    def joined(self, starts: np.ndarray, *, final: bool) -> np.ndarray:
        while True:
            strength = self._strength(starts, final)
            before, after = np.append(np.inf, strength[:-1]), np.append(strength[1:], np.inf)
            # Not two neighbours at once: without the weaker, the other may be a true step.
            weakest = (strength < 1) & (strength <= before) & (strength <= after)
            even = np.arange(len(starts)) % 2 == 0
            beside = np.append(False, weakest[:-1]) | np.append(weakest[1:], False)
            weakest &= even | ~beside
            if not weakest.any():
                return starts
            starts = starts[~weakest]

    def moved(self, starts: np.ndarray) -> np.ndarray:
        """Each step at the best place between its neighbours: every other one, then the rest."""
        places = np.arange(self._count)
        for parity in (0, 1):
            moving = ~self._is_first[starts] & (np.arange(len(starts)) % 2 == parity)
            fixed = starts[~moving]
            span = np.repeat(np.arange(len(fixed)), np.diff(fixed, append=self._count))
            ends = np.append(fixed[1:], self._count)
            gap, weight = self._gap(fixed[span], places, ends[span])
            score = np.where(places > fixed[span], gap * weight, -1)
            is_best = score == np.maximum.reduceat(score, fixed)[span]
            best = np.maximum.reduceat(places * is_best, fixed)
            starts = starts.copy()
            starts[moving] = best[span[starts[moving]]]
        return starts

    def at_edits(self, starts: np.ndarray, is_edited: np.ndarray) -> np.ndarray:
        """Each step at the only edit near it, if noise could have moved it from there."""
        lows, highs = (
            np.append(0, starts[:-1])[:, None],
            np.append(starts[1:], self._count)[:, None],
        )
        near = starts[:, None] + np.arange(-NEAR_RUNS, NEAR_RUNS + 1)
        is_inside = (lows < near) & (near < highs)
        near = np.where(is_inside, near, starts[:, None])
        edits = is_inside & is_edited[near]
        explained = np.square(np.prod(self._gap(lows, near, highs), axis=0))
        chosen = np.arange(len(starts)), edits.argmax(axis=1)
        noise = self._noise[self._series[starts]]
        fits = explained[:, NEAR_RUNS] - explained[chosen] <= (_MOVED_DEVIATIONS * noise) ** 2
        moves = ~self._is_first[starts] & (edits.sum(axis=1) == 1) & fits
        return np.unique(np.where(moves, near[chosen], starts))

    def _strength(self, starts: np.ndarray, final: bool) -> np.ndarray:
        """Of the step at each start. Under 1, it is not believed."""
        lows, highs = np.append(0, starts[:-1]), np.append(starts[1:], self._count)
        gap, weight = self._gap(lows, starts, highs)
        series = self._series[starts]
        if final:
            strength = gap * weight / self._margins(starts, highs)[series]
            too_slight = gap < np.log(LEAST_STEP)
            too_slight |= (starts - lows < _LEAST_RUNS) & ~self._is_fast_start[lows]
            too_slight |= highs - starts < _LEAST_RUNS
            strength = np.where(too_slight, strength / (1 + strength), strength)
        else:
            strength = gap * weight / (_FIRST_PASS_DEVIATIONS * self._noise[series])
        return np.where(self._is_first[starts], np.inf, strength)

    def _margins(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For each series, what noise could do: Student's, from the scatter around its levels."""
        series = self._series[starts]
        explained = (self._sums[ends] - self._sums[starts]) ** 2 / (ends - starts)
        freedom = np.maximum(self._lengths - np.bincount(series), 1)
        variance = (self._squares - np.bincount(series, explained)) / freedom
        kinds, kind = np.unique(self._lengths + 1j * freedom, return_inverse=True)
        chance = np.where(kinds.real - kinds.imag > 2, _CHANCE_OF_SEVERAL, _CHANCE_OF_ONE)
        quantiles = special.stdtrit(kinds.imag, 1 - chance / 2 / kinds.real)
        return quantiles[kind] * np.sqrt(np.maximum(variance, _LEAST_NOISE**2))

    def _gap(
        self, lows: np.ndarray, middles: np.ndarray, highs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Between the means on either side, and the inverse of its error at a noise of 1."""
        left, right = np.maximum(middles - lows, 1), highs - middles
        sums = self._sums
        gap = (sums[highs] - sums[middles]) / right - (sums[middles] - sums[lows]) / left
        return np.abs(gap), np.sqrt(left * right / (left + right))

    def _without_blips(self, logs: np.ndarray) -> np.ndarray:
        """A run far from the median of the five around it is set to that median.

        At an end the window is mirrored, so there two runs make a level, and one still does not.
        """
        lasts = (self._lengths - 1)[self._series, None]
        firsts = np.flatnonzero(self._is_first)[self._series, None]
        places = np.abs(np.arange(self._count)[:, None] - firsts + np.arange(-2, 3))
        places = np.maximum(lasts - np.abs(lasts - places), 0)
        usual = np.sort(logs[firsts + places])[:, 2]
        is_blip = np.abs(logs - usual) > _BLIP_DEVIATIONS * self._noise[self._series]
        return np.where(is_blip, usual, logs)


def _medians(values: np.ndarray, starts: np.ndarray, skip: int = 0) -> np.ndarray:
    """Of each stretch, less its `skip` smallest where it has more."""
    lengths = np.diff(starts, append=len(values))
    ordered = values[np.lexsort((values, np.repeat(starts, lengths)))]
    firsts, lasts = starts + skip * (lengths > skip), starts + lengths - 1
    return (ordered[(firsts + lasts) // 2] + ordered[(firsts + lasts + 1) // 2]) / 2
