"""Results against an earlier run's: which have regressed?"""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from labkit import units
from labkit.results import comparability, formatting
from labkit.results.cases import label
from labkit.results.compare.verdict import Judgement, judge
from labkit.results.result_rows import FAILED, TIMED, Row
from labkit.timing.intervals import interval, round_medians

# Two runs never alternate, so an interval knows nothing of how the machine drifted between them.
THRESHOLD_PERCENT = 5.0
_FASTEST_PERCENT = 5
# The GPU's pause between two kernels differs by up to this from one process to the next, by the
# hardware queue that a stream is given. The kernels' own time does not.
_GAP_SPREAD_S = 0.3e-6


class Change(NamedTuple):
    row: Row
    earlier_s: float = math.nan  # NaN if there is nothing to compare with
    regressed: bool = False
    doubtful: bool = False  # its median is slower, but the machine may be the cause
    unlike: str = ""  # the settings that kept it from being compared
    earlier_kernels: str = ""  # in words, where only the kernels show the regression
    earlier: Row | None = None  # the result that it was held against

    @property
    def share(self) -> float:
        return self.row["median_s"] / self.earlier_s - 1

    @property
    def subject(self) -> str:
        return f"{label(self.row['params'])}, {self.row['variant']}"

    @property
    def words(self) -> str:
        before, row = units.seconds(self.earlier_s), self.row
        status = f"{formatting.STATUS.get(row['status'], 'failed')}: {row['reason']}"
        if row["status"] not in TIMED:
            return f"{before} → {status}" if units.known(self.earlier_s) else status
        times = f"{before} → {units.seconds(row['median_s'])} ({units.change(self.share)})"
        if self.earlier_kernels:
            times += f"; {self.earlier_kernels} → {formatting.kernels(row)}"
        return times if row["status"] == "ok" else f"{times}, {status}"


class Gate:
    """A result is compared only with one of its case, variant, kind of device and settings."""

    def __init__(
        self,
        earlier: Iterable[Row],
        threshold_percent: float = THRESHOLD_PERCENT,
        *,
        alternated: bool = False,
    ) -> None:
        self._earlier: dict[tuple[str, ...], list[Row]] = {}
        self._failures: dict[tuple[str, ...], str] = {}
        self.percent, self._factor = threshold_percent, 1 + threshold_percent / 100
        self._alternated = alternated  # round for round, with the rows that will be judged
        self.add(earlier)

    def add(self, earlier: Iterable[Row]) -> None:
        for row in earlier:
            timed = self._earlier.setdefault(_key(row), [])
            if row["status"] in TIMED and row["median_s"] > 0:
                timed.append(row)
            else:
                self._failures[_key(row)] = row["reason"]

    def earlier_failure(self, row: Row) -> str:
        return self._failures.get(_key(row), "")

    def has_improved(self, change: Change) -> bool:
        """By the same rules as a regression, the other way round."""
        if change.earlier is None or change.row["status"] not in TIMED:
            return False
        now = change.row | {"status": change.earlier["status"]}
        return (
            Gate([now], self.percent, alternated=self._alternated).judge(change.earlier).regressed
        )

    def devices(self, cases: Iterable[str], variants: Iterable[str]) -> set[str]:
        """Those on which the baseline has a result of any of these."""
        cases, variants = set(cases), set(variants)
        return {key[3] for key in self._earlier if key[1] in cases and key[2] in variants}

    def judge(self, row: Row) -> Change:
        old, unlike = self._latest_alike(row)
        if old is None or row["status"] == "skipped":
            return Change(row, regressed=row["status"] in FAILED, unlike=unlike)
        # A result without settings was called ok by a check that compared less.
        lost_its_check = (old["status"], row["status"]) == ("ok", "unchecked") and old["settings"]
        if row["status"] not in TIMED or lost_its_check:
            return Change(row, old["median_s"], regressed=True)
        if row["metric"] != old["metric"]:  # one has begun to wait for the GPU, or has stopped
            if not old["wall_samples_s"]:
                return Change(row, unlike=f"metric {old['metric']} → {row['metric']}")
            old, row = _by_wall_time(old), _by_wall_time(row)
        moved = _with_gaps_of(old, row)
        limit_s = self._factor * old["median_s"]
        regressed = moved["median_s"] > limit_s and not self._may_be_the_machine(old, moved)
        is_slower = row["median_s"] > limit_s
        kernels = formatting.kernels(old) if regressed and not is_slower else ""
        doubtful = is_slower and not regressed
        return Change(row, old["median_s"], regressed, doubtful, "", kernels, old)

    def _latest_alike(self, row: Row) -> tuple[Row | None, str]:
        """Or else how the latest differs."""
        unlike = ""
        for old in reversed(self._earlier.get(_key(row), [])):
            if not (
                found := comparability.differences(*map(comparability.settings_of, (old, row)))
            ):
                return old, ""
            unlike = unlike or ", ".join(found)
        return None, unlike

    def _may_be_the_machine(self, old: Row, new: Row) -> bool:
        """A neighbour leaves the fastest samples alone, and a lower clock the count of cycles."""
        if self._alternated:  # both have met the same machine
            return not paired(old, new).speedup_high < 1
        figures = [_fastest_s, _cycles] if old["clock_unit"] == new["clock_unit"] else [_fastest_s]
        return _bounds_s(old)[1] >= _bounds_s(new)[0] or any(
            figure(new) <= self._factor * figure(old) for figure in figures
        )


def paired(old: Row, new: Row) -> Judgement:
    return judge(old | {"measurement": new["measurement"]}, new)


def _bounds_s(row: Row) -> tuple[float, float]:
    """The median's interval. With few rounds, one slow round would make it span any change."""
    by_round = sorted(round_medians(row["samples_s"], row["rounds"]).values())
    if len(by_round) < 2:
        return math.nan, math.nan
    low_s, high_s = interval(row["median_s"], by_round)
    return max(low_s, by_round[0]), min(high_s, by_round[-2])


def _by_wall_time(row: Row) -> Row:
    samples_s = row["wall_samples_s"]
    return row | {"samples_s": samples_s, "median_s": row["wall_s"], "metric": "wall"}


def _with_gaps_of(old: Row, new: Row) -> Row:
    """The new times as the old process would have seen them, with its pauses between kernels."""
    if new["metric"] != "device" or not (old["kernels"] > 0 and new["kernels"] > 0):
        return new
    old_s, new_s = ((row["median_s"] - row["kernel_s"]) / row["kernels"] for row in (old, new))
    shift_s = new["kernels"] * max(-_GAP_SPREAD_S, min(_GAP_SPREAD_S, old_s - new_s))
    samples_s = [time_s + shift_s for time_s in new["samples_s"]]
    return new | {"median_s": new["median_s"] + shift_s, "samples_s": samples_s}


def _fastest_s(row: Row) -> float:
    return np.percentile(row["samples_s"], _FASTEST_PERCENT) if row["samples_s"] else math.nan


def _cycles(row: Row) -> float:
    pairs = zip(row["samples_s"], row["clocks"], strict=False)
    known = [time_s * clock for time_s, clock in pairs if units.known(clock)]
    return statistics.median(known) if known else math.nan


def _key(row: Row) -> tuple[str, ...]:
    return row["suite"], row["case"], row["variant"], row["device"]
