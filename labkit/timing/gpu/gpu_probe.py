"""Samples on a CUDA or ROCm device.

The filler doubles as the gate: while it runs, the host queues the timed calls behind it, so the
device meets no launch gap. It ends by itself rather than waiting for the host, so a function that
synchronizes or compiles cannot deadlock it.
"""

import math
import random
import statistics
import time
from collections.abc import Callable

import torch

from labkit import devices
from labkit.timing.gpu import kernel_trace
from labkit.timing.gpu.card import open_card
from labkit.timing.gpu.streams import open_streams
from labkit.timing.probe import Activity, Pace, Reading

_HEAVY_SIDE = 4096  # enough tiles to fill every multiprocessor
_REFERENCE_SIDE = 1024
_SIZING_CALLS = 8
_MIN_FLUSH_BYTES = 2**27  # AMD cards report their L2, but not the larger cache behind it
# An event on all streams fires up to 6 µs after one on the current stream, even if the others idle.
_IDLE_STREAMS_MS = 20e-3
_MOST_SPACERS = 3
_PAIR_COST_CALLS, _PAIR_COST_TRIALS = 16, 5


class GpuProbe:
    """Use with `device` current."""

    clock_unit = "MHz"
    clock_tolerance = 0.03
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._card = open_card(device)
        self._stamps = None
        if devices.has_triton(device) and not devices.is_rocm():
            from labkit.timing.gpu.clock_kernel import Stamps

            self._stamps = Stamps(device)
        self._events: list[torch.cuda.Event] = []
        self._streams = open_streams()
        self.sees_all_streams = self._streams is not None
        self._random = random.Random(0)
        self._marker = torch.zeros(1, dtype=torch.int16, device=device)
        generator = torch.Generator(device).manual_seed(0)
        self._matrix = torch.randn(
            _HEAVY_SIDE, _HEAVY_SIDE, generator=generator, device=device, dtype=torch.float16
        )
        self._corner = self._matrix[:_REFERENCE_SIDE, :_REFERENCE_SIDE]
        self._heavy_s = self._seconds(self._heavy)
        self._spin_hz = 2**22 / self._seconds(lambda: torch.cuda._sleep(2**22))
        self._pair_cost_s: float | None = None

    def now_s(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        devices.synchronize_gpus()

    def time_device(self, fn: Callable[[], object], pace: Pace) -> Reading:
        if pace.reset is None or pace.cache == "cold" or pace.filler == "none":
            return self._time_spans(fn, pace)
        # A call that works in place must not look slower than one that needs no reset.
        if self._pair_cost_s is None:
            self._pair_cost_s = self._measure_pair_cost_s()
        reading = self._time_spans(fn, pace)
        return reading._replace(time_s=max(reading.time_s - self._pair_cost_s, reading.time_s / 4))

    def _time_spans(self, fn: Callable[[], object], pace: Pace) -> Reading:
        spans, calls = (pace.calls, 1) if pace.is_spaced else (1, pace.calls)
        events = self._take_events(2 * spans + 1)
        opened, pairs = events[-1], list(zip(events[:-1:2], events[1::2], strict=True))
        prepare, streams = self._preparation(pace), self._streams
        outputs = []
        self.synchronize()
        start_s = time.perf_counter()
        self._fill(pace)
        opened.record()
        self._stamp(0)
        for start, end in pairs:
            prepare()
            start.record()
            if streams is not None:
                streams.wait(start)  # or other streams would work during the filler
            for _ in range(calls):
                # A cold time depends on where the output lies, so each call gets another place.
                outputs.append(fn()) if pace.cache == "cold" else fn()
                self._join(pace)
            end.record()
        if is_held := pace.hold_s > 0 and not opened.query():
            _wait_past(opened, pace.hold_s)
        finished = end if streams is None else streams.finished()
        self._stamp(1)
        late, launch_s = not is_held and opened.query(), time.perf_counter() - start_s
        clock = self._clock()
        total_ms = sum(start.elapsed_time(end) for start, end in pairs)
        if (elsewhere_ms := end.elapsed_time(finished)) > _IDLE_STREAMS_MS:
            total_ms += elsewhere_ms
        return Reading(total_ms / 1e3 / pace.calls, clock, late, launch_s)

    def time_wall(self, fn: Callable[[], object], pace: Pace) -> Reading:
        self._fill(pace)
        self._preparation(pace)()
        self._stamp(0)
        self.synchronize()
        start_s = time.perf_counter()
        fn()
        self.synchronize()
        time_s = time.perf_counter() - start_s
        self._stamp(1)
        return Reading(time_s, self._clock())

    def activity(self, fn: Callable[[], object], pace: Pace) -> Activity | None:
        prepare = self._preparation(pace)

        def queue() -> None:
            self._fill(pace)
            for _ in range(pace.calls):
                prepare()
                self._mark()
                self._join(pace)
                fn()
                self._join(pace)
                self._mark()

        self._mark()  # loads it now
        self.synchronize()
        return kernel_trace.activity(kernel_trace.trace(queue), pace.calls)

    def reference_work(self) -> object:
        return self._corner @ self._corner

    def throttle_reasons(self) -> tuple[str, ...]:
        return self._card.throttle_reasons()

    def _fill(self, pace: Pace) -> None:
        if pace.filler == "spin":
            torch.cuda._sleep(int(pace.lead_s * self._spin_hz))
        elif pace.filler == "heavy":
            for _ in range(math.ceil(pace.lead_s / self._heavy_s)):
                self._heavy()

    def _preparation(self, pace: Pace) -> Callable[[], None]:
        """What is queued before each span."""
        flush = self._flush_buffer() if pace.cache == "cold" else None

        def prepare() -> None:
            # A cold launch takes 0.4 µs more at every other place in the driver's queue. With a
            # fixed number of launches between them, all the timed ones would get the same kind.
            for _ in range(self._random.randint(0, _MOST_SPACERS) if pace.is_spaced else 0):
                torch.cuda._sleep(0)
            if pace.reset is not None:
                pace.reset()
            if flush is not None:
                flush.zero_()

        return prepare

    def _join(self, pace: Pace) -> None:
        if pace.joins and self._streams is not None:
            self._streams.join()

    def _mark(self) -> None:
        """A kernel that nobody else is likely to run."""
        self._marker.heaviside_(self._marker)

    def _measure_pair_cost_s(self) -> float:
        """How much longer a kernel reads between events of its own than in a row of its kind."""
        in_a_row = Pace("spin", calls=4 * _PAIR_COST_CALLS, lead_s=4e-3)
        spaced = in_a_row._replace(calls=_PAIR_COST_CALLS, reset=self._mark)
        return statistics.median(
            self._time_spans(self._mark, spaced).time_s
            - self._time_spans(self._mark, in_a_row).time_s
            for _ in range(_PAIR_COST_TRIALS)
        )

    def _heavy(self) -> torch.Tensor:
        return torch.mm(self._matrix, self._matrix)

    def _stamp(self, which: int) -> None:
        if self._stamps is not None:
            self._stamps.take(which)

    def _clock(self) -> float:
        """The clock over the span just queued. Waits for that span."""
        if self._stamps is not None:
            self.synchronize()
            return self._stamps.mhz()
        mhz = self._card.clock_mhz()  # asked while the work may still be running
        self.synchronize()
        return mhz

    def _flush_buffer(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        words = max(_MIN_FLUSH_BYTES, 2 * l2_bytes) // 4
        return torch.empty(words, dtype=torch.int32, device=self._device)

    def _take_events(self, count: int) -> list[torch.cuda.Event]:
        while len(self._events) < count:
            self._events.append(torch.cuda.Event(enable_timing=True))
        return self._events[:count]

    def _seconds(self, fn: Callable[[], object]) -> float:
        """Roughly, to size the fillers."""
        start, end = self._take_events(2)
        for _ in range(_SIZING_CALLS):  # the first load libraries and wake the clock
            fn()
        start.record()
        for _ in range(_SIZING_CALLS):
            fn()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / _SIZING_CALLS


def _wait_past(event: torch.cuda.Event, time_s: float) -> None:
    event.synchronize()
    until_s = time.perf_counter() + time_s
    while time.perf_counter() < until_s:  # a sleep would overshoot by more than this lasts
        pass
