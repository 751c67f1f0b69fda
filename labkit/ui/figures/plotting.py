"""What all figures share. Plotly reads tags in its labels, so names go through `escaped`."""

import functools
import html
import json
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

MIME_TYPE = "application/vnd.plotly.v1+json"
# Without the first, every chart has a button that uploads it to plotly's cloud.
# Without the last, JupyterLab would read what lies between two dollar signs of a name as TeX.
CONFIG = {"showSendToCloud": False, "displaylogo": False, "responsive": True, "typesetMath": False}

TEXT, GRID = "#7a8394", "rgba(128,128,128,0.18)"  # style.css fits the first to the theme
LOG_AXIS_RATIO = 5  # past this, a few outliers would flatten all other samples into a line

escaped = functools.partial(html.escape, quote=False)


def bundle(figure: go.Figure) -> dict[str, Any]:
    """The figure as a notebook output. Unlike a FigureWidget, this survives reloading the page."""
    return {MIME_TYPE: {**json.loads(figure.to_json()), "config": CONFIG}}


def output(data: dict[str, Any]) -> dict[str, Any]:
    """For an Output widget to be assigned: capturing with `with` does not work from a thread."""
    return {"output_type": "display_data", "data": data, "metadata": {}}


def heading(text: str) -> dict[str, Any]:
    return {"text": escaped(text), "x": 0, "xref": "paper", "font_size": 13}


def legend_on_top(y: float) -> dict[str, Any]:
    return {"orientation": "h", "x": 0, "y": y, "yanchor": "bottom", "traceorder": "normal"}


def log_axis(values: Sequence[float]) -> dict[str, Any]:
    """With plain numbers at 1, 2 and 5; or only at the decades, where it spans many."""
    ticks = "D2" if max(values) < 100 * min(values) else 1
    return {"type": "log", "dtick": ticks, "tickformat": ",~r"}


def styled(figure: go.Figure, **layout: Any) -> go.Figure:
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "title_font_size": 11}
    figure.update_xaxes(**axis, showgrid=False, showline=True, linecolor=GRID)
    figure.update_yaxes(**axis, title_standoff=8)
    # Before a unit, plotly's own prefixes would give "10k µs".
    whole = {"exponentformat": "none", "separatethousands": True}
    figure.update_yaxes(whole, selector=lambda each: bool(each.ticksuffix))
    return figure.update_layout(
        template="none",
        font={"family": "system-ui, sans-serif", "size": 11, "color": TEXT},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        margin={"l": 60, "r": 12, "t": 34, "b": 40},
        **layout,
    )
