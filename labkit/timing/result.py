"""The result of a measurement."""

import statistics
from dataclasses import dataclass

from labkit import units
from labkit.timing.intervals import interval, round_medians


@dataclass(frozen=True, repr=False, kw_only=True)
class Samples:
    """What a timing measured, and the figures that follow from it."""

    samples: tuple[float, ...]
    wall_samples: tuple[float, ...]
    clocks: tuple[float, ...]
    flags: tuple[str, ...]  # "", or why the sample was disturbed: "clock", "launch", "outlier"
    rounds: tuple[int, ...]

    @property
    def n(self) -> int:
        return len(self.samples)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    @property
    def std(self) -> float:
        return statistics.stdev(self.samples)

    @property
    def interval(self) -> tuple[float, float]:
        """95%, for the median."""
        return interval(self.median, list(round_medians(self.samples, self.rounds).values()))

    @property
    def wall(self) -> float:
        """The median wall time of one call, launch and synchronization included."""
        return statistics.median(self.wall_samples)


@dataclass(frozen=True, repr=False, kw_only=True)
class Timing(Samples):
    """Seconds for one call: device time or wall time, as `metric` says.

    `samples`, `wall_samples`, `clocks`, `flags` and `rounds` run in step, in the order taken. Every
    figure is over all samples, the flagged ones too.
    """

    first_call: float
    metric: str  # "device" or "wall"
    kernels: int | None  # of one call, with its copies and fills; None if it was not profiled
    kernel_time: float | None  # their own times, summed
    calls_per_sample: int
    clock_unit: str
    filler: str
    cache: str
    regime: str  # "burst" or "sustained"
    warnings: list[str]

    def __repr__(self) -> str:
        time = units.seconds
        low, high = self.interval
        kernels = units.kernels(self.kernels, self.kernel_time)
        return "\n".join([
            f"{time(self.median)} {self.metric} time (95%: {time(low)} to {time(high)}), "
            f"wall {time(self.wall)}, first call {time(self.first_call)}",
            *([kernels] if kernels else []),
            f"n={self.n}, mean {time(self.mean)}, min {time(self.min)}, max {time(self.max)}, "
            f"std {time(self.std)}",
            f"{self.regime}, {self.cache} cache, {self.filler} filler",
            *(f"warning: {warning}" for warning in self.warnings),
        ])  # fmt: skip
