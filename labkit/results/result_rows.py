"""A row is one variant's result on one case. The runner, the store and every view share it."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from labkit.timing.result import Samples, Timing

Row = dict[str, Any]

TEXT = (
    "id", "run", "measurement", "measured_at", "suite", "case", "variant", "baseline", "code_hash",
    "status", "reason", "metric", "regime", "cache", "filler", "clock_unit",
)  # fmt: skip
NUMBERS = (
    "median_s", "low_s", "high_s", "mean_s", "min_s", "max_s", "std_s", "wall_s", "first_call_s",
    "kernel_s", "kernels", "floor_s", "flops", "moved_bytes", "error", "peak_bytes",
)  # fmt: skip
COUNTS = ("n", "calls_per_sample")
# The nested columns that a result may lack, each with the type of its empty value.
OPTIONAL: dict[str, type] = {
    "settings": dict, "ceilings": dict, "best_setting": dict, "tuning": list,
}  # fmt: skip
NESTED = ("params", *OPTIONAL, "warnings")
# Worked out on reading: each rate's column, the count that it is of, and how many make one unit.
RATES = {"tflop_per_s": ("flops", 1e12), "gb_per_s": ("moved_bytes", 1e9)}
FAILED = ("wrong", "error")  # the statuses that fail a run, whatever it is held against
TIMED = ("ok", "unchecked")
SAMPLES = ("samples_s", "wall_samples_s", "clocks", "flags", "rounds")
FROM_RUN = ("device", "note", "environment")
# Under a schedule this variable names the report, and so does its runs' environment.
SCHEDULED = "LABKIT_SCHEDULED"

_FIRST = ("case", "variant", "status", "median_s")
_COLUMNS = tuple(dict.fromkeys(_FIRST + NUMBERS + COUNTS + TEXT + NESTED + FROM_RUN + SAMPLES))


def blank() -> Row:
    """The fields of a variant that has not been timed."""
    return {
        **dict.fromkeys(TEXT, ""),
        **dict.fromkeys(NUMBERS, math.nan),
        **dict.fromkeys(COUNTS, 0),
        **{name: [] for name in ("warnings", *SAMPLES)},
        **{name: empty() for name, empty in OPTIONAL.items()},
    }


def sampled(samples: Samples) -> Row:
    low_s, high_s = samples.interval
    return {
        "median_s": samples.median,
        "low_s": low_s,
        "high_s": high_s,
        "mean_s": samples.mean,
        "min_s": samples.min,
        "max_s": samples.max,
        "std_s": samples.std,
        "wall_s": samples.wall,
        "n": samples.n,
        "samples_s": list(samples.samples),
        "wall_samples_s": list(samples.wall_samples),
        "clocks": list(samples.clocks),
        "flags": list(samples.flags),
        "rounds": list(samples.rounds),
    }


def timed(timing: Timing) -> Row:
    return sampled(timing) | {
        "first_call_s": timing.first_call,
        "kernel_s": math.nan if timing.kernel_time is None else timing.kernel_time,
        "kernels": math.nan if timing.kernels is None else float(timing.kernels),
        "metric": timing.metric,
        "calls_per_sample": timing.calls_per_sample,
        "regime": timing.regime,
        "cache": timing.cache,
        "filler": timing.filler,
        "clock_unit": timing.clock_unit,
    }


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def frame(rows: Iterable[Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=list(_COLUMNS))
    for name, (count, unit) in RATES.items():
        counts, times_s = table[count].astype(float), table["median_s"].astype(float)
        rates = (counts / times_s / unit).where((counts > 0) & (times_s > 0))
        table.insert(table.columns.get_loc("floor_s"), name, rates)
    return table


def with_command(table: pd.DataFrame, command: str) -> pd.DataFrame:
    table.attrs["labkit"] = {"command": command, "rows": len(table)}
    return table


def command_of(table: pd.DataFrame) -> str:
    """Empty for a selection of the rows, which inherits a command that would not give it."""
    source = table.attrs.get("labkit", {})
    return source["command"] if source.get("rows") == len(table) else ""


def without_nan(value: Any) -> Any:
    """`value` as JSON can hold it: what is not finite becomes None."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
