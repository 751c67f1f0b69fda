"""Time or throughput against a parameter: a line for each variant, and a panel for each line."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from labkit.results.cases import case_id
from labkit.results.result_rows import Row
from labkit.ui.figures import points
from labkit.ui.figures.panels import Panel, is_number, value_label
from labkit.ui.figures.plotting import LOG_AXIS_RATIO, escaped, legend_on_top, log_axis, styled

_MOST_COLUMNS, _MOST_TICKS = 3, 8
_PANEL_PX, _GAP_PX, _MARGINS_PX = 230, 64, 90
_TITLE_CHARS, _LINE_PX = 108, 16  # across all columns


def curves(
    rows: Sequence[Row],
    variants: Sequence[str],
    panels: Sequence[Panel],
    x: str,
    y: points.Quantity,
) -> go.Figure:
    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    lines = math.ceil(len(panels) / columns)
    titles = [textwrap.wrap(panel.title, _TITLE_CHARS // columns) for panel in panels]
    title_px = _LINE_PX * max(map(len, titles))
    gap_px = _GAP_PX + title_px
    inner_px = lines * _PANEL_PX + (lines - 1) * gap_px
    figure = make_subplots(
        rows=lines,
        cols=columns,
        shared_yaxes="all",
        horizontal_spacing=0.03,
        vertical_spacing=gap_px / inner_px if lines > 1 else 0,
        subplot_titles=["<br>".join(map(escaped, title)) for title in titles],
    )
    by_place = {(row["case"], row["variant"]): row for row in rows}
    values = [case[x] for panel in panels for case in panel.cases]
    # Words are placed by number: plotly would read "1e3" or "2024-01" as something else.
    names = [] if all(map(is_number, values)) else list(dict.fromkeys(map(value_label, values)))
    named: set[str] = set()
    heights: list[float] = []
    for at, panel in enumerate(panels):
        for index, variant in enumerate(variants):
            found = [by_place.get((case_id(case), variant)) for case in panel.cases]
            # A line breaks where a case has no time, and does not pass over it.
            for is_timed, run in itertools.groupby(found, bool):
                if is_timed:
                    own = list(filter(None, run))
                    xs = [row["params"][x] for row in own]
                    xs = [names.index(value_label(each)) for each in xs] if names else xs
                    mode = "lines+markers" if panel.is_joined else "markers"
                    trace = points.trace(own, xs, y, index, mode=mode)
                    trace.showlegend = variant not in named
                    figure.add_trace(trace, row=at // columns + 1, col=at % columns + 1)
                    named.add(variant)
                    heights += trace.y
    figure.update_xaxes(
        _named_axis(names) if names else _number_axis(values), title_text=escaped(x)
    )
    is_wide = not y.rate and 0 < LOG_AXIS_RATIO * min(heights) < max(heights)
    # By the medians: one wide interval would flatten every line.
    figure.update_yaxes(log_axis(heights) if is_wide else {"range": [0, 1.2 * max(heights)]})
    figure.update_yaxes(title_text=y.unit if y.rate else f"time, {y.unit}", col=1)
    figure.update_annotations(font_size=12)
    legend = legend_on_top(1 + (title_px + 8) / inner_px)
    return styled(figure, height=inner_px + title_px + _MARGINS_PX, legend=legend, showlegend=True)


def _named_axis(names: list[str]) -> dict[str, Any]:
    ticks = {"tickvals": list(range(len(names))), "ticktext": list(map(escaped, names))}
    return ticks | {"range": [-0.5, len(names) - 0.5]}


def _number_axis(values: list[float]) -> dict[str, Any]:
    """Sizes that double get a logarithmic axis, and sizes in even steps a plain one."""
    ticks = sorted(set(values))
    middle = ticks[(len(ticks) - 1) // 2]
    is_log = len(ticks) > 2 and ticks[0] > 0 and 3 * (middle - ticks[0]) <= ticks[-1] - ticks[0]
    shown = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    labels = [f"{tick:,}" if isinstance(tick, int) else f"{tick:g}" for tick in shown]
    return {"type": "log" if is_log else "linear", "tickvals": shown, "ticktext": labels}
