"""A tuned variant's search as a grid: a row for each case, and a column for each setting."""

import math
import textwrap
from collections.abc import Sequence

import plotly.graph_objects as go

from labkit import units
from labkit.results import formatting
from labkit.results.cases import label
from labkit.results.result_rows import Row
from labkit.results.tuning import setting_label
from labkit.ui.figures.panels import value_label
from labkit.ui.figures.plotting import escaped, styled

# Opaque, and dark enough for white text, so that the cells read alike in any theme.
_FAST, _SLOW, _CHOSEN, _LOST = "#2a6fc4", "#3b4252", "#0a7a49", "#b42318"
_SLOWEST = 2.0  # settings that take this many times as long as the best all look alike
_MOST_LABELLED = 20  # columns. Narrower cells have no room for a figure
_ROW_PX, _MOST_PX, _LINE_PX = 30, 1200, 15
_HINT_CHARS = 70

_Cell = tuple[float, str, str]  # its shade, its text, and what hovering shows


def tuning(rows: Sequence[Row]) -> go.Figure:
    settings = {setting_label(a["setting"]): a["setting"] for row in rows for a in row["tuning"]}
    is_labelled = len(settings) <= _MOST_LABELLED
    cells = [_cells(row, list(settings), is_labelled=is_labelled) for row in rows]
    # From −2 to −1 a setting has lost, up to 0 it was chosen, and from there to 1 it is slower.
    scale = [(0, _LOST), (1 / 3, _LOST), (1 / 3, _CHOSEN), (0.6, _CHOSEN), (0.6, _FAST), (1, _SLOW)]
    grid = go.Heatmap(
        z=[[cell[0] for cell in line] for line in cells],
        text=[[cell[1] for cell in line] for line in cells],
        hovertext=[[cell[2] for cell in line] for line in cells],
        texttemplate="%{text}",
        textfont={"color": "white"},  # without a size, a figure shrinks to fit its cell
        hovertemplate="%{hovertext}<extra></extra>",
        hoverongaps=False,
        colorscale=scale,
        zmin=-2,
        zmax=1,
        showscale=False,
        xgap=2,
        ygap=2,
    )
    figure = go.Figure(grid)
    names = list(dict.fromkeys(name for setting in settings.values() for name in setting))
    # Each value on a line of its own, in the order of the axis's title.
    ticks = [
        ("<br>" if is_labelled else ", ").join(
            escaped(value_label(setting[name]) if name in setting else units.MISSING)
            for name in names
        )
        for setting in settings.values()
    ]
    title = escaped(" / ".join(names))
    figure.update_xaxes(tickvals=list(range(len(ticks))), ticktext=ticks, title_text=title)
    cases = [escaped(label(row["params"])) for row in rows]
    step = math.ceil(len(rows) * _LINE_PX / _MOST_PX)
    figure.update_yaxes(tickvals=list(range(0, len(rows), step)), ticktext=cases[::step])
    figure.update_yaxes(autorange="reversed", showgrid=False)
    height = min(_MOST_PX, _ROW_PX * len(rows)) + _LINE_PX * len(names) + 100
    return styled(figure, height=height)


def _cells(row: Row, labels: list[str], *, is_labelled: bool) -> list[_Cell]:
    attempts = {setting_label(attempt["setting"]): attempt for attempt in row["tuning"]}
    chosen = attempts[setting_label(row["best_setting"])] if row["n"] else {}

    def cell(name: str) -> _Cell:
        attempt = attempts.get(name, {})
        if not attempt or attempt["status"] == "skipped":
            return math.nan, "", ""
        status = formatting.STATUS.get(attempt["status"], "")
        facts = [f"{label(row['params'])} · {name}"]
        if "median_s" not in attempt:
            shade, text = -1.5, status if is_labelled else "✕"
        else:
            time = units.seconds(attempt["median_s"])
            facts.append(f"{time} ({formatting.spread(attempt)}) in the search")
            ratio = attempt["median_s"] / chosen.get("median_s", math.nan)
            shade = min(1, math.log(ratio, _SLOWEST)) if ratio > 1 else 0
            shade, text = (-0.5, time) if attempt is chosen else (shade, units.times(ratio))
            text = text * is_labelled + "?" * bool(status)
        if attempt is chosen:
            facts.append(f"chosen, and {units.seconds(row['median_s'])} when measured afresh")
        if status:
            facts += textwrap.wrap(f"{status}: {attempt['reason']}", _HINT_CHARS)
        return shade, escaped(text), "<br>".join(map(escaped, facts))

    return [cell(name) for name in labels]
