"""`labkit.compare`: each case's speed-up, its interval and a verdict."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from labkit._errors import InputError
from labkit.results._rows import Row
from labkit.timing._statistics import ratio_interval, round_medians

# Where code and data happen to lie in memory moves a time by about this much, however many samples
# are taken. A smaller difference is not the code's.
_LEAST_CHANGE = 1.01
_SAME_WITHIN = 1.02


class _Judgement(NamedTuple):
    speedup: float = math.nan
    speedup_low: float = math.nan
    speedup_high: float = math.nan
    verdict: str = ""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """`cases` has a row per case: both times, `speedup` with its interval, and `verdict`."""

    baseline: str
    candidate: str
    cases: pd.DataFrame

    def __repr__(self) -> str:
        return f"{self.candidate} against {self.baseline}\n{self.cases.to_string(index=False)}"


def compare(table: pd.DataFrame, baseline: str, candidate: str) -> Comparison:
    """Judge `candidate` against `baseline`, by the latest result of each on each case.

    `table` comes from `Suite.run` or `Store.results`, or has at least the columns `case`, `variant`
    and `median_s`. Without samples there is no interval, and the verdict is "unclear".
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"compare takes a DataFrame of results, not {type(table).__name__}")
    if missing := [name for name in ("case", "variant", "median_s") if name not in table]:
        raise InputError(f"the table has no column {missing[0]!r}")
    if not pd.api.types.is_numeric_dtype(table["median_s"]) and len(table):
        raise InputError("the column 'median_s' must hold numbers, in seconds")
    variants = list(table["variant"].unique())
    for name in (baseline, candidate):
        if name not in variants:
            raise InputError(f"the table has no variant {name!r}; it has {variants}")

    # Times from two devices or two suites never meet in one ratio.
    keys = [name for name in ("case", "suite", "device") if name in table]
    latest: dict[tuple[object, ...], dict[str, Row]] = {}
    for row in table.to_dict("records"):
        latest.setdefault(tuple(row[key] for key in keys), {})[row["variant"]] = row
    cases = []
    for key, rows in latest.items():
        old, new = rows.get(baseline, {}), rows.get(candidate, {})
        reason = _why_unfit(baseline, old) or _why_unfit(candidate, new)
        cases.append({
            **dict(zip(keys, key, strict=True)),
            "baseline_s": old.get("median_s", math.nan),
            "candidate_s": new.get("median_s", math.nan),
            **(_Judgement(verdict="unclear") if reason else judge(old, new))._asdict(),
            "reason": reason,
        })  # fmt: skip
    return Comparison(baseline=baseline, candidate=candidate, cases=pd.DataFrame(cases))


def with_speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Adds each row's judgement against the baseline that it alternated with."""
    rows = table.to_dict("records")
    baselines = {row["measurement"]: row for row in rows if row["variant"] == row["baseline"]}

    def against_baseline(row: Row) -> _Judgement:
        old = baselines.get(row["measurement"], {})
        if _why_unfit("", old) or _why_unfit("", row):
            return _Judgement()
        return _Judgement(speedup=1.0) if row is old else judge(old, row)

    judged = pd.DataFrame(
        map(against_baseline, rows), columns=_Judgement._fields, index=table.index
    )
    at = table.columns.get_loc("median_s") + 1
    return pd.concat([table.iloc[:, :at], judged, table.iloc[:, at:]], axis=1)


def _why_unfit(name: str, row: Row) -> str:
    if not row:
        return f"{name} was not measured"
    if row.get("status", "ok") != "ok":
        return f"{name} has the status {row['status']}"
    return "" if 0 < row["median_s"] < math.inf else f"{name} has no positive time"


def judge(old: Row, new: Row) -> _Judgement:
    speedup = old["median_s"] / new["median_s"]
    low = high = math.nan
    if all(
        isinstance(row.get(name), list) for row in (old, new) for name in ("samples_s", "rounds")
    ):
        above, below = (round_medians(row["samples_s"], row["rounds"]) for row in (old, new))
        paired = "measurement" in old and old["measurement"] == new["measurement"]
        if above and below:
            low, high = ratio_interval(speedup, above, below, paired=paired)
    return _Judgement(speedup, low, high, _verdict(low, high))


def _verdict(low: float, high: float) -> str:
    if low > _LEAST_CHANGE:
        return "faster"
    if high < 1 / _LEAST_CHANGE:
        return "slower"
    return "same" if low >= 1 / _SAME_WITHIN and high <= _SAME_WITHIN else "unclear"
