"""One device's results as a table in the terminal."""

import itertools

from rich.text import Text

from labkit import _units
from labkit._terminal._console import new_table, open_console
from labkit.results import _words
from labkit.results._cases import label
from labkit.results._rows import Row

_COLOURS = {"faster": "green", "slower": "red"}


def print_rows(rows: list[Row]) -> None:
    figures = ("time", "95%", "speed-up", "error", "memory", "roofline", "first call", "regime")
    contest = "winner" in rows[0]
    more = ("workspace", "") if contest else ()
    kernels = ["kernels' own time"] * any(map(_words.kernels, rows))
    console, grid = open_console(), new_table(("case", "variant"), (*figures, *kernels, *more))
    for row in rows:
        speedup = row["verdict"] and f"{_units.times(row['speedup'])} {row['verdict']}"
        speedup = speedup or "baseline" * (row["speedup"] == 1)
        verdict = ", ".join(filter(None, [speedup, _words.STATUS.get(row["status"])]))
        colour = _COLOURS.get(row["verdict"], "") if row["status"] == "ok" else "red"
        grid.add_row(
            label(row["params"]) if row["variant"] == rows[0]["variant"] else "",
            row["variant"] + " (PyTorch's own)" * (row.get("delegated") is True),
            _units.seconds(row["median_s"]) + " wall" * _words.has_become_wall_time(row),
            _words.spread(row),
            Text(verdict or _units.MISSING, colour),
            _units.error(row["error"]),
            _units.size(row["peak_bytes"]),
            _words.roofline(row),
            _units.seconds(row["first_call_s"]),
            row["regime"],
            *[_words.kernels(row)] * len(kernels),
            *((_units.size(row["workspace_bytes"]), "winner" * row["winner"]) if contest else ()),
        )
    caches = {f"{row['cache']} cache" for row in rows if row["n"]}
    console.print(" · ".join([_words.conditions(rows[0]), *caches]), style="bold", soft_wrap=True)
    if rows[0]["note"]:
        console.print(rows[0]["note"], soft_wrap=True)
    console.print(grid)
    for name, case_rows in itertools.groupby(rows, lambda row: label(row["params"])):
        for remark in _words.remarks(list(case_rows)):
            console.print(f"{name}, {remark}", style="yellow", soft_wrap=True)
