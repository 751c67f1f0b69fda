"""`labkit.measure`, and the alternating rounds that it shares with suites."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from labkit import devices, fork
from labkit.errors import FAILURES, InputError, require_choice
from labkit.timing.cpu_probe import CpuProbe
from labkit.timing.gpu.gpu_probe import GpuProbe
from labkit.timing.probe import CACHES, FILLERS, Probe
from labkit.timing.result import Timing
from labkit.timing.series import Series
from labkit.timing.stabilize import choose_filler, settle

# Held by whatever measures, and by whatever draws: either would disturb a measurement.
QUIET = fork.lock()

_T = TypeVar("_T")

_LEAST_ROUNDS = 3  # however slow the function is
# A card's clock drifts by 1% over tenths of a second, and a shorter run sees only one side of that.
_ENOUGH_ROUNDS = 16
_TARGET_HALF_WIDTH = 0.0025  # so that many reruns fall within 1%
# A card's power and thermal control needs a few tenths of a second under load to act.
_SUSTAINED_S, _SUSTAINED_SHARE = 0.3, 0.5


@dataclass(frozen=True)
class Settings:
    filler: str = "auto"
    cache: str = "warm"
    max_time_s: float = 2.0  # for each function

    def __post_init__(self) -> None:
        require_choice("filler", self.filler, ("auto", *FILLERS))
        require_choice("cache", self.cache, CACHES)
        if not isinstance(self.max_time_s, int | float) or not 0 < self.max_time_s < math.inf:
            raise InputError(f"max_time_s must be a positive number, not {self.max_time_s!r}")


def measure(
    fn: Callable[[], object],
    device: devices.DeviceLike = None,
    *,
    filler: str = Settings.filler,
    cache: str = Settings.cache,
    max_time_s: float = Settings.max_time_s,
) -> Timing:
    """Time a function, on a GPU or a CPU, while the device's clock is held steady.

    The function is warmed up and then called many times. On a GPU the result is device time, which
    covers the work on every stream and leaves out the cost of launching it. If device time would
    miss some of the work, as when the function waits for the GPU, the result is wall time and has a
    warning that says why. On a CPU it is always wall time.

    Args:
        fn: The function to time. It is called with no arguments.
        device: The device that the function runs on, such as "cpu", "cuda:1" or a `torch.device`.
            None means the current GPU if there is one, and otherwise the CPU.
        filler: The work that runs between samples, outside the timed span, to keep the device's
            clock steady. "spin" is a busy loop, "heavy" is matrix multiplications, and "none" runs
            nothing. "auto" tries all three once in each process, and takes the best.
        cache: "warm" leaves the device's cache alone. "cold" flushes it before each call.
        max_time_s: How long to take samples for, in seconds. Sampling stops sooner once the median
            is known to ±0.25%, and it always takes at least three rounds of samples.

    Returns:
        A `Timing`, which has the median, its 95% confidence interval and every sample.

    Example:
        >>> a = torch.randn(256, 256)
        >>> timing = labkit.measure(lambda: a @ a, "cpu")
        >>> low_s, high_s = timing.interval
    """
    if not callable(fn):
        raise InputError(f"measure takes a function of no arguments, not {type(fn).__name__}")
    settings = Settings(filler, cache, max_time_s)
    return alone(fn, devices.resolve(device), settings)


def alone(
    fn: Callable[[], object], device: torch.device, settings: Settings, **options: bool
) -> Timing:
    """The options are those of `Series`."""
    with exclusive(device) as probe:
        series = Series(fn, probe, **options)
        series.warm(resolve_filler(probe, settings), settings.cache)
        return alternate([series], probe, settings)[series]


@contextlib.contextmanager
def exclusive(device: torch.device) -> Iterator[Probe]:
    """The device's probe, while no other thread measures or draws."""
    with QUIET, devices.current(device):
        yield _probe_for(device)


def resolve_filler(probe: Probe, settings: Settings) -> str:
    return choose_filler(probe) if settings.filler == "auto" else settings.filler


def alternate(
    candidates: Sequence[Series],
    probe: Probe,
    settings: Settings,
    *,
    between: Callable[[Series], None] = lambda series: None,
    on_error: Callable[[Series, BaseException], None] | None = None,
) -> dict[Series, Timing]:
    """Sample warmed series in turn, so that drift falls on all alike.

    `between` is told whose turn it is. With `on_error`, a series that raises is reported and left
    out.
    """
    steady = settle(probe, resolve_filler(probe, settings))
    warnings = [] if steady else ["The clock did not settle before sampling began."]
    if torch.autograd._profiler_enabled():
        warnings.append("A profiler was running, and slows every op.")
    active, throttles = list(candidates), set[str]()

    def take_turns(order: list[Series], step: Callable[[Series], None]) -> None:
        for series in order:
            try:
                between(series)
                step(series)
            except FAILURES as error:
                if on_error is None:
                    raise
                on_error(series, error)
                active.remove(series)

    take_turns(list(active), Series.find_pace)
    if any(series.why_wall for series in active):
        for series in active:
            series.use_wall_time("another variant's work shows only in wall time")
    start_s, rounds = probe.now_s(), 0
    while active and not _done(active, rounds, probe.now_s() - start_s, settings):
        take_turns(round_order(active, rounds), functools.partial(Series.take_round, index=rounds))
        throttles.update(probe.throttle_reasons())
        rounds += 1

    if throttles:
        warnings.append(
            f"The card lowered its clock during the run: {', '.join(sorted(throttles))}."
        )
    loaded_s = sum(series.loaded_s for series in candidates)
    sustained = loaded_s >= max(_SUSTAINED_S, _SUSTAINED_SHARE * (probe.now_s() - start_s))
    regime = "sustained" if sustained else "burst"
    return {series: series.timing(regime, warnings) for series in active}


def round_order(items: Sequence[_T], round_index: int) -> list[_T]:
    """One round's order. Each item goes first, and follows each other, equally often.

    Plain rotation would always put the same one after an item that leaves the caches cold. These
    are the rows of a Williams square: 0, 1, -1, 2, -2, ... shifted, and for odd counts mirrored.
    """
    count = len(items)
    steps = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    mirror = -1 if count % 2 and round_index // count % 2 else 1
    return [items[(round_index + mirror * step) % count] for step in steps]


def _done(active: Sequence[Series], rounds: int, elapsed_s: float, settings: Settings) -> bool:
    if rounds >= _LEAST_ROUNDS and elapsed_s >= settings.max_time_s * len(active):
        return True
    # Each look is a chance to stop on a lucky streak, and leaves the device idle. So look only when
    # the rounds have doubled.
    return (
        rounds >= _ENOUGH_ROUNDS
        and rounds.bit_count() == 1
        and all(series.half_width() <= _TARGET_HALF_WIDTH for series in active)
    )


@functools.cache
def _probe_for(device: torch.device) -> Probe:
    with torch.inference_mode(False):
        return GpuProbe(device) if device.type == "cuda" else CpuProbe()
