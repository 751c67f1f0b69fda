"""What the timer needs from a device. Tests stand a fake clock in for it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

FILLERS = ("spin", "heavy", "none")  # by preference, where they measure alike
CACHES = ("warm", "cold")


class Pace(NamedTuple):
    """How one sample is taken."""

    filler: str
    cache: str = "warm"
    calls: int = 1
    lead_s: float = 1e-3  # how long the filler runs first
    reset: Callable[[], object] | None = None  # undoes a call's changes before the next, untimed
    joins: bool = False  # all streams are joined after each call
    hold_s: float = 0.0  # how far into the work the host asks for the event that ends it

    @property
    def is_spaced(self) -> bool:
        """Whether untimed work lies between the calls, so that each is timed on its own."""
        return self.cache == "cold" or self.reset is not None


class Reading(NamedTuple):
    time_s: float  # for one call
    clock: float  # in the probe's unit; NaN where the device does not tell
    late: bool = False  # the device reached the work before the host had queued all of it
    launch_s: float = 0.0  # the host's time to queue all the calls


class Activity(NamedTuple):
    """What one call runs on a GPU. Copies and fills count as kernels."""

    kernels: int
    kernel_s: float  # their own times, summed
    streams: int = 1  # over several calls
    unjoined: bool = False  # some of it is not ordered with the current stream
    on_other_gpu: bool = False


class Probe(Protocol):
    clock_unit: str
    clock_tolerance: float  # how far a clock may stray before it counts as changed
    asynchronous: bool  # whether device time and wall time differ
    sees_all_streams: bool

    def now_s(self) -> float: ...

    def synchronize(self) -> None: ...

    def time_device(self, fn: Callable[[], object], pace: Pace) -> Reading: ...

    def time_wall(self, fn: Callable[[], object], pace: Pace) -> Reading: ...

    def activity(self, fn: Callable[[], object], pace: Pace) -> Activity | None:
        """None if the profiler cannot tell."""

    def reference_work(self) -> object:
        """A short fixed job, whose time shows what a filler does to this device."""

    def throttle_reasons(self) -> tuple[str, ...]: ...
