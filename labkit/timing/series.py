"""One function's samples: how they are paced, and what is made of them."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from labkit import units
from labkit.timing import noise
from labkit.timing.probe import Activity, Pace, Probe, Reading
from labkit.timing.result import Timing

# An event pair wanders by 0.6 µs. Over this span that is 0.3%, and the span is still too short to
# pull a card down to its power limit.
_SPAN_S = 200e-6
# Drivers queue about a thousand launches, and then block the host.
_MAX_GPU_CALLS = 64
_MAX_SPACED_CALLS = 16  # each pays for a flush or a reset
_MIN_LEAD_S = 1e-3
_MAX_LEAD_S = 0.25
# Rest this many times the work's length between samples, up to a limit, so that a GPU's power draw
# stays under its cap.
_REST_RATIO, _MAX_REST_S = 8, 0.03
_ROUND_S, _MAX_ROUND_SAMPLES = 0.03, 8
_SLOW_CALL_S = 0.1  # long enough to be its own warm-up
_OUTLIER_IQRS, _OUTLIER_MIN_SHARE = 3, 0.05
_SHORT_COLD_S = 20e-6  # below this, an event pair's own cost is over a tenth
_PROFILED_S, _MAX_PROFILED_CALLS = 0.01, 9
# No launch takes the host this long. A call that does, for so little on the GPU, computes there.
_MOST_LAUNCH_S, _MOST_LAUNCH_RATIO = 2e-3, 10
_SHORT_KERNEL_S = 50e-6  # longer ones hardly notice a microsecond more for each launch
_HOLD_SHARES = (0.0, *(percent / 100 for percent in range(44, 100, 4)))


class _Sample(NamedTuple):
    round: int
    judged: Reading  # device time, or wall time where that is the metric
    wall_s: float


class Series:
    """Creating one makes the function's first call.

    A `trusted` function is labkit's own, and known to work on the current stream alone. It is not
    profiled, which saves a tuning run much time.
    """

    def __init__(
        self, fn: Callable[[], object], probe: Probe, *, wall: bool = False, trusted: bool = False
    ) -> None:
        self._fn, self._probe, self._trusted = fn, probe, trusted
        self._gated = probe.asynchronous and not wall
        self._pace = Pace("none")
        self._wall_s = math.nan
        self._waits = False
        self._activity: Activity | None = None
        self._samples: list[_Sample] = []
        self.why_wall = ""  # why device time would not cover its work
        probe.synchronize()
        start_s = probe.now_s()
        self.first_output = fn()
        probe.synchronize()
        self._first_call_s = probe.now_s() - start_s

    def warm(self, filler: str, cache: str, reset: Callable[[], object] | None = None) -> None:
        """Call until compiling and capturing are over."""
        self.first_output = None
        probe, idle = self._probe, Pace("none", reset=reset)
        wall_s = probe.time_wall(self._fn, idle).time_s
        if wall_s < _SLOW_CALL_S or probe.asynchronous:
            wall_s = min(probe.time_wall(self._fn, idle).time_s for _ in range(3))
        self._pace, self._wall_s = Pace(filler, cache, reset=reset), wall_s

    def find_pace(self) -> None:
        """Once it is warm and the clock has settled. It starts a new set of samples."""
        probe, wall_s, cache = self._probe, self._wall_s, self._pace.cache
        self._pace = self._pace._replace(calls=1, joins=False, hold_s=0.0)
        self._samples.clear()
        if self._gated:
            if not self._trusted:
                self._profile()
            self._find_gate()
        elif probe.asynchronous:
            self._pace = self._pace._replace(lead_s=_rest_s(wall_s))
        elif cache == "warm":
            calls = math.ceil(_SPAN_S / max(wall_s, 1e-7))
            self._pace = self._pace._replace(calls=self._capped(calls))

    def use_wall_time(self, reason: str) -> None:
        if self._gated:
            self._gated, self.why_wall = False, self.why_wall or reason
            self._pace = self._pace._replace(calls=1, lead_s=_rest_s(self._wall_s))

    def _capped(self, calls: int) -> int:
        return min(calls, _MAX_SPACED_CALLS) if self._pace.is_spaced else calls

    def _profile(self) -> None:
        """Find where the function works, and so whether device time can cover it."""
        calls = max(2, min(_MAX_PROFILED_CALLS, int(_PROFILED_S / self._wall_s)))
        lead_s = min(_MAX_LEAD_S, _MIN_LEAD_S + 3 * calls * self._wall_s)
        filler = "heavy" if self._pace.filler == "heavy" else "spin"
        pace = self._pace._replace(filler=filler, calls=calls, lead_s=lead_s)
        # Now and then a trace loses records.
        seen = self._probe.activity(self._fn, pace) or self._probe.activity(self._fn, pace)
        self._activity = seen
        if seen is None:
            self.why_wall = "the profiler could not show where the call works"
        elif not seen.kernels:
            self.why_wall = "the call runs nothing on the GPU"
        elif seen.on_other_gpu:
            self.why_wall = "the call uses another GPU"
        elif seen.unjoined and not self._probe.sees_all_streams:
            self.why_wall = "the call leaves work on a stream that this driver cannot time"
        elif seen.unjoined:
            # In that trace its kernels ran beside the filler, which slowed them.
            joined = self._probe.activity(self._fn, pace._replace(joins=True)) or seen
            self._activity = seen._replace(kernel_s=joined.kernel_s)
            # Calls on one stream follow each other without any help.
            self._pace = self._pace._replace(joins=seen.streams > 1 or pace.is_spaced)

    def _find_gate(self) -> None:
        """Choose the calls of a sample, and a filler long enough to queue them behind."""
        pace, wall_s = self._pace, self._wall_s
        if pace.filler == "none":
            return
        # Whatever the host needs, it needs less than the wall time. If the device still gets there
        # first, the function waits for it, and no filler is long enough.
        trial = pace._replace(filler="spin", lead_s=min(_MAX_LEAD_S, _MIN_LEAD_S + 3 * wall_s))
        best = self._best_of_three(trial)
        self._waits = best.late
        if self._activity is not None:
            self.why_wall = self.why_wall or _why_host_bound(best, self._activity.kernels)
        most = 1 if best.late or self.why_wall else self._capped(_MAX_GPU_CALLS)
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
        seen = self._activity or Activity(0, 0)
        has_short_kernels = best.time_s < seen.kernels * _SHORT_KERNEL_S
        if seen.unjoined and has_short_kernels and not (pace.joins or self.why_wall):
            self._find_hold(calls * best.time_s)

    def _find_hold(self, span_s: float) -> None:
        """While the closing event waits, each launch on some side streams takes 1.4 µs longer.

        So it is asked for when the work is nearly over. It can never fire before the work ends,
        which makes the shortest reading the truest.
        """
        paces = [self._pace._replace(hold_s=share * span_s) for share in _HOLD_SHARES]
        self._pace = min(
            paces,
            key=lambda pace: statistics.median(
                self._probe.time_device(self._fn, pace).time_s for _ in range(3)
            ),
        )

    def _best_of_three(self, pace: Pace) -> Reading:
        readings = [self._probe.time_device(self._fn, pace) for _ in range(3)]
        best = min(readings, key=lambda reading: (reading.late, reading.time_s))
        return best._replace(launch_s=min(reading.launch_s for reading in readings))

    def take_round(self, index: int) -> None:
        sample_s = self._pace.lead_s + self._wall_s * self._pace.calls
        for _ in range(max(1, min(_MAX_ROUND_SAMPLES, int(_ROUND_S / sample_s)))):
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
        return noise.half_width(*self._times_and_rounds())

    def _times_and_rounds(self) -> tuple[list[float], list[int]]:
        samples = self._samples
        return [each.judged.time_s for each in samples], [each.round for each in samples]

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
            metric="device" if self._gated else "wall",
            kernels=None if self._activity is None else self._activity.kernels,
            kernel_time=None if self._activity is None else self._activity.kernel_s,
            calls_per_sample=self._pace.calls,
            clock_unit=self._probe.clock_unit,
            filler=self._pace.filler,
            cache=self._pace.cache,
            regime=regime,
            warnings=[*self._warnings(flags), *warnings],
        )

    def _flags(self, readings: tuple[Reading, ...]) -> tuple[str, ...]:
        clocks = [reading.clock for reading in readings if units.known(reading.clock)]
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
        if self.why_wall:
            warnings.append(f"This is wall time, because {self.why_wall}.")
        elif self._gated and self._pace.filler == "none":
            warnings.append("Without a filler, device time includes launch cost.")
        median_s = statistics.median(sample.judged.time_s for sample in self._samples)
        if self._gated and self._pace.cache == "cold" and median_s < _SHORT_COLD_S:
            warnings.append(
                "With a cold cache each call has its own event pair, which adds about 2.5 µs. "
                "The kernels' own time does not include that."
            )
        warnings += noise.warnings(*self._times_and_rounds(), flags)
        if not any(units.known(sample.judged.clock) for sample in self._samples):
            warnings.append("The device's clock could not be read. On ROCm, install amdsmi.")
        return warnings


def _why_host_bound(reading: Reading, kernels: int) -> str:
    if reading.late:
        return "the call waits for the GPU, or launches more than the driver can queue"
    if reading.launch_s > max(kernels * _MOST_LAUNCH_S, _MOST_LAUNCH_RATIO * reading.time_s):
        return "the call does most of its work on the host"
    return ""


def _rest_s(work_s: float) -> float:
    return max(_MIN_LEAD_S, min(_MAX_REST_S, _REST_RATIO * work_s))
