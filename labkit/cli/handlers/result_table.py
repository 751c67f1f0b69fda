"""One device's results as a table in the terminal."""

import itertools
import math

from rich.console import Console
from rich.text import Text

from labkit import units
from labkit.cli.console import new_table, open_console
from labkit.results import formatting, throughput, tuning
from labkit.results.cases import label
from labkit.results.result_rows import Row

_COLOURS = {"faster": "green", "slower": "red"}


def print_rows(rows: list[Row]) -> None:
    has_winner = "winner" in rows[0]
    more = ("workspace", "") if has_winner else ()
    kernels = ["kernels' own time"] if any(map(formatting.kernels, rows)) else []
    rates = [name for name in throughput.UNITS if any(units.known(row[name]) for row in rows)]
    figures = ("time", "95%", "speed-up", *(throughput.UNITS[name] for name in rates))
    figures += ("error", "memory", "roofline", "first call", "regime")
    console, grid = open_console(), new_table(("case", "variant"), (*figures, *kernels, *more))
    for row in rows:
        speedup = row["verdict"] and units.speedup(row["speedup"], row["verdict"])
        if not speedup and row["speedup"] == 1:
            speedup = "baseline"
        winner = "winner" if row.get("winner") else ""
        verdict = ", ".join(filter(None, [speedup, formatting.STATUS.get(row["status"])]))
        colour = _COLOURS.get(row["verdict"], "") if row["status"] == "ok" else "red"
        grid.add_row(
            label(row["params"]) if row["variant"] == rows[0]["variant"] else "",
            _variant(row),
            units.seconds(row["median_s"])
            + (" wall" if formatting.has_become_wall_time(row) else ""),
            formatting.spread(row),
            Text(verdict or units.MISSING, colour),
            *(throughput.rate(row[name]) for name in rates),
            units.error(row["error"]),
            units.size(row["peak_bytes"]),
            formatting.roofline(row),
            units.seconds(row["first_call_s"]),
            row["regime"],
            *([formatting.kernels(row)] if kernels else []),
            *((units.size(row["workspace_bytes"]), winner) if has_winner else ()),
        )
    caches = {f"{row['cache']} cache" for row in rows if row["n"]}
    console.print(
        " · ".join([formatting.conditions(rows[0]), *caches]), style="bold", soft_wrap=True
    )
    if rows[0]["note"]:
        console.print(rows[0]["note"], soft_wrap=True)
    console.print(grid)
    if tuned := [row for row in rows if row["tuning"]]:
        _print_settings(console, tuned)
    for name, case_rows in itertools.groupby(rows, lambda row: label(row["params"])):
        for remark in formatting.remarks(list(case_rows)):
            console.print(f"{name}, {remark}", style="yellow", soft_wrap=True)


def _variant(row: Row) -> str:
    name = row["variant"] + (" (PyTorch's own)" if row.get("delegated") is True else "")
    return f"{name}\n{tuning.setting_label(row['best_setting'])}" if row["best_setting"] else name


def _print_settings(console: Console, rows: list[Row]) -> None:
    """A column for each case would not fit, so each case has a line, with its fastest first."""
    grid = new_table(("case", "variant", "each setting's time in the search"), ())
    for row in rows:
        attempts = sorted(row["tuning"], key=lambda attempt: attempt.get("median_s", math.inf))
        grid.add_row(label(row["params"]), row["variant"], " · ".join(map(_attempt, attempts)))
    console.print(grid)


def _attempt(attempt: Row) -> str:
    time = units.seconds(attempt["median_s"]) if "median_s" in attempt else ""
    status = (
        "" if attempt["status"] == "ok" else formatting.STATUS.get(attempt["status"], "skipped")
    )
    return " ".join(filter(None, [f"{tuning.setting_label(attempt['setting'])}:", time, status]))
