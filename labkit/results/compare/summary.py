"""Many cases in a few figures. None is an arithmetic mean of ratios, which one outlier owns."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from labkit.results.compare.case_size import Size, range_of
from labkit.results.compare.verdict import LEAST_CHANGE, Pair
from labkit.results.result_rows import Row


class JudgedCase(NamedTuple):
    pair: Pair
    size: Size
    row: Row  # as in `Comparison.cases`

    @property
    def speedup(self) -> float:
        return self.row["speedup"]

    @property
    def range(self) -> str:
        return range_of(self.size.elements)

    @property
    def regressed(self) -> bool:
        """Without samples the two times are all that there is to go by."""
        if math.isnan(self.row["speedup_low"]):
            return self.speedup < 1 / LEAST_CHANGE
        return self.row["verdict"] == "slower"


class Summary(NamedTuple):
    cases: int = 0  # that have a ratio
    geomean: float = math.nan
    geomean_low: float = math.nan
    geomean_high: float = math.nan
    median: float = math.nan
    total_ratio: float = math.nan
    worst: float = math.nan
    worst_case: str = ""
    regressions: int = 0


def with_ratio(cases: Sequence[JudgedCase]) -> list[JudgedCase]:
    return [case for case in cases if not case.row["reason"]]


def by_device(cases: Sequence[JudgedCase]) -> dict[str, list[JudgedCase]]:
    """Of those that have a ratio."""
    groups: dict[str, list[JudgedCase]] = {}
    for case in with_ratio(cases):
        groups.setdefault(str(case.pair.old.get("device") or ""), []).append(case)
    return groups


def geomean(cases: Sequence[JudgedCase], column: str = "speedup") -> float:
    return math.exp(statistics.fmean(math.log(case.row[column]) for case in cases))


def summarize(cases: Sequence[JudgedCase]) -> Summary:
    if not (cases := with_ratio(cases)):
        return Summary()
    worst = min(cases, key=lambda case: case.speedup)
    counted = Summary(
        cases=len(cases),
        worst=worst.speedup,
        worst_case=worst.pair.name,
        regressions=sum(case.regressed for case in cases),
    )
    if len(by_device(cases)) > 1:  # a mean over unlike devices would describe none of them
        return counted
    totals = [math.fsum(case.row[side] for case in cases) for side in ("baseline_s", "candidate_s")]
    return counted._replace(
        geomean=geomean(cases),
        # Cases share a machine and a moment, so their errors are not trusted to cancel. One case
        # without an interval leaves the whole without one.
        geomean_low=geomean(cases, "speedup_low"),
        geomean_high=geomean(cases, "speedup_high"),
        median=statistics.median(case.speedup for case in cases),
        total_ratio=totals[0] / totals[1],
    )
