"""Each result's TFLOP/s against its FLOP per byte, under the ceilings that were stored with it."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go

from labkit.results import throughput
from labkit.results.result_rows import Row
from labkit.ui.figures import points
from labkit.ui.figures.plotting import TEXT, escaped, legend_on_top, log_axis, styled

_ROOM = 3  # around the points and the ridges, as a factor
_LEAST_CACHE_GAIN = 1.2  # a ceiling closer to memory's would only blur it
_DASHES = ("solid", "dash", "dashdot", "longdash")


def roofline(rows: Sequence[Row], variants: Sequence[str]) -> go.Figure:
    """Ceilings are measured in each process, and the highest of them are drawn."""
    figure, y = go.Figure(), points.rate("tflop_per_s")
    ceilings = [row["ceilings"] for row in rows]
    peaks: dict[str, float] = {}
    for each in ceilings:
        peaks[each["dtype"]] = max(peaks.get(each["dtype"], 0), each["flops_per_s"])
    memory = max(each["memory_bytes_per_s"] for each in ceilings)
    cache = max(each["bytes_per_s"] for each in ceilings)
    top = max(peaks.values())
    xs = [*map(_intensity, rows), top / memory, min(peaks.values()) / cache]
    left, right = min(xs) / _ROOM, max(xs) * _ROOM

    def add_roof(name: str, corners: list[tuple[float, float]], dash: str) -> None:
        figure.add_scatter(
            x=[x for x, _ in corners],
            y=[flops_per_s / 1e12 for _, flops_per_s in corners],
            name=escaped(name),
            mode="lines",
            line={"color": TEXT, "width": 1.5, "dash": dash},
            hoverinfo="skip",
        )

    bandwidth = f"memory {throughput.rate(memory / 1e9)} GB/s"
    for index, (dtype, peak) in enumerate(peaks.items()):
        corners = [(left, left * memory), (peak / memory, peak), (right, peak)]
        name = f"{dtype} {throughput.rate(peak / 1e12)} TFLOP/s, {bandwidth}"
        add_roof(name, corners, _DASHES[index % len(_DASHES)])
    if cache > _LEAST_CACHE_GAIN * memory:
        corners = [(left, left * cache), (top / cache, top), (top / memory, top)]
        add_roof(f"cache {throughput.rate(cache / 1e9)} GB/s", corners, "dot")
    for index, variant in enumerate(variants):
        if own := [row for row in rows if row["variant"] == variant]:
            figure.add_trace(points.trace(own, [*map(_intensity, own)], y, index, mode="markers"))

    ys = [*(row["tflop_per_s"] for row in rows), top / 1e12]
    figure.update_xaxes(log_axis([left, right]), title_text="FLOP per byte")
    figure.update_xaxes(range=[math.log10(left), math.log10(right)])
    figure.update_yaxes(log_axis(ys), title_text=y.unit)
    figure.update_yaxes(range=[math.log10(min(ys) / _ROOM), math.log10(max(ys) * 1.5)])
    return styled(figure, height=380, legend=legend_on_top(1.02), showlegend=True)


def _intensity(row: Row) -> float:
    return row["flops"] / row["moved_bytes"]
