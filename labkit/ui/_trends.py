"""A history as HTML and as figures. All that users named is escaped."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go

from labkit import _units
from labkit.results import _runs, _words
from labkit.results._history import History, Series, shown
from labkit.ui import _html, _plot

_EMPTY = "No results are recorded here yet. Every Rerun, and every labkit run, adds a point."
_MOST_STEPS, _MOST_TRENDS, _MOST_PLOTS = 20, 100, 12
_SPARK_RUNS, _SPARK_WIDTH, _SPARK_HEIGHT = 60, 150, 22
_MOST_POINTS = 2000  # of a variant in a plot: the latest
_MOST_TICKS = 12
_SLOWER, _FASTER = "#d1392e", "#0b8a52"
_LOG_AXIS_RATIO = 5

Group = list[Series]  # the variants of one case on one device


def groups(history: History) -> list[Group]:
    """What needs a look comes first."""
    found: dict[tuple[str, ...], Group] = {}
    for series in history.series:
        found.setdefault((series.suite, series.device, series.case, series.metric), []).append(
            series
        )
    return [sorted(group, key=lambda series: series.number) for group in found.values()]


def title(group: Group) -> str:
    return f"{group[0].suite}: {group[0].label} on {group[0].device}"


def outputs(history: History, against: str, plots: int | None = None) -> Iterator[dict[str, Any]]:
    if not (found := groups(history)):
        yield {"text/html": _html.style() + _html.soft(_EMPTY)}
        return
    heading = _words.counted("case", len(found), _MOST_TRENDS, "first")
    yield {
        "text/html": f'{_html.style()}<div class="lk">{about(history)}'
        f'{steps(history)}<div class="lk-title">{heading}</div>'
        f"{trends(history, found[:_MOST_TRENDS])}</div>"
    }
    for group in found[: plots or _MOST_PLOTS]:
        yield _plot.bundle(figure(history, group, against))


def about(history: History) -> str:
    points = history.points
    devices = len({series.device for series in history.series})
    text = f"{len(points):,} times from {_plural(points['whole'].nunique(), 'run')}"
    text += f" on {_plural(devices, 'device')}"
    if len(points):
        text += f", {points['measured_at'].min()[:10]} to {points['measured_at'].max()[:10]}"
    return f'<div class="lk-about"><b>{escape(text)}</b></div>'


def steps(history: History, most: int = _MOST_STEPS, among: Sequence[Series] | None = None) -> str:
    found = history.newest_steps(most, among)
    heading = _words.counted("step", history.step_count, most, "newest") if among is None else ""
    heading = heading and f'<div class="lk-title">{heading}</div>'
    if not found:
        return heading + _html.soft("No time has moved to another level and stayed there.")
    rows = (
        [
            _named(f"{step['suite']}: {step['label']}", f"{step['variant']} on {step['device']}"),
            f"{_change(step['change'])}<br>{_html.soft(_words.levels(step))}",
            f"{escape(_words.moment(step['measured_at']))}<br>"
            + _html.soft(f"run {step['run'][: _runs.SHOWN_CHARS]}"),
            "<br>".join(map(escape, step["changed"])) or _html.soft(_words.NO_CAUSE),
        ]
        for step in found
    )
    return heading + _html.worded(["case", "step", "since, UTC", "what else changed"], rows)


def trends(history: History, listed: Sequence[Group]) -> str:
    rows = (
        [
            _named(f"{series.suite}: {series.label}", series.device) if not index else "",
            _html.dot(index) + escape(series.variant),
            _spark(history.times_s(series)[-_SPARK_RUNS:], _html.colour(index)),
            str(series.stop - series.start),
            _html.tag(_words.STATUS.get(series.status, "failed"), "bad")
            if series.is_failing
            else _units.seconds(series.latest_s),
            f"{_change(series.change)} {_html.soft(series.stepped_at[:10])}"
            * bool(series.stepped_at),
        ]
        for group in listed
        for index, series in enumerate(group)
    )
    return _html.worded(["case", "variant", "trend", "runs", "latest", "last step"], rows)


def figure(history: History, group: Group, against: str) -> go.Figure:
    """Each run as a point, and its level as a line."""
    plot = go.Figure()
    tables = [history.points[max(s.start, s.stop - _MOST_POINTS) : s.stop] for s in group]
    times_s = np.concatenate([table["median_s"] for table in tables])
    unit, per_second = _units.time_unit(float(np.median(times_s)) if len(times_s) else 1)
    commits: dict[str, str] = {}  # by when each was measured
    for index, (series, table) in enumerate(zip(group, tables, strict=True)):
        shade, moments = _html.colour(index), list(table["measured_at"])
        ids = [
            shown("commit", history.facts(run).get("commit", "no commit")) for run in table["run"]
        ]
        ids = list(map(_plot.escaped, ids))
        commits |= dict(zip(moments, ids, strict=True))
        x = ids if against == "commit" else [moment.partition("+")[0] for moment in moments]
        y, low, high, level = (
            table[name].to_numpy(float) * per_second
            for name in ("median_s", "low_s", "high_s", "level_s")
        )
        style = {"legendgroup": str(index), "x": x}
        spread = {"array": (high - y).tolist(), "arrayminus": (y - low).tolist(), "width": 0}
        plot.add_scatter(
            **style,
            y=y.tolist(),
            name=_plot.escaped(series.variant),
            mode="markers",
            marker={"color": shade, "size": 6, "opacity": 0.75},
            error_y={**spread, "color": shade, "thickness": 1},
            text=[
                f"{_plot.escaped(_words.moment(at))} · {id_}"
                for at, id_ in zip(moments, ids, strict=True)
            ],
            hovertemplate=f"%{{y:.4g}} {unit}<br>%{{text}}",
        )
        line = {"color": shade, "width": 1.5, "shape": "hv"}
        plot.add_scatter(
            **style, y=level.tolist(), mode="lines", line=line, showlegend=False, hoverinfo="skip"
        )
        at = np.flatnonzero(np.diff(level)) + 1
        changes = level[at] / level[at - 1] - 1
        plot.add_scatter(
            **style | {"x": [x[place] for place in at]},
            y=np.maximum(level[at], level[at - 1]).tolist(),
            mode="text",
            text=[f"<b>{change:+.1%}</b>  " for change in changes],
            textposition="top left",
            textfont={"color": [_SLOWER if change > 0 else _FASTER for change in changes]},
            cliponaxis=False,
            showlegend=False,
            hoverinfo="skip",
        )
    if against == "commit":
        order = list(dict.fromkeys(commits[moment] for moment in sorted(commits)))
        ticks = {"categoryarray": order, "nticks": _MOST_TICKS}
        plot.update_xaxes(ticks, type="category", title_text="commit, in the order first measured")
    else:
        plot.update_xaxes(type="date", title_text="UTC")
    if len(times_s) and times_s.max() > _LOG_AXIS_RATIO * times_s.min():
        plot.update_yaxes(type="log", dtick="D2", minorloglabels="complete")
    plot.update_yaxes(title_text=f"{_plot.escaped(group[0].metric)} time", ticksuffix=f" {unit}")
    heading = {"text": _plot.escaped(title(group)), "x": 0, "xref": "paper", "font_size": 13}
    return _plot.styled(plot, height=300, title=heading, showlegend=True)


def _spark(times_s: np.ndarray, colour: str) -> str:
    if not len(times_s):
        return ""
    xs = np.linspace(_SPARK_WIDTH - 3, 3, len(times_s))[::-1]
    ys = 3 + (1 - _words.heights(times_s)) * (_SPARK_HEIGHT - 6)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return (
        f'<svg class="lk-spark" width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}">'
        f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.3"/>'
        f'<circle cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="2.2" fill="{colour}"/></svg>'
    )


def _named(name: str, detail: str) -> str:
    return f"<b>{escape(name)}</b><br>{_html.soft(detail)}"


def _change(share: float) -> str:
    return _html.tag(f"{share:+.1%}", "slower" if share > 0 else "faster")


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
