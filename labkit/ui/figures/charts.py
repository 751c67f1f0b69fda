"""The figures of a Lab and its studies."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from labkit import units
from labkit.memory.traces.play import ALL_CURES, BASELINE, POLICIES, PYTORCH
from labkit.results.cases import label
from labkit.results.compare.case_size import RANGES
from labkit.results.compare.comparison import Comparison
from labkit.results.compare.summary import JudgedCase, geomean, with_ratio
from labkit.ui.figures.plotting import (
    GRID,
    LOG_AXIS_RATIO,
    TEXT,
    escaped,
    heading,
    legend_on_top,
    styled,
)
from labkit.ui.lab.board import Board, Entry
from labkit.ui.markup import colour

_FLAGGED = "#e8590c"
_LEAST_CLOCK_SPAN = 0.02  # so that a steady clock looks steady, not like magnified noise
_MOST_POINTS = 1600  # in a line: more than a screen has pixels for
_LEAST_ERROR = 1e-7  # fp32's rounding; a logarithm has no zero
_SIZE_AXIS_ENDS = 1e4, 1e7  # so that a size range with no cases shows as a gap


def samples(board: Board, entry: Entry) -> go.Figure | None:
    """A column for each variant: its samples in order, and beneath them the clock."""
    rows = board.timed(entry)
    if not rows:
        return None
    figure = make_subplots(
        rows=2,
        cols=len(rows),
        shared_xaxes=True,
        row_heights=[0.68, 0.32],
        vertical_spacing=0.06,
        horizontal_spacing=min(0.075, 0.5 / len(rows)),
        column_titles=[escaped(row["variant"]) for row in rows],
    )
    clocks = [clock for row in rows for clock in row["clocks"] if units.known(clock)]
    for column, row in enumerate(rows, 1):
        shade = colour(board.variants.index(row["variant"]))
        unit, per_second = units.time_unit(row["median_s"])
        order = list(range(1, row["n"] + 1))
        times = go.Scatter(
            x=order,
            y=[time_s * per_second for time_s in row["samples_s"]],
            text=[escaped(f"flagged: {flag}") if flag else "" for flag in row["flags"]],
            mode="markers",
            marker={
                "size": 7 if row["n"] < 40 else 4,
                "color": [_FLAGGED if flag else shade for flag in row["flags"]],
                "symbol": ["x" if flag else "circle" for flag in row["flags"]],
            },
            hovertemplate=f"%{{y:.4g}} {unit} %{{text}}<extra></extra>",
        )
        clock = go.Scatter(
            x=order,
            y=row["clocks"],
            mode="lines",
            line={"color": shade, "width": 1.5},
            hovertemplate=f"%{{y:.4g}} {escaped(row['clock_unit'])}<extra></extra>",
        )
        figure.add_traces([times, clock], rows=[1, 2], cols=[column, column])
        wide = row["min_s"] > 0 and row["max_s"] > LOG_AXIS_RATIO * row["min_s"]
        ticks = "D2" if row["max_s"] < 100 * row["min_s"] else 1  # at 1, 2, 5; or at decades
        scale = {"type": "log", "dtick": ticks, "minorloglabels": "complete"} if wide else {}
        figure.update_yaxes(scale, ticksuffix=f" {unit}", row=1, col=column)
        figure.update_xaxes(tickformat="d", dtick=1 if row["n"] < 9 else None, col=column)
    if clocks:
        margin = _LEAST_CLOCK_SPAN * max(clocks)
        figure.update_yaxes(range=[min(clocks) - margin, max(clocks) + margin], nticks=4, row=2)
    figure.update_yaxes(title_text=f"{escaped(rows[0]['metric'])} time", row=1, col=1)
    figure.update_yaxes(title_text=f"clock, {escaped(rows[0]['clock_unit'])}", row=2, col=1)
    figure.update_xaxes(
        title_text="sample (× marks a disturbed one)", row=2, col=(len(rows) + 1) // 2
    )
    figure.update_annotations(font_size=12)
    return styled(figure, height=330, showlegend=False)


def steadiness(table: pd.DataFrame) -> go.Figure:
    """Each rerun's distance from its method's median: a steady method is a tight cluster."""
    middle = table.groupby(["case", "method"])["median_s"].transform("median")
    table = table.assign(offset=table["median_s"] / middle - 1)
    figure = go.Figure()
    for index, (method, reruns) in enumerate(table.groupby("method", sort=False)):
        shade = colour({0: 1, 1: 0}.get(index, index))  # the first method is not a baseline
        figure.add_scatter(
            x=[escaped(case) for case in reruns["case"]],
            y=list(reruns["offset"]),
            name=escaped(method),
            offsetgroup=str(index),
            mode="markers",
            marker={"color": shade, "size": 7, "opacity": 0.7},
        )
    figure.update_yaxes(title_text="rerun against the median", tickformat="+.1~%")
    legend = legend_on_top(1.02)
    return styled(figure, height=320, scattermode="group", scattergap=0.45, legend=legend)


def time_against_memory(board: Board, entry: Entry) -> go.Figure:
    """Down and left is better."""
    rows, figure = board.timed(entry), go.Figure()
    unit, per_second = units.time_unit(min(row["median_s"] for row in rows))
    for row in rows:
        time, shade = row["median_s"] * per_second, colour(board.variants.index(row["variant"]))
        above, below = row["high_s"] * per_second - time, time - row["low_s"] * per_second
        figure.add_scatter(
            x=[row["peak_bytes"] / 2**20],
            y=[time],
            name=escaped(f"{row['variant']} (error {units.error(row['error'])})"),
            mode="markers",
            marker={"color": shade, "size": 11},
            error_y={"array": [above], "arrayminus": [below], "color": shade, "width": 0},
            hovertemplate=f"%{{y:.3g}} {unit}, %{{x:.3g}} MiB",
        )
    ticks = [2.0**power for power in range(-10, 21)]
    labels = [units.size(tick * 2**20) for tick in ticks]
    figure.update_xaxes(title_text="peak memory", type="log", tickvals=ticks, ticktext=labels)
    figure.update_yaxes(title_text="time", ticksuffix=f" {unit}", rangemode="tozero")
    return styled(figure, height=320, title=heading(label(entry.case)), showlegend=True)


def speedup_against_size(comparison: Comparison) -> go.Figure:
    """A colour for each value of the first parameter that is no size."""
    groups: dict[str, list[JudgedCase]] = {}
    for case in with_ratio(comparison._judged):
        kinds = (value for key, value in case.pair.params.items() if key not in case.size.sides)
        groups.setdefault(str(next(kinds, "")), []).append(case)
    figure = go.Figure()
    for index, (name, cases) in enumerate(groups.items()):
        figure.add_scatter(
            x=[case.size.elements for case in cases],
            y=[case.speedup for case in cases],
            text=[escaped(case.pair.name) for case in cases],
            name=escaped(name),
            mode="markers",
            marker={"color": colour(index + 1), "size": 6, "opacity": 0.55},
            hovertemplate="%{y:.3g}× · %{text}<extra></extra>",
            legendgroup=str(index),
        )
        ranges = [found for size in RANGES if (found := [c for c in cases if c.range == size])]
        figure.add_scatter(
            x=[geomean(found, "elements") for found in ranges],
            y=[geomean(found) for found in ranges],
            mode="lines",
            line={"color": colour(index + 1), "width": 2},
            hovertemplate="%{y:.3g}×<extra></extra>",
            legendgroup=str(index),
            showlegend=False,
        )
    line = {"color": TEXT, "width": 1, "dash": "dot"}
    level = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1, "line": line}
    title = "elements in the largest tensor (lines join each size range's geometric mean)"
    figure.update_xaxes(title_text=title, type="log", dtick=1)
    figure.update_yaxes(title_text=escaped(f"speed-up over {comparison.baseline}"), type="log")
    figure.update_yaxes(ticksuffix="×", minorloglabels="complete", dtick="D2")
    for update, column, ends in [
        (figure.update_xaxes, "elements", _SIZE_AXIS_ENDS),
        (figure.update_yaxes, "speedup", (1,)),
    ]:
        values = np.log10([*ends, *comparison.cases[column].dropna()])
        update(range=[values.min() - 0.15, values.max() + 0.15])
    legend = {"orientation": "h", "y": 1.1}
    return styled(figure, height=400, shapes=[level], legend=legend, showlegend=len(groups) > 1)


def frame_errors(title: str, errors: dict[str, list[float]], borders: list[int]) -> go.Figure:
    """A flicker is a jump at a dotted line."""
    figure = go.Figure()
    for index, (name, by_frame) in enumerate(errors.items()):
        figure.add_scatter(
            y=[max(error, _LEAST_ERROR) for error in by_frame],
            name=escaped(name),
            mode="lines+markers",
            line={"color": colour(index), "width": 1.5},
            marker={"size": 4},
            customdata=by_frame,
            hovertemplate="%{customdata:.2g}",
        )
    line = {"color": TEXT, "width": 1, "dash": "dot"}
    upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": line, "opacity": 0.5}
    shapes = [{**upright, "x0": border - 0.5, "x1": border - 0.5} for border in borders]
    figure.update_xaxes(title_text="frame (dotted lines part the chunks; zero is drawn at 10⁻⁷)")
    figure.update_yaxes(title_text="error against diffusers in fp32", type="log", dtick=1)
    figure.update_yaxes(exponentformat="power")
    return styled(figure, height=340, title=heading(title), shapes=shapes, hovermode="x unified")


def reserved(timelines: dict[str, list[tuple[int, float]]]) -> go.Figure:
    """Live bytes as an area, and above it what each policy had reserved."""
    figure = go.Figure()

    def add(name: str, sizes: np.ndarray, **style: Any) -> None:
        # Each point is the highest of those it stands for, so that no peak is lost.
        starts = np.arange(0, len(sizes), -(-len(sizes) // _MOST_POINTS))
        peaks = (np.maximum.reduceat(sizes, starts) / 2**20).round(3)
        hover = "%{y:.4g} MiB"
        figure.add_scatter(x=starts.tolist(), y=peaks.tolist(), name=name, hovertemplate=hover)
        figure.data[-1].update(mode="lines", line_shape="hv", **style)

    live = np.array(next(iter(timelines.values())))[:, 0]
    add("live", live, fill="tozeroy", fillcolor=GRID, line_width=0)
    for index, policy in enumerate(POLICIES):
        if policy in timelines and units.known(timelines[policy][0][1]):
            # Each option alone is a click away. Drawn at once, they would hide each other.
            visible = policy in (BASELINE, ALL_CURES, PYTORCH) or "legendonly"
            line = {"color": colour(index), "width": 2}
            add(policy, np.array(timelines[policy])[:, 1], line=line, visible=visible)
    figure.update_xaxes(title_text="allocations and frees, in order")
    figure.update_yaxes(title_text="live, and reserved", ticksuffix=" MiB", rangemode="tozero")
    return styled(figure, height=280, hovermode="x unified", legend={"orientation": "h", "y": 1.15})
