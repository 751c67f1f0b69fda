"""Results against an earlier run's: which have regressed?"""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from labkit import _units
from labkit.results import _words
from labkit.results._cases import label
from labkit.results._rows import Row
from labkit.results._verdict import judge

# Two runs never alternate, so an interval knows nothing of how the machine drifted between them.
THRESHOLD_PERCENT = 5.0
_FASTEST_PERCENT = 5


class Change(NamedTuple):
    row: Row
    earlier_s: float = math.nan  # NaN if there is nothing to compare with
    regressed: bool = False
    doubtful: bool = False  # its median is slower, but the machine may be the cause

    @property
    def share(self) -> float:
        return self.row["median_s"] / self.earlier_s - 1

    @property
    def subject(self) -> str:
        return f"{label(self.row['params'])}, {self.row['variant']}"

    @property
    def words(self) -> str:
        before, row = _units.seconds(self.earlier_s), self.row
        if row["status"] != "ok":
            return f"{before} → {_words.STATUS.get(row['status'], 'failed')}: {row['reason']}"
        return f"{before} → {_units.seconds(row['median_s'])} ({self.share:+.1%})"


class Gate:
    """Only a result of the same case and variant, on a device of the same name, is compared."""

    def __init__(
        self, earlier: Iterable[Row], threshold_percent: float = THRESHOLD_PERCENT
    ) -> None:
        timed = (row for row in earlier if row["status"] == "ok" and row["median_s"] > 0)
        self._earlier = {_key(row): row for row in timed}
        self._factor = 1 + threshold_percent / 100

    def devices(self, cases: Iterable[str], variants: Iterable[str]) -> set[str]:
        """Those on which there is something to compare with."""
        cases, variants = set(cases), set(variants)
        rows = self._earlier.values()
        return {
            row["device"] for row in rows if row["case"] in cases and row["variant"] in variants
        }

    def judge(self, row: Row) -> Change:
        old = self._earlier.get(_key(row))
        if old is None or row["status"] == "skipped":
            return Change(row)
        if row["status"] != "ok":
            return Change(row, old["median_s"], regressed=True)
        if row["metric"] != old["metric"]:
            return Change(row)
        is_slower = row["median_s"] > self._factor * old["median_s"]
        regressed = is_slower and not self._may_be_the_machine(old, row)
        return Change(row, old["median_s"], regressed, is_slower and not regressed)

    def _may_be_the_machine(self, old: Row, new: Row) -> bool:
        """A neighbour leaves the fastest samples alone, and a lower clock the count of cycles."""
        figures = [_fastest_s] + [_cycles] * (old["clock_unit"] == new["clock_unit"])
        return judge(old, new).speedup_high >= 1 or any(
            figure(new) <= self._factor * figure(old) for figure in figures
        )


def _fastest_s(row: Row) -> float:
    return np.percentile(row["samples_s"], _FASTEST_PERCENT) if row["samples_s"] else math.nan


def _cycles(row: Row) -> float:
    pairs = zip(row["samples_s"], row["clocks"], strict=False)
    known = [time_s * clock for time_s, clock in pairs if _units.known(clock)]
    return statistics.median(known) if known else math.nan


def _key(row: Row) -> tuple[str, ...]:
    return row["suite"], row["case"], row["variant"], row["device"]
