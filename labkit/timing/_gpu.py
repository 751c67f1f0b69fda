"""Samples on a CUDA or ROCm device.

The filler doubles as the gate: while it runs, the host queues the timed calls behind it, so the
device meets no launch gap. It ends by itself rather than waiting for the host, so a function that
synchronizes or compiles cannot deadlock it.
"""

import math
import time
from collections.abc import Callable

import torch

from labkit import _device
from labkit.timing._card import open_card
from labkit.timing._probe import Pace, Reading

_HEAVY_SIDE = 4096  # enough tiles to fill every multiprocessor
_REFERENCE_SIDE = 1024
_SIZING_CALLS = 8
_MIN_FLUSH_BYTES = 2**27  # AMD cards report their L2, but not the larger cache behind it


class GpuProbe:
    """Use with `device` current."""

    clock_unit = "MHz"
    clock_tolerance = 0.03
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._card = open_card(device)
        self._stamps = None
        if _device.runs_triton(device) and not _device.is_rocm():
            from labkit.timing._stamps_triton import Stamps

            self._stamps = Stamps(device)
        self._events: list[torch.cuda.Event] = []
        generator = torch.Generator(device).manual_seed(0)
        self._matrix = torch.randn(
            _HEAVY_SIDE, _HEAVY_SIDE, generator=generator, device=device, dtype=torch.float16
        )
        self._corner = self._matrix[:_REFERENCE_SIDE, :_REFERENCE_SIDE]
        self._heavy_s = self._seconds(self._heavy)
        self._spin_hz = 2**22 / self._seconds(lambda: torch.cuda._sleep(2**22))

    def now_s(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def time_device(self, fn: Callable[[], object], pace: Pace) -> Reading:
        cold = pace.cache == "cold"
        spans, calls = (pace.calls, 1) if cold else (1, pace.calls)
        events = self._take_events(2 * spans + 1)
        opened, pairs = events[-1], list(zip(events[:-1:2], events[1::2], strict=True))
        flush = self._flush_buffer() if cold else None
        self.synchronize()
        start_s = time.perf_counter()
        self._fill(pace)
        opened.record()
        self._stamp(0)
        for start, end in pairs:
            if flush is not None:
                flush.zero_()
            start.record()
            for _ in range(calls):
                fn()
            end.record()
        self._stamp(1)
        late, launch_s = opened.query(), time.perf_counter() - start_s
        clock = self._clock()
        total_ms = sum(start.elapsed_time(end) for start, end in pairs)
        return Reading(total_ms / 1e3 / pace.calls, clock, late, launch_s)

    def time_wall(self, fn: Callable[[], object], pace: Pace) -> Reading:
        self._fill(pace)
        if pace.cache == "cold":
            self._flush_buffer().zero_()
        self._stamp(0)
        self.synchronize()
        start_s = time.perf_counter()
        fn()
        self.synchronize()
        time_s = time.perf_counter() - start_s
        self._stamp(1)
        return Reading(time_s, self._clock())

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
