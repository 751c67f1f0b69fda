"""Finds where a line of commits became slower, from measurements that are noisy.

A plain bisection trusts every answer, and one wrong answer sends it astray for good. Here each
commit has a chance of being the first slow one, given all measurements so far. The next commit to
measure is the one that splits that chance most evenly, which may be one that was measured before.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from labkit.bench.commits.repository import Repository
from labkit.results.compare.verdict import MAD_TO_DEVIATION

_CERTAINTY = 0.999
_MOST_MEASUREMENTS = 60
_LOOKS_AT_ENDS = 4  # at each, before it is said that nothing became slower
_MEASUREMENTS_PER_LOOK = 6  # at each end: a search that drags on may have misjudged one
_LEAST_LOOKS = 2  # at each commit beside the step
# The noise is taken to be at least this share of the step, since a few measurements understate it.
_LEAST_NOISE_SHARE = 0.33
_MOST_SURPRISE = 4.0  # in log-likelihood: no single measurement decides, as it may be an outlier


class Step(NamedTuple):
    suspects: list[str]  # one, unless commits that do not run, or noise, hide which
    good: str  # the commits on either side that were measured
    bad: str
    change: float  # between those two; 0.15 is 15% slower
    is_certain: bool


class _Fit(NamedTuple):
    chances: np.ndarray  # that the step lies between each two commits that were measured
    low: int  # the places of the two around the likeliest step
    high: int
    height: float  # of that step, as a logarithm
    is_certain: bool


class Search:
    """`measure` gives a commit's time in any unit that stays the same, or None if it does not run.

    What was measured is kept from one `find` to the next.
    """

    def __init__(self, measure: Callable[[str], float | None], least_change: float) -> None:
        self._measure, self._least_height = measure, math.log1p(least_change)
        self._logs: dict[str, list[float]] = {}
        self.skipped: list[str] = []

    def tell(self, commit: str, time: float | None) -> None:
        if time is None:
            self.skipped.append(commit)
        else:
            self._logs.setdefault(commit, []).append(math.log(time))

    def change(self, old: str, new: str) -> float:
        return math.expm1(np.median(self._logs[new]) - np.median(self._logs[old]))

    def find(self, line: Sequence[str]) -> Step | None:
        """`line` starts with a commit taken as fast. None if the last is not slower than that."""
        ends = line[0], line[-1]
        for end in ends:
            if end not in self._logs and end not in self.skipped:
                self.tell(end, self._measure(end))
        while all(end in self._logs for end in ends):
            places = [at for at, commit in enumerate(line) if commit in self._logs]
            logs = [self._logs[line[at]] for at in places]
            fit = _fit(places, logs)
            is_high = fit.height > self._least_height
            is_slower = is_high and math.log1p(self.change(*ends)) > self._least_height
            count = sum(map(len, logs))
            looks = count // _MEASUREMENTS_PER_LOOK if is_slower else _LOOKS_AT_ENDS
            commit = self._least_measured(ends, looks)
            if commit is None and not is_high:
                return None
            commit = commit or self._next(line, places, fit)
            if commit is None or count >= _MOST_MEASUREMENTS:
                good, *suspects = line[fit.low : fit.high + 1]
                bad = suspects[-1]
                return Step(suspects, good, bad, self.change(good, bad), fit.is_certain)
            self.tell(commit, self._measure(commit))
        return None

    def _next(self, line: Sequence[str], places: list[int], fit: _Fit) -> str | None:
        """None when no measurement could tell more."""
        skipped = set(self.skipped)
        inner = [at for at in range(1, len(line) - 1) if line[at] not in skipped]
        low, high = fit.low, fit.high
        beside = line[low], line[high]
        if fit.chances.max() > 1 / 2 and not any(low < at < high for at in inner):
            # Their neighbours show whether it is a step, or one commit that is a little off.
            near = [line[at] for at in (low - 1, high + 1) if 0 <= at < len(line)]
            return self._least_measured(near, 1) or self._least_measured(
                beside, _LEAST_LOOKS if fit.is_certain else math.inf
            )
        is_slow = np.interp(inner, places, np.append(0, np.cumsum(fit.chances)))
        return line[inner[int(np.argmin(np.abs(is_slow - 1 / 2)))]] if inner else None

    def _least_measured(self, commits: Sequence[str], enough: float) -> str | None:
        looks = {commit: len(self._logs.get(commit, ())) for commit in commits}
        wanting = (c for c in commits if looks[c] < enough and c not in self.skipped)
        return min(wanting, key=looks.__getitem__, default=None)


def find_culprit(search: Search, repository: Repository, good: str, bad: str) -> Step | None:
    """Along first parents; and if that names a merge, among the commits that it brought in."""
    step = search.find([good, *repository.line(good, bad)])
    if step is None or len(step.suspects) > 1:
        return step
    for parent in repository.parents(step.bad):
        branch = repository.line(step.good, parent)
        for base in repository.parents(branch[0])[:1] if branch else []:
            if inner := find_culprit(search, repository, base, parent):
                return inner
    return step


def _fit(places: list[int], logs: list[list[float]]) -> _Fit:
    values = np.concatenate(logs)
    heights, residuals = [], []
    # A commit counts once in a level, however often it was measured: it may be a little off itself.
    usual = [statistics.median(each) for each in logs]
    for count, split in enumerate(np.cumsum([len(each) for each in logs])[:-1], 1):
        fast, slow = statistics.median(usual[:count]), statistics.median(usual[count:])
        if slow < fast:
            fast = slow = np.median(values)
        heights.append(float(slow - fast))
        residuals.append(np.abs(np.append(values[:split] - fast, values[split:] - slow)))
    closest = int(np.argmin(np.sum(residuals, axis=1)))
    scatter = MAD_TO_DEVIATION * np.median(residuals[closest])
    noise = max(scatter, _LEAST_NOISE_SHARE * heights[closest], np.finfo(float).eps)
    residuals.append(np.abs(values - np.median(values)))  # if there is no step
    surprise = np.minimum(np.square(np.divide(residuals, noise)) / 2, _MOST_SURPRISE).sum(axis=1)
    *weights, of_none = np.append(np.diff(places), 1) * np.exp(surprise.min() - surprise)
    chances = np.divide(weights, sum(weights))
    best, chance_of_none = int(np.argmax(chances)), of_none / (of_none + sum(weights))
    is_certain = bool(chances[best] * (1 - chance_of_none) >= _CERTAINTY)
    return _Fit(chances, places[best], places[best + 1], heights[best], is_certain)
