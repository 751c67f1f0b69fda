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


class Reading(NamedTuple):
    time_s: float  # for one call
    clock: float  # in the probe's unit; NaN where the device does not tell
    late: bool = False  # the device reached the work before the host had queued all of it
    launch_s: float = 0.0  # the host's time to queue all the calls


class Probe(Protocol):
    clock_unit: str
    clock_tolerance: float  # how far a clock may stray before it counts as changed
    asynchronous: bool  # whether device time and wall time differ

    def now_s(self) -> float: ...

    def synchronize(self) -> None: ...

    def time_device(self, fn: Callable[[], object], pace: Pace) -> Reading: ...

    def time_wall(self, fn: Callable[[], object], pace: Pace) -> Reading: ...

    def reference_work(self) -> object:
        """A short fixed job, whose time shows what a filler does to this device."""

    def throttle_reasons(self) -> tuple[str, ...]: ...
