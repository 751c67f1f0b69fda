"""One case's speed-up, its interval and a verdict."""

import math
from typing import NamedTuple

import pandas as pd

from labkit.results import comparability
from labkit.results.cases import Case
from labkit.results.result_rows import Row
from labkit.timing.intervals import ratio_interval, round_medians

# Where code and data happen to lie in memory moves a time by about this much, however many samples
# are taken. A smaller difference is not the code's.
LEAST_CHANGE = 1.01
_SAME_WITHIN = 1.02
MAD_TO_DEVIATION = 1.4826  # for normal noise


class Judgement(NamedTuple):
    speedup: float = math.nan
    speedup_low: float = math.nan
    speedup_high: float = math.nan
    verdict: str = ""


class Pair(NamedTuple):
    """One case's two results. A side that was not measured is empty."""

    keys: Row  # the columns that tell it from other cases
    name: str  # for people
    params: Case
    old: Row
    new: Row
    outdated: str = ""  # why these are not of the code and the settings that count


def judge_pair(pair: Pair, baseline: str, candidate: str) -> Row:
    reason = _why_unfit(baseline, pair.old) or _why_unfit(candidate, pair.new)
    reason = pair.outdated or reason or _why_unlike(pair.old, pair.new)
    figures = {}
    for name, side in (("baseline", pair.old), ("candidate", pair.new)):
        # A rate says nothing of how long its case took.
        figures[f"{name}_s"] = math.nan if "rate" in side else side.get("median_s", math.nan)
        figures |= {f"{name}_rate": side["rate"]} if "rate" in side else {}
    return {
        **pair.keys,
        **figures,
        **(Judgement(verdict="unclear") if reason else judge(pair.old, pair.new))._asdict(),
        "reason": reason,
    }


def with_speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Adds each row's judgement against the baseline that it alternated with."""
    rows = table.to_dict("records")
    baselines = {row["measurement"]: row for row in rows if row["variant"] == row["baseline"]}

    def against_baseline(row: Row) -> Judgement:
        old = baselines.get(row["measurement"], {})
        if _why_unfit("", old) or _why_unfit("", row):
            return Judgement()
        return Judgement(speedup=1.0) if row is old else judge(old, row)

    judged = pd.DataFrame(map(against_baseline, rows), columns=Judgement._fields, index=table.index)
    at = table.columns.get_loc("median_s") + 1
    return pd.concat([table.iloc[:, :at], judged, table.iloc[:, at:]], axis=1)


def has_check_off(row: Row) -> bool:
    """Whoever turns the check off still wants the speed-up."""
    return row.get("status") == "unchecked" and comparability.settings_of(row).get("check") == "off"


def _why_unlike(old: Row, new: Row) -> str:
    words = ", ".join(
        comparability.differences(comparability.settings_of(old), comparability.settings_of(new))
    )
    return words and f"the two sides have other settings ({words})"


def _why_unfit(name: str, row: Row) -> str:
    if not row:
        return f"{name} was not measured"
    if row.get("status", "ok") != "ok" and not has_check_off(row):
        return f"{name} has the status {row['status']}"
    return "" if 0 < row["median_s"] < math.inf else f"{name} has no positive time"


def judge(old: Row, new: Row) -> Judgement:
    speedup = old["median_s"] / new["median_s"]
    low = high = math.nan
    if all(
        isinstance(row.get(name), list) for row in (old, new) for name in ("samples_s", "rounds")
    ):
        above, below = (round_medians(row["samples_s"], row["rounds"]) for row in (old, new))
        paired = "measurement" in old and old["measurement"] == new["measurement"]
        if above and below:
            low, high = ratio_interval(speedup, above, below, paired=paired)
    return Judgement(speedup, low, high, verdict_of(low, high))


def verdict_of(low: float, high: float) -> str:
    if low > LEAST_CHANGE:
        return "faster"
    if high < 1 / LEAST_CHANGE:
        return "slower"
    return "same" if low >= 1 / _SAME_WITHIN and high <= _SAME_WITHIN else "unclear"
