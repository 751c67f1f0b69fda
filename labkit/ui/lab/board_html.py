"""A board as HTML, for widgets and reports alike. All that users named is escaped."""

from html import escape

import pandas as pd

from labkit import units
from labkit.results import comparability, formatting, throughput, tuning
from labkit.results.cases import label, shape_hint
from labkit.results.result_rows import Row
from labkit.ui.lab.board import Board, Entry
from labkit.ui.lab.summary import tables, verdict
from labkit.ui.markup import (
    ROOT,
    collapsible,
    colour,
    dot,
    grid,
    muted,
    problem,
    recorded_badge,
    style,
    tag,
    warnings,
)
from labkit.ui.studies import solver_table

_MOST_COLUMNS = 4  # with more variants, a case takes several lines, and each cell shows its name


def about(board: Board) -> str:
    row, lines = board.newest, []
    if row is not None:
        badge = tag(f"Recorded {row['measured_at'][:10]}", "recorded") if board.recorded else ""
        lines.append(f"{badge}<b>{escape(formatting.conditions(row))}</b>")
    if board.note:
        lines.append(muted(board.note))
    if board.is_solver_table:
        lines.append(muted(solver_table.LEGEND))
    return f'<div class="lk-about">{"<br>".join(lines)}</div>'


def head(board: Board, *, has_actions: bool = False) -> str:
    hint = shape_hint(next(iter(board.entries.values())).case)
    names = "".join(f"<div>{_heading(board, name)}</div>" for name in board.variants)
    names = "" if _is_wrapped(board) else names
    kind = "lk-cells lk-matrix" if board.is_solver_table else "lk-cells"
    hint = escape(hint).replace("×", "×<wbr>") if "×" in hint else "case"
    return (
        f'<div class="lk-row lk-head"><div class="lk-case">{hint}'
        f'</div><div class="lk-grow"><div class="{kind}">{names}</div></div>'
        + ('<div class="lk-actions"></div>' if has_actions else "")
        + "</div>"
    )


def cells(board: Board, entry: Entry) -> str:
    if board.is_solver_table:
        return solver_table.cells(board, entry)
    slowest_s = max((row["median_s"] for row in board.timed(entry)), default=0.0)
    notes, inner = entry.notes(), ""
    for index, name in enumerate(board.variants):
        cell = _cell(entry.latest.get(name), entry.earlier.get(name), slowest_s, colour(index))
        heading = f'<div class="lk-name">{_heading(board, name)}</div>'
        inner += f"<div>{heading}{cell}{problem(notes.get(name, ''))}</div>"
    kind = "lk-cells lk-wrapped" if _is_wrapped(board) else "lk-cells"
    return f'<div class="{kind}">{inner}</div>{problem(entry.failure)}{problem(notes.get("", ""))}'


def table(board: Board) -> str:
    """The verdict, the whole table and the folded summary, with no buttons."""
    # A solver table's rows are low, and are meant to be seen together.
    if board.is_long and not board.is_solver_table:
        body = collapsible(f"All {len(board.entries):,} cases", _compact(board))
    else:
        body = head(board) + "".join(
            f'<div class="lk-row"><div class="lk-case">{escape(label(entry.case))}</div>'
            f'<div class="lk-grow">{cells(board, entry)}</div></div>'
            for entry in board.entries.values()
        )
    below = solver_table.skipped(board) + tables.static(board)
    top = verdict.line(board) + about(board)
    return f'{style()}<div class="{ROOT} lk-board">{top}{body}{below}</div>'


def details(board: Board, entry: Entry) -> str:
    rows = board.timed(entry)
    title = escape(label(entry.case))
    if not rows:
        return (
            f'<div class="{ROOT}"><div class="lk-title">{title}</div>{muted("No samples.")}</div>'
        )
    times: tuple[str, ...] = ("median", "mean", "min", "max", "std", "wall", "first_call")
    more: tuple[str, ...] = ()
    if board.is_solver_table:  # its cells have no room for these
        times, more = ("median", "min", "wall", "first_call"), ("error", "peak memory")
    kernels = ["kernels' own time"] if any(map(formatting.kernels, rows)) else []
    headings = [name.replace("_", " ") for name in times]
    figures = grid(
        ["", "n", *headings, *kernels, "speed-up, 95%", *more, "taken as"],
        (
            [
                _variant(board, row["variant"]),
                str(row["n"]),
                *(units.seconds(row[f"{name}_s"]) for name in times),
                *([formatting.kernels(row) or units.MISSING] if kernels else []),
                formatting.speedup_spread(row) or units.MISSING,
                *(units.error(row["error"]), units.size(row["peak_bytes"]))[: len(more)],
                escape(f"{row['regime']} · {row['cache']} cache · {row['filler']} filler"),
            ]
            for row in rows
        ),
    )
    remarks = warnings(formatting.remarks(rows))
    when = muted(f"measured {formatting.timestamp(rows[0]['measured_at'])} UTC")
    return f'<div class="{ROOT}"><div class="lk-title">{title} {when}</div>{figures}{remarks}</div>'


def steadiness(summary: pd.DataFrame, heading: str, *, recorded: bool) -> str:
    methods = summary.index.unique("method")
    figures = grid(
        ["", *methods],
        (
            [
                f"<b>{escape(case)}</b>",
                *(
                    f"{units.seconds(median_s)} · <b>{units.percent(share)}</b>"
                    for median_s, share in summary.loc[case].loc[methods].to_numpy()
                ),
            ]
            for case in summary.index.unique("case")
        ),
    )
    badge = recorded_badge(recorded)
    legend = muted("Each cell: the median, and the range of the reruns as a share of it.")
    top = f'<div class="lk-about">{badge}<b>{escape(heading)}</b><br>{legend}</div>'
    return f'{style()}<div class="{ROOT}">{top}{figures}</div>'


def _is_wrapped(board: Board) -> bool:
    return len(board.variants) > _MOST_COLUMNS and not board.is_solver_table


def _compact(board: Board) -> str:
    def cell(row: Row | None) -> str:
        if row is None or row["status"] == "skipped":
            return units.MISSING
        time = units.seconds(row["median_s"])
        return f"{time} {_sign(row)}{_badge(row)}{_delegated(row)}" + problem(row["reason"])

    rows = (
        [escape(label(entry.case)), *(cell(entry.latest.get(name)) for name in board.variants)]
        for entry in board.entries.values()
    )
    return grid(["case", *board.variants], rows)


def _badge(row: Row) -> str:
    word = row["verdict"]
    tags = [word and tag(units.speedup(row["speedup"], word), word)]
    if row["status"] != "ok":
        tags.append(tag(formatting.STATUS.get(row["status"], "failed"), "bad"))
    return " ".join(filter(None, tags))


def _delegated(row: Row) -> str:
    return " " + tag("PyTorch's own", "same") if row.get("delegated") is True else ""


def _sign(row: Row) -> str:
    hint = escape(" ".join(row["warnings"]))
    return f'<span class="lk-warning" title="{hint}">⚠</span>' if hint else ""


def _cell(row: Row | None, earlier: Row | None, slowest_s: float, bar_colour: str) -> str:
    if row is None:
        return muted("not measured")
    if row["status"] == "skipped":
        return muted("skipped")
    if not row["n"]:
        return _badge(row) + problem(row["reason"]) + _earlier(row, earlier)

    facts = [
        *throughput.rates(row),
        f"error {units.error(row['error'])}",
        units.size(row["peak_bytes"]),
        f"{formatting.roofline(row)} of roofline",
        formatting.kernels(row) or units.MISSING,
        "wall time" if formatting.has_become_wall_time(row) else units.MISSING,
    ]
    facts = [fact.replace(" ", "\N{NO-BREAK SPACE}") for fact in facts if units.MISSING not in fact]
    facts += filter(None, [tuning.best_setting(row)])
    share = row["median_s"] / slowest_s if slowest_s else 0
    return (
        f'<div class="lk-top"><span class="lk-time">{units.seconds(row["median_s"])}</span>'
        f"{muted(formatting.spread(row))}{_sign(row)}{_badge(row)}</div>"
        f'<div class="lk-bar" style="width:{share:.1%};background:{bar_colour}"></div>'
        f"<div>{muted(' · '.join(facts))}{_delegated(row)}</div>"
        f"{problem(row['reason'])}{_earlier(row, earlier)}"
    )


def _earlier(row: Row, earlier: Row | None) -> str:
    if earlier is None:
        return ""
    if not earlier["n"]:
        return f"<div>{muted('earlier: ' + formatting.STATUS.get(earlier['status'], ''))}</div>"
    text = f"earlier {units.seconds(earlier['median_s'])}"
    unlike = comparability.differences(*map(comparability.settings_of, (earlier, row)))
    if row["n"] and earlier["metric"] != row["metric"]:
        unlike = unlike or [f"{earlier['metric']} time"]
    if unlike:
        text += f", not comparable: {', '.join(unlike)}"
    elif row["n"] and earlier["median_s"]:
        text += f", now {units.change(row['median_s'] / earlier['median_s'] - 1)}"
    if earlier["code_hash"] != row["code_hash"]:
        text += ", code changed"
    return f"<div>{muted(text)}</div>"


def _heading(board: Board, name: str) -> str:
    return f"{_variant(board, name)} {muted('baseline') if name == board.baseline else ''}"


def _variant(board: Board, name: str) -> str:
    return dot(board.variants.index(name)) + escape(name)
