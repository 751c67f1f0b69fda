"""`labkit history` in the terminal: steps, a small plot of each case, and the list of runs."""

import itertools
import json
from pathlib import Path

import numpy as np
from rich.text import Text

from labkit import text_files, units
from labkit.cli.console import new_table, open_console, say
from labkit.errors import InputError, require_choice
from labkit.results import formatting, result_rows
from labkit.results.history.series import AXES, History, Series, format_value
from labkit.results.store import run_index
from labkit.results.store.store import Store

_MOST_STEPS, _MOST_SERIES, _MOST_RUNS = 20, 40, 50
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 32


def history(
    store: Store,
    suite: str | None,
    cases: list[str],
    device: str | None,
    output: Path | None,
    by: str,
    *,
    as_json: bool = False,
) -> None:
    require_choice("--by", by, AXES)
    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o writes an .html file, not {output}; `history export` writes tables")
    found = History(store, suite, cases=cases, device=device)
    if suite is not None and not found.series:
        known = ", ".join(store.runs()["suite"].unique()) or "none"
        raise InputError(f"{store.path} has no suite {suite!r}; it has {known}")
    if output is not None:
        from labkit.reports.history_page import history_page

        text_files.write(output, [history_page(found, by)])
    if as_json:
        keys = "suite", "case", "variant", "device", "settings", "status", "latest_s"
        series = [
            {key: getattr(each, key) for key in keys} | {"runs": each.stop - each.start}
            for each in found.series
        ]
        facts = {"steps": found.steps.to_dict("records"), "series": series}
        print(json.dumps(result_rows.without_nan(facts), indent=1))
    elif not found.series:
        say(f"{store.path} has no results yet. `labkit run` records some.")
    else:
        _print_steps(found)
        _print_series(found)
        if output is not None:
            say(f"Wrote {output}")


def runs(store: Store, suite: str | None, *, as_json: bool) -> None:
    rows = store.runs(suite).to_dict("records")
    if as_json:
        print(json.dumps(result_rows.without_nan(rows), indent=1))
        return
    grid = new_table(("run", "UTC", "suite", "device", "commit", "pins"), ("results", "failed"))
    # A pinned run stays listed, however old.
    listed = [row for row in rows[:-_MOST_RUNS] if row["pins"]] + rows[-_MOST_RUNS:]
    for row in listed:
        commit = format_value("commit", row["commit"]) if isinstance(row["commit"], str) else ""
        started = formatting.timestamp(row["started_at"])
        cells = (
            row["run"][: run_index.SHOWN_CHARS], started, row["suite"],
            ", ".join(row["devices"]), commit, ", ".join(row["pins"]), str(row["results"]),
            str(row["failed"] or ""),
        )  # fmt: skip
        grid.add_row(*cells)
    open_console().print(grid)
    if len(rows) > len(listed):
        older = formatting.counted(len(rows) - len(listed), "older run", "is", "are")
        print(f"{older} left out. --json has them all.")


def _print_steps(found: History) -> None:
    console = open_console()
    console.print(
        formatting.count_heading("step", found.step_count, _MOST_STEPS, "newest"), style="bold"
    )
    grid = new_table(("UTC", "case", "device", "step", "what else changed"), ())
    for step in found.newest_steps(_MOST_STEPS):
        grid.add_row(
            formatting.timestamp(step["measured_at"]),
            f"{step['suite']}: {step['label']}, {step['variant']}",
            step["device"],
            Text(
                f"{units.change(step['change'])}, {formatting.levels(step)}",
                _colour(step["change"]),
            ),
            "\n".join(step["changed"]) or formatting.NO_CAUSE,
        )
    if grid.rows:
        console.print(grid)


def _print_series(found: History) -> None:
    console = open_console()

    def place(series: Series) -> tuple[str, str]:
        return series.suite, series.device

    listed = sorted(found.series[:_MOST_SERIES], key=lambda each: (place(each), each.number))
    for (suite, device), group in itertools.groupby(listed, place):
        console.print(f"{suite} on {device}", style="bold", soft_wrap=True)
        grid = new_table(("case", "variant", "latest runs"), ("runs", "latest", "last step"))
        for series in group:
            latest = units.seconds(series.latest_s)
            grid.add_row(
                series.label,
                series.variant,
                _bars(found.times_s(series)[-_MOST_BARS:]),
                str(series.stop - series.start),
                Text(formatting.STATUS.get(series.status, "failed"), "red")
                if series.is_failing
                else latest,
                Text(units.change(series.change), _colour(series.change))
                if series.stepped_at
                else "",
            )
        console.print(grid)
    if (more := len(found.series) - _MOST_SERIES) > 0:
        console.print(f"Left out {more:,} more. Choose with --suite, --case or --device.")


def _bars(times_s: np.ndarray) -> str:
    return "".join(
        _BARS[int(height * (len(_BARS) - 1) + 0.5)] for height in formatting.plot_heights(times_s)
    )


def _colour(change: float) -> str:
    return "red" if change > 0 else "green"
