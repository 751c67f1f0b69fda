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
        """The number of samples."""
        return len(self.samples)

    @property
    def median(self) -> float:
        """The median time of one call, in seconds."""
        return statistics.median(self.samples)

    @property
    def mean(self) -> float:
        """The mean time of one call, in seconds."""
        return statistics.fmean(self.samples)

    @property
    def min(self) -> float:
        """The time of the fastest sample, in seconds."""
        return min(self.samples)

    @property
    def max(self) -> float:
        """The time of the slowest sample, in seconds."""
        return max(self.samples)

    @property
    def std(self) -> float:
        """The standard deviation of the samples, in seconds."""
        return statistics.stdev(self.samples)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the median, as `(low, high)` in seconds."""
        return interval(self.median, list(round_medians(self.samples, self.rounds).values()))

    @property
    def wall(self) -> float:
        """The median wall time of one call in seconds, launch and synchronization included."""
        return statistics.median(self.wall_samples)


@dataclass(frozen=True, repr=False, kw_only=True)
class Timing(Samples):
    """The result of `measure`. Every time is in seconds, and is for one call.

    The statistics cover all samples, including the flagged ones. `samples`, `wall_samples`,
    `clocks`, `flags` and `rounds` each have one entry for each sample, in the order taken.

    Attributes:
        metric: "device" if the samples are device time, or "wall" if they are wall time.
        warnings: A list of sentences that give reasons to doubt the result.
        first_call: The wall time of the first call, which may have compiled something. It is not
            among the samples.
        kernels: The number of kernels, copies and fills in one call. It is None on a CPU, and if
            the profiler could not count them.
        kernel_time: The sum of those kernels' own times, without the gaps between them. It is None
            when `kernels` is None.
        samples: The time of each sample.
        wall_samples: The wall time of each sample.
        clocks: The device's clock during each sample, in `clock_unit`.
        flags: For each sample, an empty string or the reason why it was disturbed. "clock" means
            that the clock was far from its median, "launch" that the GPU had to wait for the host,
            and "outlier" that the time lies far from the others.
        rounds: The number of the round in which each sample was taken. A round is a group of
            consecutive samples, which the confidence interval counts as one observation.
        calls_per_sample: How many calls each sample averages over.
        clock_unit: The unit of `clocks`. On a CPU, the clock is the rate of a calibration loop.
        filler: The work that ran between samples, which is "spin", "heavy" or "none".
        cache: "warm", or "cold" if the cache was flushed before each call.
        regime: "sustained" if the device was under load for at least 0.3 seconds and half of the
            measurement, and otherwise "burst".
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
