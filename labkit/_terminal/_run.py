"""`labkit run`: progress on standard error, and then the rows as a table or as JSON."""

import contextlib
import gc
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from labkit import _units
from labkit._errors import InputError
from labkit._terminal._compare import print_summary
from labkit._terminal._console import new_table, open_console
from labkit.bench._run import Run, table
from labkit.bench._suite import Suite
from labkit.results import _rows, _words
from labkit.results._cases import Case, case_id, label
from labkit.results._compare import compare
from labkit.results._rows import Row
from labkit.results._store import Store
from labkit.suites._find import find

_COLOURS = {"faster": "green", "slower": "red"}


def run_suite(
    name: str, ids: list[str], path: Path | None, *, quick: bool, profile: bool, as_json: bool
) -> None:
    store, measured = Store(path), []
    with _stdout_to_stderr():
        suite = find(name, quick=quick)
        cases = _select(suite, ids)
        run = Run(suite, store)
        gc.freeze()  # or the collections around each case would walk every library imported
        for number, case in enumerate(cases, 1):
            # A line for each case, and no animation: that would run while the case is timed.
            print(f"[{number}/{len(cases)}] {case_id(case)}", flush=True)
            measured.append(run.measure(case))
        for case_rows in measured if profile else []:
            print(f"Profiling {case_rows[0]['case']}", flush=True)
            for failure in run.profile(case_rows):
                print(failure)
        print(f"Recorded in {store.path}")
    results = suite._extended(table(itertools.chain(*measured)))
    rows = results.to_dict("records")
    if as_json:
        summaries = [{key: row[key] for key in row if key not in _rows.SAMPLES} for row in rows]
        print(json.dumps(_rows.without_nan(summaries), indent=1))
    else:
        print_rows([row for row in rows if row["status"] != "skipped"])
        others = [name for name in suite.variants if name != suite.baseline and len(cases) > 1]
        for comparison in (compare(results, suite.baseline, name) for name in others):
            if comparison.worst_case:
                print_summary(comparison, [])


def _select(suite: Suite, ids: list[str]) -> list[Case]:
    known = {case_id(case): case for case in suite.cases}
    for wanted in ids:
        if wanted not in known:
            raise InputError(f"{suite.name} has no case {wanted!r}; it has {'  '.join(known)}")
    return [known[wanted] for wanted in dict.fromkeys(ids or known)]


def print_rows(rows: list[Row]) -> None:
    figures = ("time", "95%", "speed-up", "error", "memory", "roofline", "first call", "regime")
    contest = "winner" in rows[0]
    more = ("workspace", "") if contest else ()
    console, grid = open_console(), new_table(("case", "variant"), (*figures, *more))
    for row in rows:
        verdict = (
            _words.STATUS.get(row["status"]) or f"{_units.times(row['speedup'])} {row['verdict']}"
        )
        colour = _COLOURS.get(row["verdict"], "") if row["status"] == "ok" else "red"
        grid.add_row(
            label(row["params"]) if row["variant"] == rows[0]["variant"] else "",
            row["variant"] + " (PyTorch's own)" * (row.get("delegated") is True),
            _units.seconds(row["median_s"]),
            _words.spread(row),
            Text("baseline" if row["speedup"] == 1 and not row["verdict"] else verdict, colour),
            _units.error(row["error"]),
            _units.size(row["peak_bytes"]),
            _words.roofline(row),
            _units.seconds(row["first_call_s"]),
            row["regime"],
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


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What a suite prints, from Python or from C, must not end up inside the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
