"""One case's history as a figure: each run as a point, and its level as a line."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from labkit import units
from labkit.results import formatting, result_rows
from labkit.results.history.series import History, Series, format_value
from labkit.ui import markup
from labkit.ui.figures import plotting

_SPREAD_POINTS, _LATEST_POINTS, _POINTS_AT_A_STEP = 600, 100, 3
_MOST_TICKS = 12
_AROUND_ONE_RUN = pd.Timedelta(hours=1)
_LEAST_LEVEL_RUNS = 4  # fewer cannot hold a step, and a line would claim that they are level
_SLOWER, _FASTER = "#d1392e", "#0b8a52"


def timeline(history: History, group: list[Series], title: str, by: str) -> dict[str, Any]:
    """As a notebook's output."""
    tables = [_drawn(history, history.points[each.start : each.stop]) for each in group]
    every = pd.concat(tables).sort_values("measured_at")
    times_s = every["median_s"]
    unit = units.time_unit(times_s.median() if len(every) else 1)

    figure = go.Figure()
    if by == "commit":
        ordered = history.by_ancestry(every)["commit"].unique()
        ticks = {"categoryarray": list(ordered), "nticks": _MOST_TICKS}
        figure.update_xaxes(ticks, type="category", title_text="commit")
    else:
        figure.update_xaxes(type="date", title_text="UTC")
        if every["measured_at"].nunique() == 1:  # or plotly would mark fractions of a millisecond
            moment = pd.Timestamp(every["measured_at"].iloc[0]).tz_localize(None)
            figure.update_xaxes(range=[moment - _AROUND_ONE_RUN, moment + _AROUND_ONE_RUN])
    if times_s.max() > plotting.LOG_AXIS_RATIO * times_s.min():
        figure.update_yaxes(type="log", dtick="D2", minorloglabels="complete")
    figure.update_yaxes(
        title_text=f"{plotting.escaped(group[0].metric)} time", ticksuffix=f" {unit[0]}"
    )
    heading = plotting.heading(title)
    output = plotting.bundle(plotting.styled(figure, height=300, title=heading, showlegend=True))
    # As plain dicts: plotly would check and copy each point, which takes longer than all the rest.
    output[plotting.MIME_TYPE]["data"] = [
        result_rows.without_nan(trace) | {"type": "scatter", "legendgroup": str(index)}
        for index, (series, table) in enumerate(zip(group, tables, strict=True))
        for trace in _traces(table, series.variant, markup.colour(index), by, *unit)
    ]
    return output


def _drawn(history: History, points: pd.DataFrame) -> pd.DataFrame:
    """Of a long history: the latest runs, those around each step, and an even sample."""
    places = np.arange(len(points))
    is_drawn = places % (len(points) // _SPREAD_POINTS + 1) == 0
    is_drawn[-_LATEST_POINTS:] = True
    for at in np.flatnonzero(np.diff(points["level_s"])) + 1:
        is_drawn[max(0, at - _POINTS_AT_A_STEP) : at + _POINTS_AT_A_STEP] = True
    points = points[is_drawn]
    commits = (history.facts(run).get("commit") for run in points["run"])
    return points.assign(
        commit=[plotting.escaped(format_value("commit", c)) if c else "none" for c in commits]
    )


def _traces(
    table: pd.DataFrame, name: str, colour: str, by: str, unit: str, per_second: float
) -> list[dict[str, Any]]:
    moments, commits = list(table["measured_at"]), list(table["commit"])
    x = commits if by == "commit" else [moment.partition("+")[0] for moment in moments]
    y, low, high, level = (
        table[column].to_numpy(float) * per_second
        for column in ("median_s", "low_s", "high_s", "level_s")
    )
    spread = {"array": (high - y).tolist(), "arrayminus": (y - low).tolist(), "width": 0}
    notes = zip(map(formatting.timestamp, moments), commits, strict=True)
    points = {
        "x": x,
        "y": y.tolist(),
        "name": plotting.escaped(name),
        "mode": "markers",
        "marker": {"color": colour, "size": 6 if len(x) < _LATEST_POINTS else 4, "opacity": 0.75},
        "error_y": {**spread, "color": colour, "thickness": 1},
        "text": [f"{plotting.escaped(moment)} · commit {commit}" for moment, commit in notes],
        "hovertemplate": f"%{{y:.4g}} {unit}<br>%{{text}}",
    }
    silent = {"showlegend": False, "hoverinfo": "skip"}
    line = {"color": colour, "width": 1.5, "shape": "hv"}
    at = np.flatnonzero(np.diff(level)) + 1
    changes = level[at] / level[at - 1] - 1
    steps = {
        "x": [x[place] for place in at],
        "y": np.maximum(level[at], level[at - 1]).tolist(),
        "mode": "text",
        "text": [f"<b>{units.change(change)}</b>  " for change in changes],
        "textposition": ["top left" if change > 0 else "top right" for change in changes],
        "textfont": {"color": [_SLOWER if change > 0 else _FASTER for change in changes]},
        "cliponaxis": False,
    }
    levels = {"x": x, "y": level.tolist(), "mode": "lines", "line": line}
    if len(x) < _LEAST_LEVEL_RUNS:
        return [points]
    # Where older commits were measured later, a line would run to and fro in time.
    is_in_order = by == "commit" or moments == sorted(moments)
    return [points, levels | silent, steps | silent] if is_in_order else [points, steps | silent]
