"""A history as HTML. All that users named is escaped."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from labkit import units
from labkit.gc_pause import in_bulk
from labkit.results import formatting
from labkit.results.history.series import History, Series
from labkit.results.store import run_index
from labkit.ui import markup
from labkit.ui.figures.timeline import timeline

_EMPTY = "No results are recorded here yet. Every Rerun, and every labkit run, adds a point."
_MOST_STEPS, _MOST_TRENDS, _MOST_PLOTS = 20, 100, 12
_SPARK_RUNS, _SPARK_WIDTH, _SPARK_HEIGHT = 60, 150, 22

Group = list[Series]  # the variants of one case on one device


@in_bulk()
def groups(history: History) -> list[Group]:
    """What needs a look comes first."""
    found: dict[tuple[str, ...], Group] = {}
    for series in history.series:
        key = series.suite, series.device, series.case, series.metric, series.settings
        found.setdefault(key, []).append(series)
    return [sorted(group, key=lambda series: series.number) for group in found.values()]


def title(group: Group) -> str:
    return f"{group[0].suite}: {group[0].label} on {group[0].device}"


def outputs(history: History, by: str, plots: int | None = None) -> Iterator[dict[str, Any]]:
    if not (found := groups(history)):
        yield {"text/html": markup.style() + markup.muted(_EMPTY)}
        return
    heading = formatting.count_heading("case", len(found), _MOST_TRENDS, "first")
    yield {
        "text/html": f'{markup.style()}<div class="{markup.ROOT}">{about(history)}'
        f'{steps(history)}<div class="lk-title">{heading}</div>'
        f"{trends(history, found[:_MOST_TRENDS])}</div>"
    }
    for group in found[: plots or _MOST_PLOTS]:
        yield timeline(history, group, title(group), by)


def about(history: History) -> str:
    points = history.points
    devices = len({series.device for series in history.series})
    counts = {"time": len(points), "run": points["whole"].nunique(), "device": devices}
    text = "{} from {} on {}".format(*map(formatting.plural, counts.values(), counts))
    if len(points):
        days = (pick(points["measured_at"])[:10] for pick in (min, max))
        text += f", {' to '.join(dict.fromkeys(days))}"
    return f'<div class="lk-about"><b>{escape(text)}</b></div>'


def steps(history: History, most: int = _MOST_STEPS, among: Sequence[Series] | None = None) -> str:
    found = history.newest_steps(most, among)
    heading = (
        formatting.count_heading("step", history.step_count, most, "newest")
        if among is None
        else ""
    )
    heading = heading and f'<div class="lk-title">{heading}</div>'
    if not found:
        return heading + markup.muted("No time has moved to another level and stayed there.")
    rows = (
        [
            _named(f"{step['suite']}: {step['label']}", f"{step['variant']} on {step['device']}"),
            f"{_change(step['change'])}<br>{markup.muted(formatting.levels(step))}",
            f"{escape(formatting.timestamp(step['measured_at']))}<br>"
            + markup.muted(f"run {step['run'][: run_index.SHOWN_CHARS]}"),
            "<br>".join(map(escape, step["changed"])) or markup.muted(formatting.NO_CAUSE),
        ]
        for step in found
    )
    return heading + markup.text_grid(["case", "step", "since, UTC", "what else changed"], rows)


def trends(history: History, listed: Sequence[Group]) -> str:
    rows = (
        [
            _named(f"{series.suite}: {series.label}", series.device) if not index else "",
            markup.dot(index) + escape(series.variant),
            _spark(history.times_s(series)[-_SPARK_RUNS:], markup.colour(index)),
            str(series.stop - series.start),
            markup.tag(formatting.STATUS.get(series.status, "failed"), "bad")
            if series.is_failing
            else units.seconds(series.latest_s),
            f"{_change(series.change)} {markup.muted(series.stepped_at[:10])}"
            if series.stepped_at
            else "",
        ]
        for group in listed
        for index, series in enumerate(group)
    )
    return markup.text_grid(["case", "variant", "trend", "runs", "latest", "last step"], rows)


def _spark(times_s: np.ndarray, colour: str) -> str:
    if not len(times_s):
        return ""
    xs = np.linspace(_SPARK_WIDTH - 3, 3, len(times_s))[::-1]
    ys = 3 + (1 - formatting.plot_heights(times_s)) * (_SPARK_HEIGHT - 6)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return (
        f'<svg class="lk-spark" width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}">'
        f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.3"/>'
        f'<circle cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="2.2" fill="{colour}"/></svg>'
    )


def _named(name: str, detail: str) -> str:
    return f"<b>{escape(name)}</b><br>{markup.muted(detail)}"


def _change(share: float) -> str:
    return markup.tag(units.change(share), "slower" if share > 0 else "faster")
