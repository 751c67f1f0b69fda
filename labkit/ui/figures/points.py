"""Results as points with their intervals, for the plots that show many cases at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import plotly.graph_objects as go

from labkit import units
from labkit.results import formatting, throughput, tuning
from labkit.results.cases import label
from labkit.results.result_rows import RATES, Row
from labkit.ui.figures.plotting import escaped
from labkit.ui.markup import colour

# Beside the colours, so that variants whose points coincide can both be seen.
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross", "triangle-down", "x", "star")


class Quantity(NamedTuple):
    """A time in some unit, or one of the rates."""

    unit: str
    rate: str = ""  # its column
    per_second: float = 1.0

    def at(self, row: Row, time: str) -> float:
        if not self.rate:
            return row[time] * self.per_second
        count, unit = RATES[self.rate]
        return row[count] / row[time] / unit if row[time] else float("nan")


def rate(column: str) -> Quantity:
    return Quantity(throughput.UNITS[column], column)


def is_unlike(row: Row) -> bool:
    """Whether it must not pass for one more point like the others."""
    return row["status"] != "ok" or formatting.has_become_wall_time(row)


def trace(
    rows: Sequence[Row], x: Sequence[object], y: Quantity, index: int, **style: Any
) -> go.Scatter:
    """One variant's rows. `index` is its place among the variants."""
    values = [y.at(row, "median_s") for row in rows]
    ends = [sorted(y.at(row, end) for end in ("low_s", "high_s")) for row in rows]
    shade, symbol = colour(index), _SYMBOLS[index % len(_SYMBOLS)]
    return go.Scatter(
        x=list(x),
        y=values,
        error_y={
            "array": [high - value for value, (_, high) in zip(values, ends, strict=True)],
            "arrayminus": [value - low for value, (low, _) in zip(values, ends, strict=True)],
            "color": shade,
            "thickness": 1.2,
            "width": 3,
        },
        name=escaped(rows[0]["variant"]),
        legendgroup=str(index),
        legendrank=index,
        line={"color": shade, "width": 2},
        marker={"size": 7, "symbol": [symbol + "-open" * is_unlike(row) for row in rows]},
        text=["<br>".join(map(escaped, _facts(row))) for row in rows],
        hovertemplate="%{text}<extra></extra>",
        **style,
    )


def _facts(row: Row) -> list[str]:
    lines = [
        f"{row['variant']} · {label(row['params'])}",
        f"{units.seconds(row['median_s'])} {row['metric']} time ({formatting.spread(row)})",
        " · ".join(throughput.rates(row)),
        f"{formatting.roofline(row)} of its roofline" if units.known(row["floor_s"]) else "",
        tuning.best_setting(row),
        formatting.STATUS.get(row["status"], ""),
    ]
    return list(filter(None, lines))
