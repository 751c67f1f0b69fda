"""A board's plots across its cases, as notebook outputs. A sentence says why one is missing."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go

from labkit import units
from labkit.results import throughput
from labkit.results.formatting import plural
from labkit.results.result_rows import Row
from labkit.ui import markup
from labkit.ui.figures import curves, panels, plotting, points, roofline, tuning
from labkit.ui.lab.board import Board

Outputs = list[dict[str, Any]]

TIME, THROUGHPUT = "time", "throughput"
_RATES = {unit: column for column, unit in throughput.UNITS.items()}
QUANTITIES = (TIME, THROUGHPUT, *_RATES)

_MOST_PANELS = 9
_LEAST_UNASKED_POINTS = 3  # of a line: two tell no more than the table
_NOT_MEASURED = "No case has been timed with the current code yet."
_HOLLOW = "A hollow point is unchecked, or is wall time where the others are device time."


def against(
    board: Board, x: str | None, y: str = TIME, where: Mapping[str, object] | None = None
) -> Outputs:
    rows = [row for row in _timed(board) if _matches(row["params"], where or {})]
    rows = [row for row in rows if x is None or x in row["params"]]
    if not rows:
        return _sentence(_NOT_MEASURED)
    if y == TIME:
        unit, per_second = units.time_unit(min(row["median_s"] for row in rows))
        quantity = points.Quantity(unit, per_second=per_second)
    else:
        quantity = points.rate(_limiting_rate(rows) if y == THROUGHPUT else _RATES[y])
        if not (counted := [row for row in rows if units.known(row[quantity.rate])]):
            return _sentence(_why_uncounted(rows, y))
        rows = counted
    cases = _cases(rows)
    if x is None and (x := panels.best_axis(cases)) is None:
        return _sentence("These cases have no parameter to plot against.")
    every = panels.panels(cases, x)
    notes = ["Bars are 95% intervals.", _HOLLOW * any(map(points.is_unlike, rows))]
    if len(every) > _MOST_PANELS:
        notes.append(
            f"These are {_MOST_PANELS} of {len(every):,} panels; plot(where=…) picks others."
        )
    figure = curves.curves(rows, board.variants, every[:_MOST_PANELS], x, quantity)
    title = f"{quantity.unit if quantity.rate else 'Time'} against {x}"
    return _titled(board, title, notes, figure)


def under_the_roofline(board: Board) -> Outputs:
    if not (timed := _timed(board)):
        return _sentence(_NOT_MEASURED)
    if not (rows := list(filter(_has_intensity, timed))):
        return _sentence(_why_uncounted(timed, "a roofline"))
    notes = [f"The ceilings were measured on {rows[-1]['device']}."]
    if any(row["floor_s"] < row["flops"] / row["ceilings"]["flops_per_s"] for row in rows):
        notes.append("An algorithm that needs fewer FLOP than are counted can lie above them.")
    notes.append(_HOLLOW * any(map(points.is_unlike, rows)))
    return _titled(board, "Roofline", notes, roofline.roofline(rows, board.variants))


def settings(board: Board, variant: str | None = None) -> Outputs:
    """Of that variant, or of each that is tuned."""
    outputs: Outputs = []
    current = _current(board)
    for name in board.variants if variant is None else [variant]:
        if rows := [row for row in current if row["variant"] == name and row["tuning"]]:
            legend = "Green is the chosen setting, with its time in the search. "
            legend += "Each other setting shows how many times as long it took."
            statuses = {attempt["status"] for row in rows for attempt in row["tuning"]}
            notes = [legend, "A question mark means unchecked." * ("unchecked" in statuses)]
            outputs += _titled(board, f"Settings of {name}", notes, tuning.tuning(rows))
    if not current:
        return _sentence(_NOT_MEASURED)
    return outputs or _sentence("None of these results is of a Variant with settings to tune.")


def unasked(board: Board) -> Outputs:
    """Those that the cases make meaningful."""
    rows, outputs = _timed(board), Outputs()
    cases = _cases(rows)
    x = None if board.is_solver_table else panels.best_axis(cases)  # its shapes are no sweep
    if x is not None and _has_telling_lines(cases, x):
        is_counted = all(map(throughput.rates, rows))
        outputs += against(board, x, THROUGHPUT if is_counted else TIME)
    if any(map(_has_intensity, rows)):
        outputs += under_the_roofline(board)
    if any(row["tuning"] for row in _current(board)):
        outputs += settings(board)
    return outputs


def matching(board: Board, where: Mapping[str, object]) -> list[dict[str, Any]]:
    return [entry.case for entry in board.entries.values() if _matches(entry.case, where)]


def _matches(case: Mapping[str, object], where: Mapping[str, object]) -> bool:
    """A list in `where` offers several values."""
    return all(
        name in case and (case[name] == want or (isinstance(want, list) and case[name] in want))
        for name, want in where.items()
    )


def _current(board: Board) -> list[Row]:
    """A plot combines rows, so they must be of the current code and settings, and of one device."""
    return [
        row
        for entry in board.entries.values()
        for name in board.variants
        if (row := entry.latest.get(name)) and name not in entry.outdated
        if board.newest and row["device"] == board.newest["device"]
    ]


def _timed(board: Board) -> list[Row]:
    return [row for row in _current(board) if row["n"]]


def _cases(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return list({row["case"]: row["params"] for row in rows}.values())


def _left_out(board: Board) -> str:
    count = sum(len(entry.outdated) for entry in board.entries.values())
    return f"This leaves out {plural(count, 'result')} of other code or settings." if count else ""


def _has_telling_lines(cases: Sequence[dict[str, Any]], x: str) -> bool:
    every = panels.panels(cases, x)
    is_numeric = all(panels.is_number(case.get(x, 0)) for case in cases)
    fits = len(every) <= _MOST_PANELS
    return is_numeric and fits and panels.longest_line(every) >= _LEAST_UNASKED_POINTS


def _has_intensity(row: Row) -> bool:
    return bool(row["ceilings"]) and len(throughput.rates(row)) == len(_RATES)


def _limiting_rate(rows: Sequence[Row]) -> str:
    """TFLOP/s if arithmetic is the limit of any case, and else GB/s."""
    is_arithmetic = any(
        row["flops"] / limits["flops_per_s"] > row["moved_bytes"] / limits["memory_bytes_per_s"]
        for row in rows
        if (limits := row["ceilings"])
    )
    return "tflop_per_s" if is_arithmetic else "gb_per_s"


def _why_uncounted(rows: Sequence[Row], what: str) -> str:
    if any(row["ceilings"] for row in rows):
        return f"This suite's work counts no FLOP or no bytes, so it does not give {what}."
    if any(units.known(row["flops"]) for row in rows):
        return f"Integers and 8-bit floats have no measured ceilings, so they do not give {what}."
    if any(units.known(row["floor_s"]) for row in rows):
        return f"These results were stored without the FLOP, bytes and ceilings that give {what}."
    return f"A suite needs work=, which counts its FLOP and bytes, to give {what}."


def _sentence(text: str) -> Outputs:
    return [_html(markup.muted(text))]


def _titled(board: Board, title: str, notes: Sequence[str], figure: go.Figure) -> Outputs:
    if board.recorded and board.newest:  # it may stand apart from its table
        title += f", recorded on {board.newest['device']}"
    note = markup.muted(" ".join(filter(None, [*notes, _left_out(board)])))
    return [_html(f'<div class="lk-title">{escape(title)}</div>{note}'), plotting.bundle(figure)]


def _html(inner: str) -> dict[str, Any]:
    """The second class keeps JupyterLab from reading dollar signs in a name as TeX."""
    return {"text/html": f'{markup.style()}<div class="{markup.ROOT}">{inner}</div>'}
