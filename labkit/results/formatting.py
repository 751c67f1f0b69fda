"""Rows in words, the same in a terminal as in a notebook."""

import numpy as np

from labkit import git, units
from labkit.results.result_rows import Row

STATUS = {"wrong": "wrong", "error": "failed", "oom": "out of memory", "unchecked": "unchecked"}
POOL_FIGURES = ("peak reserved", "efficiency", "fragmentation", "hit rate", "heaps")
NO_CAUSE = "nothing that is recorded"
_MOST_NAMED = 4
_LEAST_PLOTTED_SPAN = 0.15  # so that a steady time looks steady, not like magnified noise


def spread(row: Row) -> str:
    """The median's interval, in the median's unit."""
    if not units.known(row["low_s"]):
        return ""
    per_second = units.time_unit(row["median_s"])[1]
    return "–".join(units.digits(row[end] * per_second) for end in ("low_s", "high_s"))


def speedup_spread(row: Row) -> str:
    if not units.known(row["speedup_low"]):
        return ""
    return f"{units.digits(row['speedup_low'])}–{units.digits(row['speedup_high'])}"


def roofline(row: Row) -> str:
    return units.percent(row["floor_s"] / row["median_s"] if row["median_s"] else 0.0)


def kernels(row: Row) -> str:
    return units.kernels(row["kernels"], row["kernel_s"])


def has_become_wall_time(row: Row) -> bool:
    """Whether its suite asked for device time, which would not have covered the work."""
    return row["metric"] == "wall" and row["settings"].get("metric") == "device"


def remarks(rows: list[Row]) -> list[str]:
    """The rows' reasons and warnings. What holds for several variants is said once."""
    variants: dict[str, dict[str, None]] = {}
    for row in rows:
        for text in filter(None, [row["reason"], *row["warnings"]]):
            variants.setdefault(text, {})[row["variant"]] = None
    count = len({row["variant"] for row in rows})
    return [
        f"{'Every variant' if len(names) == count > _MOST_NAMED else ', '.join(names)}: {text}"
        for text, names in variants.items()
    ]


def conditions(row: Row) -> str:
    """What the row ran on, and what kind of time it gives."""
    environment = row["environment"]  # that of an imported result says less
    versions = environment.get("versions", {})
    threads = environment.get("device_type") != "cuda" and environment.get("threads")
    parts = [
        f"{row['device']}, {plural(threads, 'thread')}" if threads else row["device"],
        *(f"{name} {versions[name]}" for name in ("torch", "diffusers") if name in versions),
        environment.get("driver") and f"driver {environment['driver']}",
        environment.get("commit")
        and f"commit {git.short(environment['commit'])}{'+' if environment.get('dirty') else ''}",
        f"{row['settings'].get('metric', row['metric'])} time per call"
        + (" unless marked" if has_become_wall_time(row) else ""),
    ]
    return " · ".join(filter(None, parts))


def speedup_over_naive(row: Row, what: str) -> str:
    """A replayed policy's speed-up in `what`, "allocate" or "whole"."""
    verdict = row[f"{what}_verdict"]
    return verdict and units.speedup(row[f"{what}_speedup"], verdict)


def pool_figures(row: Row) -> list[str]:
    """Under the headings POOL_FIGURES."""
    shares = [
        f"{row[name]:.1%}" if units.known(row[name]) else units.MISSING
        for name in ("efficiency", "fragmentation", "hit_rate")
    ]
    heaps = str(row["heaps_created"]) if units.known(row["heaps_created"]) else units.MISSING
    return [units.size(row["peak_reserved_bytes"]), *shares, heaps]


def timestamp(time: str) -> str:
    return time[:16].replace("T", " ")


def levels(step: Row) -> str:
    return f"{units.seconds(step['before_s'])} → {units.seconds(step['after_s'])}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def share_of(count: int, total: int, noun: str) -> str:
    """Such as "2 of 6 cases"."""
    return f"{count:,} of {plural(total, noun)}"


def counted(count: int, noun: str, one: str, several: str) -> str:
    """With the verb that agrees: "1 case is", or "2 cases are"."""
    return f"{plural(count, noun)} {one if count == 1 else several}"


def count_heading(noun: str, count: int, most: int, which: str) -> str:
    """Such as "No steps", "1 step" or "The newest 20 of 300 steps"."""
    text = plural(count, noun) if count else f"No {noun}s"
    return f"The {which} {most} of {text}" if count > most else text


def plot_heights(times_s: np.ndarray) -> np.ndarray:
    """From 0 to 1, for a plot without an axis."""
    if not len(logs := np.log(times_s)):
        return logs
    span = max(np.ptp(logs), _LEAST_PLOTTED_SPAN)
    return (0.5 + (logs - (logs.min() + logs.max()) / 2) / span).clip(0, 1)
