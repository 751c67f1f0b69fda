"""Results against an earlier run's: which have regressed?"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from labkit import _units
from labkit.results import _words
from labkit.results._cases import label
from labkit.results._rows import Row
from labkit.results._verdict import judge

# Two runs never alternate, so an interval knows nothing of how the machine drifted between them.
THRESHOLD_PERCENT = 5.0


class Change(NamedTuple):
    row: Row
    earlier_s: float = math.nan  # NaN if there is nothing to compare with
    regressed: bool = False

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
        if is_slower and _units.known((judged := judge(old, row)).speedup_high):
            is_slower = judged.speedup_high < 1
        return Change(row, old["median_s"], is_slower)


def _key(row: Row) -> tuple[str, ...]:
    return row["suite"], row["case"], row["variant"], row["device"]
