"""A board as HTML, for widgets and reports alike. All that users named is escaped here."""

import functools
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

import pandas as pd

from labkit import _units
from labkit.bench._cases import label, shape_hint
from labkit.results import _words
from labkit.results._rows import Row
from labkit.ui._board import Board, Entry

# Apart for colour-blind readers too. The first is grey, since it is usually the baseline.
_COLOURS = ("#8a93a3", "#2a78d6", "#1baf7a", "#9461d9", "#c98500", "#d55181")
_MOST_COLUMNS = 4  # with more variants, a case takes several lines, and each cell is named


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


@functools.cache
def style() -> str:
    return f"<style>{(resources.files('labkit.ui') / 'style.css').read_text('utf-8')}</style>"


def about(board: Board) -> str:
    row, lines = board.newest, []
    if row is not None:
        badge = tag(f"Recorded {row['measured_at'][:10]}", "recorded") if board.recorded else ""
        lines.append(f"{badge}<b>{escape(_words.conditions(row))}</b>")
    if board.note:
        lines.append(soft(board.note))
    return f'<div class="lk-about">{"<br>".join(lines)}</div>'


def head(board: Board, *, actions: int = 0) -> str:
    hint = shape_hint(next(iter(board.entries.values())).case)
    names = "".join(f"<div>{_heading(board, name)}</div>" for name in board.variants)
    names = "" if len(board.variants) > _MOST_COLUMNS else names
    hint = hint if "×" in hint else "case"
    return (
        f'<div class="lk-row lk-head"><div class="lk-case">{escape(hint)}'
        f'</div><div class="lk-grow"><div class="lk-cells">{names}</div></div>'
        + '<div class="lk-action"></div>' * actions
        + "</div>"
    )


def cells(board: Board, entry: Entry) -> str:
    slowest_s = max((row["median_s"] for row in board.timed(entry)), default=0.0)
    wrapped, inner = len(board.variants) > _MOST_COLUMNS, ""
    for index, name in enumerate(board.variants):
        cell = _cell(entry.latest.get(name), entry.earlier.get(name), slowest_s, colour(index))
        inner += f"<div>{f'<div>{_heading(board, name)}</div>' * wrapped}{cell}</div>"
    return f'<div class="lk-cells{" lk-wrapped" * wrapped}">{inner}</div>{problem(entry.problem)}'


def table(board: Board) -> str:
    """The whole table, with no buttons."""
    rows = "".join(
        f'<div class="lk-row"><div class="lk-case">{escape(label(entry.case))}</div>'
        f'<div class="lk-grow">{cells(board, entry)}</div></div>'
        for entry in board.entries.values()
    )
    return f'{style()}<div class="lk">{about(board)}{head(board)}{rows}</div>'


def details(board: Board, entry: Entry) -> str:
    rows = board.timed(entry)
    title = escape(label(entry.case))
    if not rows:
        return f'<div class="lk"><div class="lk-title">{title}</div>{soft("No samples.")}</div>'
    times = ("median", "mean", "min", "max", "std", "wall", "first_call")
    figures = grid(
        ["", "n", *(name.replace("_", " ") for name in times), "speed-up, 95%", "taken as"],
        (
            [
                _variant(board, row["variant"]),
                str(row["n"]),
                *(_units.seconds(row[f"{name}_s"]) for name in times),
                _words.speedup_spread(row) or _units.MISSING,
                escape(f"{row['regime']} · {row['cache']} cache · {row['filler']} filler"),
            ]
            for row in rows
        ),
    )
    warnings = "".join(map(warning, _words.remarks(rows)))
    when = soft(f"measured {rows[0]['measured_at'][:16].replace('T', ' ')} UTC")
    return f'<div class="lk"><div class="lk-title">{title} {when}</div>{figures}{warnings}</div>'


def steadiness(summary: pd.DataFrame, heading: str, *, recorded: bool) -> str:
    methods = summary.index.unique("method")
    figures = grid(
        ["", *methods],
        (
            [
                f"<b>{escape(case)}</b>",
                *(
                    f"{_units.seconds(median_s)} · <b>{_units.percent(share)}</b>"
                    for median_s, share in summary.loc[case].loc[methods].to_numpy()
                ),
            ]
            for case in summary.index.unique("case")
        ),
    )
    badge = tag("Recorded", "recorded") if recorded else ""
    legend = soft("Each cell: the median, and the range of the reruns as a share of it.")
    top = f'<div class="lk-about">{badge}<b>{escape(heading)}</b><br>{legend}</div>'
    return f'{style()}<div class="lk">{top}{figures}</div>'


def problem(text: str) -> str:
    return f'<div class="lk-problem">{escape(text)}</div>' if text else ""


def _cell(row: Row | None, earlier: Row | None, slowest_s: float, bar_colour: str) -> str:
    if row is None:
        return soft("not measured")
    if row["status"] == "ok":
        verdict = row["verdict"]
        badge = verdict and tag(f"{_units.times(row['speedup'])} {verdict}", verdict)
    else:
        badge = tag(_words.STATUS.get(row["status"], "failed"), "bad")
    if not row["n"]:
        return badge + problem(row["reason"]) + _earlier(row, earlier)

    hint = escape(" ".join(row["warnings"]))
    sign = f'<span class="lk-warning" title="{hint}">⚠</span>' if hint else ""
    facts = [
        f"error {_units.error(row['error'])}",
        _units.size(row["peak_bytes"]),
        f"{_words.roofline(row)} of roofline",
    ]
    facts = [
        fact.replace(" ", "\N{NO-BREAK SPACE}") for fact in facts if _units.MISSING not in fact
    ]
    share = row["median_s"] / slowest_s if slowest_s else 0
    return (
        f'<div class="lk-top"><span class="lk-time">{_units.seconds(row["median_s"])}</span>'
        f"{soft(_words.spread(row))}{sign}{badge}</div>"
        f'<div class="lk-bar" style="width:{share:.1%};background:{bar_colour}"></div>'
        f"<div>{soft(' · '.join(facts))}</div>{problem(row['reason'])}{_earlier(row, earlier)}"
    )


def _earlier(row: Row, earlier: Row | None) -> str:
    if earlier is None:
        return ""
    if not earlier["n"]:
        return f"<div>{soft('earlier: ' + _words.STATUS.get(earlier['status'], ''))}</div>"
    text = f"earlier {_units.seconds(earlier['median_s'])}"
    if row["n"] and earlier["median_s"]:
        text += f", now {row['median_s'] / earlier['median_s'] - 1:+.1%}"
    if earlier["code_hash"] != row["code_hash"]:
        text += ", code changed"
    return f"<div>{soft(text)}</div>"


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """`header` is text, and the rows are HTML."""
    top = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="lk-table"><tr>{top}</tr>{body}</table>'


def _heading(board: Board, name: str) -> str:
    return f"{_variant(board, name)} {soft('baseline') if name == board.baseline else ''}"


def _variant(board: Board, name: str) -> str:
    return dot(board.variants.index(name)) + escape(name)


def dot(index: int) -> str:
    return f'<span class="lk-dot" style="background:{colour(index)}"></span>'


def warning(text: str) -> str:
    return f'<div class="lk-warning">⚠ {escape(text)}</div>'


def folded(summary: str, inner: str, *, opened: bool = False) -> str:
    """`summary` is text, and `inner` is HTML."""
    top = f"<summary>{escape(summary)}</summary>"
    return f'<details class="lk lk-folded"{" open" * opened}>{top}{inner}</details>'


def tag(text: str, kind: str) -> str:
    return f'<span class="lk-tag lk-{escape(kind)}">{escape(text)}</span>'


def soft(text: str) -> str:
    return f'<span class="lk-soft">{escape(text)}</span>'
