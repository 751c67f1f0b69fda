"""Samples on the CPU, whose clock is read by timing a calibration loop."""

import contextlib
import ctypes
import functools
import itertools
import time
from collections.abc import Callable

import torch

from labkit import devices
from labkit.timing.probe import Pace, Reading

_CALIBRATION_TURNS = 10_000  # about 0.1 ms: short enough to seldom be preempted
_FLUSH_BYTES = 2**27  # more than the last-level cache that one core can reach
_OMP_PAUSE_SOFT = 1
_IDLE_GPU_S = 50e-6  # asking an idle GPU whether it is done takes less


class CpuProbe:
    # An interpreted loop takes an unknown number of cycles, so this follows the clock without
    # being in MHz. It also falls when a neighbour takes the core's other thread.
    clock_unit = "loops/µs"
    clock_tolerance = 0.10
    asynchronous = False
    sees_all_streams = True

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self._matrix = torch.randn(192, 192, generator=generator, dtype=torch.float32, device="cpu")

    def now_s(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        devices.synchronize_gpus()

    def time_wall(self, fn: Callable[[], object], pace: Pace) -> Reading:
        # Unstabilized, the function must meet the core as it was left, not warmed by a reading.
        clocks = [] if pace.filler == "none" else [_clock()]
        self._fill(pace)
        total_s = 0.0
        for calls in [1] * pace.calls if pace.is_spaced else [pace.calls]:
            if pace.reset is not None:
                pace.reset()
                self.synchronize()
            if pace.cache == "cold":
                self._flush_buffer().add_(1)  # reads too: a plain fill may bypass the cache
            start_s = time.perf_counter()
            for _ in itertools.repeat(None, calls):
                fn()
            total_s += time.perf_counter() - start_s + self._gpu_wait_s()
        clocks.append(_clock())
        return Reading(total_s / pace.calls, sum(clocks) / len(clocks))

    time_device = time_wall

    def activity(self, fn: Callable[[], object], pace: Pace) -> None:
        return None

    def reference_work(self) -> object:
        return self._matrix @ self._matrix

    def throttle_reasons(self) -> tuple[str, ...]:
        return ()

    def _gpu_wait_s(self) -> float:
        """Work that a function starts on a GPU counts on the CPU's clock too."""
        if not torch.cuda.is_initialized():
            return 0.0
        start_s = time.perf_counter()
        self.synchronize()
        wait_s = time.perf_counter() - start_s
        return wait_s if wait_s > _IDLE_GPU_S else 0.0

    def _fill(self, pace: Pace) -> None:
        until_s = time.perf_counter() + (0 if pace.filler == "none" else pace.lead_s)
        while time.perf_counter() < until_s:
            if pace.filler == "heavy":  # keeps all of torch's threads awake, not only this one
                self.reference_work()

    @staticmethod
    @functools.cache
    def _flush_buffer() -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cpu")


def release_thread_pool() -> None:
    """End the calling thread's OpenMP workers, before another thread measures. They restart on use.

    Each thread that runs torch ops gets a pool of its own. With more workers than cores, GNU OpenMP
    puts them to sleep between ops, and waking them doubles the time of a small matmul.
    """
    threads = torch.get_num_threads()
    with contextlib.suppress(OSError, AttributeError):  # a build without OpenMP 5
        openmp = ctypes.CDLL(torch._C.__file__)  # finds the runtime that torch is linked to
        openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        openmp.omp_set_num_threads(threads)  # pausing forgets it


def _clock() -> float:
    def loop_s() -> float:
        start_s = time.perf_counter()
        for _ in itertools.repeat(None, _CALIBRATION_TURNS):
            pass
        return time.perf_counter() - start_s

    return _CALIBRATION_TURNS / min(loop_s(), loop_s()) / 1e6
