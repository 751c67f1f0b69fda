"""The workspace query's study as a table: the local gain, and beside it the overall one."""

from html import escape

import numpy as np
import pandas as pd

from labkit import units
from labkit.results import formatting
from labkit.results.result_rows import Row
from labkit.ui import markup

_HEADER = (
    "mode", "shapes", "query, no skip", "with the skip", "gain in the query", "whole call",
    "query's share", "saved of the call",
)  # fmt: skip


def table(study: pd.DataFrame, device: str) -> str:
    rows = study.to_dict("records")
    first = rows[0]
    summary = (
        f"In Immediate mode the skip makes the query {units.times(first['speedup'])} as fast, "
        f"which saves {_small_share(first['saved'])} of a whole call."
    )
    if study["same_answers"].all():
        check = markup.muted(
            "Times are per shape. The answers are the same with the skip and without."
        )
    else:
        check = markup.problem(
            "The skip changed an answer: a solver's may_need_workspace is wrong."
        )
    top = f'<div class="lk-about"><b>{escape(summary)}</b> {markup.muted(device)}<br>{check}</div>'
    figures = markup.grid(_HEADER, map(_cells, rows))
    return f'{markup.style()}<div class="{markup.ROOT}">{top}{figures}</div>'


def _cells(row: Row) -> list[str]:
    gain = markup.tag(units.speedup(row["speedup"], row["verdict"]), row["verdict"])
    return [
        f"<b>{row['mode'].capitalize()}</b>",
        "all" if row["shapes"] == "all" else escape(f"the quickest: {row['shapes']}"),
        units.seconds(row["unskipped_s"]),
        units.seconds(row["skipped_s"]),
        f"{gain} {markup.muted(formatting.speedup_spread(row))}",
        units.seconds(row["whole_s"]),
        _small_share(row["share"]),
        f"<b>{_small_share(row['saved'])}</b>",
    ]


def _small_share(share: float) -> str:
    """Two significant digits, however small: rounding to 0.0% would hide the point."""
    digits = np.format_float_positional(100 * share, precision=2, fractional=False, trim="-")
    return f"{digits}%"
