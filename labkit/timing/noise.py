"""The warnings that a timing's own samples give cause for."""

import statistics
from collections.abc import Sequence

from labkit import units
from labkit.timing.intervals import interval, round_medians

_WARN_FLAGGED_SHARE = 0.2
_WARN_HALF_WIDTH = 0.05


def half_width(samples: Sequence[float], rounds: Sequence[int]) -> float:
    """Of the median's interval, as a share of the median."""
    by_round = list(round_medians(samples, rounds).values())
    middle = statistics.median(by_round)
    low, high = interval(middle, by_round)
    return (high - low) / 2 / middle


def warnings(samples: Sequence[float], rounds: Sequence[int], flags: Sequence[str]) -> list[str]:
    found = []
    flagged = [flag for flag in flags if flag]
    if len(flagged) > _WARN_FLAGGED_SHARE * len(flags):
        found.append(
            f"{len(flagged)} of {len(flags)} samples were disturbed "
            f"({', '.join(sorted(set(flagged)))}). Stop other work on this machine, and rerun."
        )
    if (share := half_width(samples, rounds)) > _WARN_HALF_WIDTH:
        found.append(
            f"The median is known only to ±{units.percent(share)}. "
            "Rerun when the machine is quieter."
        )
    return found
