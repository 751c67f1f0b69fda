"""Choose a filler by what it does to this device, and bring the clock to a steady value."""

import statistics
import weakref

from labkit import units
from labkit.timing.probe import FILLERS, Pace, Probe

_TRIAL_SAMPLES = 24
_TRIAL_LEAD_S = 2e-3
_MIN_FILLER_GAIN = 0.03  # less than this is within the trial's own noise
_SETTLE_LEAD_S = 0.01
_SETTLE_READINGS = 4
_MAX_SETTLE_S = 1.0

_chosen: weakref.WeakKeyDictionary[Probe, str] = weakref.WeakKeyDictionary()


def choose_filler(probe: Probe) -> str:
    """Heavy work holds an integrated GPU's clock up, but drives a large card into its power cap.

    So try each on a short job. The upper quartile of its time rewards being fast and being steady.
    """
    if probe not in _chosen:
        scores = {}
        for filler in sorted(FILLERS, key=lambda name: name == "heavy"):  # its heat lingers
            settle(probe, filler)
            pace = Pace(filler, lead_s=_TRIAL_LEAD_S)
            readings = [
                probe.time_device(probe.reference_work, pace) for _ in range(_TRIAL_SAMPLES)
            ]
            scores[filler] = statistics.quantiles(reading.time_s for reading in readings)[2]
        good_enough = min(scores.values()) * (1 + _MIN_FILLER_GAIN)
        _chosen[probe] = next(filler for filler in FILLERS if scores[filler] <= good_enough)
    return _chosen[probe]


def settle(probe: Probe, filler: str) -> bool:
    """Run the filler until the clock stops moving. False if it never did."""
    if filler == "none":
        return True
    clocks: list[float] = []
    deadline_s = probe.now_s() + _MAX_SETTLE_S
    while probe.now_s() < deadline_s or len(clocks) < _SETTLE_READINGS:
        clocks.append(
            probe.time_device(probe.reference_work, Pace(filler, lead_s=_SETTLE_LEAD_S)).clock
        )
        recent = clocks[-_SETTLE_READINGS:]
        readable = len(recent) == _SETTLE_READINGS and all(map(units.known, recent))
        if readable and max(recent) <= min(recent) * (1 + probe.clock_tolerance):
            return True
    return not units.known(clocks[-1])  # an unreadable clock has its own warning
