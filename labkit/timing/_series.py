"""One function's samples: how they are paced, and what is made of them."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from labkit import _units
from labkit.timing._probe import Pace, Probe, Reading
from labkit.timing._statistics import interval, round_medians
from labkit.timing._timing import Timing

# An event pair wanders by 0.6 µs. Over this span that is 0.3%, and the span is still too short to
# pull a card down to its power limit.
_SPAN_S = 200e-6
# Drivers queue about a thousand launches, and then block the host.
_MAX_GPU_CALLS = 64
_MAX_COLD_CALLS = 16  # each pays for a flush
_MIN_LEAD_S = 1e-3
_MAX_LEAD_S = 0.25
# Rest this many times the work's length between samples, up to a limit, so that a GPU's power draw
# stays under its cap.
_REST_RATIO, _MAX_REST_S = 8, 0.03
_ROUND_S, _MAX_ROUND_SAMPLES = 0.03, 8
_SLOW_CALL_S = 0.1  # long enough to be its own warm-up
_OUTLIER_IQRS, _OUTLIER_MIN_SHARE = 3, 0.05
_SHORT_COLD_S = 20e-6  # below this, an event pair's wander is over 2%
_WARN_FLAGGED_SHARE = 0.2
_WARN_HALF_WIDTH = 0.05


class _Sample(NamedTuple):
    round: int
    judged: Reading  # device time, or wall time where that is the metric
    wall_s: float


class Series:
    """Creating one makes the function's first call."""

    def __init__(self, fn: Callable[[], object], probe: Probe, *, wall: bool = False) -> None:
        self._fn, self._probe = fn, probe
        self._gated = probe.asynchronous and not wall
        self._pace = Pace("none")
        self._round_samples = 1
        self._waits = False
        self._samples: list[_Sample] = []
        probe.synchronize()
        start_s = probe.now_s()
        self.first_output = fn()
        probe.synchronize()
        self._first_call_s = probe.now_s() - start_s

    def warm(self, filler: str, cache: str) -> None:
        """Call until compiling and capturing are over, and find the pace of a sample."""
        self.first_output = None
        probe, idle = self._probe, Pace("none")
        wall_s = probe.time_wall(self._fn, idle).time_s
        if wall_s < _SLOW_CALL_S or probe.asynchronous:
            wall_s = min(probe.time_wall(self._fn, idle).time_s for _ in range(3))
        self._pace = Pace(filler, cache)
        if self._gated:
            self._find_gate(wall_s)
        elif probe.asynchronous:
            self._pace = self._pace._replace(lead_s=_rest_s(wall_s))
        elif cache == "warm":
            self._pace = self._pace._replace(calls=math.ceil(_SPAN_S / max(wall_s, 1e-7)))
        sample_s = self._pace.lead_s + wall_s * self._pace.calls
        self._round_samples = max(1, min(_MAX_ROUND_SAMPLES, int(_ROUND_S / sample_s)))

    def _find_gate(self, wall_s: float) -> None:
        """Choose the calls of a sample, and a filler long enough to queue them behind."""
        pace = self._pace
        if pace.filler == "none":
            return
        # Whatever the host needs, it needs less than the wall time. If the device still gets there
        # first, the function waits for it, and no filler is long enough.
        trial = pace._replace(filler="spin", lead_s=min(_MAX_LEAD_S, _MIN_LEAD_S + 3 * wall_s))
        best = self._best_of_three(trial)
        self._waits = best.late
        most = 1 if best.late else _MAX_COLD_CALLS if pace.cache == "cold" else _MAX_GPU_CALLS
        # A power of two, so that reruns choose alike, and share the events' own cost alike.
        calls = min(
            most, 2 ** max(0, math.floor(math.log2(_SPAN_S / max(best.time_s, 1e-7)) + 0.5))
        )
        single = best
        while calls > 1:
            lead_s = min(_MAX_LEAD_S, _MIN_LEAD_S + 2 * calls * single.launch_s)
            best = self._best_of_three(trial._replace(calls=calls, lead_s=lead_s))
            if not best.late:
                break
            calls, best = calls // 2, single  # so many launches overflow the driver's queue
        queue_s = 0 if best.late else 2 * best.launch_s
        lead_s = min(_MAX_LEAD_S, max(queue_s, _rest_s(calls * best.time_s)))
        self._pace = pace._replace(calls=calls, lead_s=lead_s)

    def _best_of_three(self, pace: Pace) -> Reading:
        readings = [self._probe.time_device(self._fn, pace) for _ in range(3)]
        best = min(readings, key=lambda reading: (reading.late, reading.time_s))
        return best._replace(launch_s=min(reading.launch_s for reading in readings))

    def take_round(self, index: int) -> None:
        for _ in range(self._round_samples):
            judged = wall = self._probe.time_wall(self._fn, self._pace)
            if self._gated:
                judged = self._probe.time_device(self._fn, self._pace)
            self._samples.append(_Sample(index, judged, wall.time_s))

    @property
    def loaded_s(self) -> float:
        """How long this series has kept the device under real load."""
        pace, spans = self._pace, 2 if self._gated else 1
        filler_s = spans * pace.lead_s if pace.filler == "heavy" else 0
        calls = pace.calls + 1 if self._gated else pace.calls
        return sum(filler_s + calls * sample.judged.time_s for sample in self._samples)

    def half_width(self) -> float:
        """Of the median's interval, as a share of the median."""
        times = [sample.judged.time_s for sample in self._samples]
        by_round = round_medians(times, [sample.round for sample in self._samples])
        middle = statistics.median(by_round.values())
        low, high = interval(middle, list(by_round.values()))
        return (high - low) / 2 / middle

    def timing(self, regime: str, warnings: list[str]) -> Timing:
        rounds, readings, wall_samples = zip(*self._samples, strict=True)
        flags = self._flags(readings)
        return Timing(
            samples=tuple(reading.time_s for reading in readings),
            wall_samples=wall_samples,
            clocks=tuple(reading.clock for reading in readings),
            flags=flags,
            rounds=rounds,
            first_call=self._first_call_s,
            calls_per_sample=self._pace.calls,
            clock_unit=self._probe.clock_unit,
            filler=self._pace.filler,
            cache=self._pace.cache,
            regime=regime,
            warnings=[*self._warnings(flags), *warnings],
        )

    def _flags(self, readings: tuple[Reading, ...]) -> tuple[str, ...]:
        clocks = [reading.clock for reading in readings if _units.known(reading.clock)]
        usual_clock = statistics.median(clocks) if clocks else math.nan
        low, middle, high = statistics.quantiles(
            [reading.time_s for reading in readings], method="inclusive"
        )
        reach = max(_OUTLIER_IQRS * (high - low), _OUTLIER_MIN_SHARE * middle)
        gate_expected = self._pace.filler != "none" and not self._waits

        def flag(reading: Reading) -> str:
            if reading.late and gate_expected:
                return "launch"
            if abs(reading.clock - usual_clock) > self._probe.clock_tolerance * usual_clock:
                return "clock"
            return "" if low - reach <= reading.time_s <= high + reach else "outlier"

        return tuple(map(flag, readings))

    def _warnings(self, flags: tuple[str, ...]) -> list[str]:
        warnings = []
        if self._waits:
            warnings.append(
                "The function waits for the device, or launches more than the driver can queue, "
                "so its device time may include host time. Judge it by wall time."
            )
        elif self._gated and self._pace.filler == "none":
            warnings.append("Without a filler, device time includes launch cost.")
        median_s = statistics.median(sample.judged.time_s for sample in self._samples)
        if self._gated and self._pace.cache == "cold" and median_s < _SHORT_COLD_S:
            warnings.append(
                "With a cold cache each call has its own event pair, which adds about 2.5 µs and "
                "wanders by 0.5 µs between runs. Reruns will differ by more than the interval."
            )
        flagged = [flag for flag in flags if flag]
        if len(flagged) > _WARN_FLAGGED_SHARE * len(flags):
            warnings.append(
                f"{len(flagged)} of {len(flags)} samples were disturbed "
                f"({', '.join(sorted(set(flagged)))}). Stop other work on this machine, and rerun."
            )
        if (half_width := self.half_width()) > _WARN_HALF_WIDTH:
            warnings.append(
                f"The median is known only to ±{_units.percent(half_width)}. "
                "Rerun when the machine is quieter."
            )
        if not any(_units.known(sample.judged.clock) for sample in self._samples):
            warnings.append("The device's clock could not be read. On ROCm, install amdsmi.")
        return warnings


def _rest_s(work_s: float) -> float:
    return max(_MIN_LEAD_S, min(_MAX_REST_S, _REST_RATIO * work_s))
