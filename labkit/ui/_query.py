"""The workspace query's study as a table: the local gain, and beside it the overall one."""

from html import escape

import numpy as np
import pandas as pd

from labkit import _units
from labkit.results import _words
from labkit.results._rows import Row
from labkit.ui import _html

_HEADER = (
    "mode", "shapes", "query, no skip", "with the skip", "gain in the query", "whole call",
    "query's share", "saved of the call",
)  # fmt: skip


def table(study: pd.DataFrame, device: str) -> str:
    rows = study.to_dict("records")
    first = rows[0]
    summary = (
        f"In Immediate mode the skip makes the query {_units.times(first['speedup'])} as fast, "
        f"which saves {_small_share(first['saved'])} of a whole call."
    )
    if study["same_answers"].all():
        check = _html.soft(
            "Times are per shape. The answers are the same with the skip and without."
        )
    else:
        check = _html.problem("The skip changed an answer: a solver's may_need_workspace is wrong.")
    top = f'<div class="lk-about"><b>{escape(summary)}</b> {_html.soft(device)}<br>{check}</div>'
    return f'{_html.style()}<div class="lk">{top}{_html.grid(_HEADER, map(_cells, rows))}</div>'


def _cells(row: Row) -> list[str]:
    gain = _html.tag(f"{_units.times(row['speedup'])} {row['verdict']}", row["verdict"])
    return [
        f"<b>{row['mode'].capitalize()}</b>",
        "all" if row["shapes"] == "all" else escape(f"the quickest: {row['shapes']}"),
        _units.seconds(row["unskipped_s"]),
        _units.seconds(row["skipped_s"]),
        f"{gain} {_html.soft(_words.speedup_spread(row))}",
        _units.seconds(row["whole_s"]),
        _small_share(row["share"]),
        f"<b>{_small_share(row['saved'])}</b>",
    ]


def _small_share(share: float) -> str:
    """Two significant digits, however small: rounding to 0.0% would hide the point."""
    digits = np.format_float_positional(100 * share, precision=2, fractional=False, trim="-")
    return f"{digits}%"
