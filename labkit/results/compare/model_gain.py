"""What a speed-up means for the model that the cases came from.

The rows of a profile's suite say how often the model makes each case's call, and what share of the
model's time those calls took. A case that the user added has neither.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from labkit import units
from labkit.results.compare.summary import JudgedCase, by_device, with_ratio
from labkit.results.compare.verdict import Pair
from labkit.results.formatting import counted
from labkit.results.result_rows import Row

COLUMNS = ("calls", "model_share")


class ModelGain(NamedTuple):
    weighted: float = math.nan
    model_speedup: float = math.nan
    share: float = math.nan  # of the model's time, in the cases that have a ratio
    unchanged: int = 0  # the model's cases that have none

    def in_words(self, candidate: str) -> str:
        """Empty unless the cases came from a model."""
        if not units.known(self.weighted):
            return ""
        text = f"Weighted by the model's calls, {candidate} is {direction(self.weighted)}."
        if units.known(self.model_speedup):
            text += (
                f" Those calls took {units.percent(self.share)} of its time, so the whole model "
                f"would be an estimated {direction(self.model_speedup)}."
            )
        if self.unchanged:
            cases = counted(
                self.unchanged, "case", "has no ratio, and counts", "have no ratio, and count"
            )
            text += f" {cases} as unchanged."
        return text


def weights_of(pair: Pair) -> Row:
    """Empty if its rows have no such columns."""
    side = pair.new or pair.old
    return {name: side[name] for name in COLUMNS if isinstance(side.get(name), int | float)}


def model_gain(cases: Sequence[JudgedCase]) -> ModelGain:
    if not any(map(_is_called, cases)) or len(by_device(cases)) > 1:
        return ModelGain()
    timed = list(filter(_is_called, with_ratio(cases)))
    old_s, new_s = (
        math.fsum(case.row["calls"] * case.row[side] for case in timed)
        for side in ("baseline_s", "candidate_s")
    )
    shares = [case.row.get("model_share", math.nan) for case in timed]
    share = math.fsum(shares)
    after = math.fsum(each / case.speedup for each, case in zip(shares, timed, strict=True))
    # An unmeasured case has no row to tell its calls.
    own = [case for case in cases if _is_called(case) or not (case.pair.old or case.pair.new)]
    return ModelGain(
        weighted=old_s / new_s if new_s else math.nan,
        model_speedup=1 / (max(0.0, 1 - share) + after),  # Amdahl's law
        share=share,
        unchanged=len(own) - len(timed),
    )


def _is_called(case: JudgedCase) -> bool:
    return units.known(case.row.get("calls"))


def direction(ratio: float) -> str:
    """Such as "1.43× slower". Unlike a case's verdict, it has no interval behind it."""
    return units.speedup(ratio, "faster" if ratio >= 1 else "slower")
