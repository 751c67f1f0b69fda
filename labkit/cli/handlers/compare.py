"""`labkit compare`: a summary in the terminal, as JSON or as Markdown."""

import json
from pathlib import Path
from typing import Any

from labkit import text_files
from labkit.cli.console import new_table, open_console
from labkit.errors import InputError
from labkit.results import result_rows
from labkit.results.compare import export
from labkit.results.compare.comparison import Comparison, compare
from labkit.results.store.database import is_store
from labkit.results.store.store import Store


def compare_file(
    path: Path | None,
    baseline: str,
    candidate: str,
    *,
    suite: str | None,
    by: list[str],
    output: Path | None,
    as_json: bool,
    as_markdown: bool,
    **reading: Any,
) -> None:
    path = path or _default_store(suite)
    if as_json and as_markdown:
        raise InputError("give --json or --markdown, not both")
    if output is not None and output.suffix.lower() not in (".md", ".csv"):
        raise InputError(f"-o writes a .md or a .csv file, not {output}")
    if output is not None and output.exists() and path.exists() and output.samefile(path):
        raise InputError(f"-o would replace {path}, which is being compared")
    if suite is not None and not is_store(path):
        raise InputError(f"--suite chooses among a store's runs, and {path} is not a store")
    table = path if suite is None else Store(path).results(suite)
    if not isinstance(table, Path) and table.empty:
        raise InputError(f"{path} has no run of a suite {suite!r}")
    result = compare(table, baseline, candidate, **reading)
    lines = result._lines(by)  # a wrong --by is refused before anything is written
    if output is not None:
        as_csv = output.suffix.lower() == ".csv"
        rows = [case.row for case in result._judged]
        text_files.write(output, [export.as_csv(rows) if as_csv else result.to_markdown(by=by)])
    if as_json:
        splits = {"elements": None} | {name: name for name in by}
        facts = {
            "baseline": baseline,
            "candidate": candidate,
            **lines[0][1]._asdict(),
            "weighted": result.weighted,
            "model_speedup": result.model_speedup,
            "higher_is_better": result.higher_is_better,
            "method": result._method,
            "warnings": result.warnings,
            "by": {
                name: {key: each._asdict() for key, each in result._split(parameter).items()}
                for name, parameter in splits.items()
            },
            "rows": [case.row for case in result._judged],
        }
        print(json.dumps(result_rows.without_nan(facts), indent=1))
    elif as_markdown:
        print(result.to_markdown(by=by), end="")
    else:
        _print_cases(result)
        print_summary(result, by)


def _default_store(suite: str | None) -> Path:
    if suite is None:
        raise InputError("give a file to compare, or --suite for a suite in the default store")
    if not (path := Store().path).exists():
        raise InputError(f"the default store {path} has no results yet")
    return path


def print_summary(result: Comparison, by: list[str]) -> None:
    console, grid = open_console(), new_table([""], export.HEADINGS)
    title = f"Speed-up of {result.candidate} over {result.baseline}"
    console.print(title, style="bold", soft_wrap=True)
    for name, summary in result._lines(by):
        grid.add_row(name, *export.figures(summary))
    console.print(grid)
    if result._for_the_model:
        console.print(result._for_the_model, soft_wrap=True)
    console.print(result._footnote(), soft_wrap=True)
    for warning in result.warnings:
        console.print(f"warning: {warning}", style="yellow", soft_wrap=True)


def _print_cases(result: Comparison) -> None:
    names = (result.baseline, result.candidate)
    grid = new_table([export.listing_title(result._judged)], [*names, "speed-up", "95%", ""])
    for row in export.case_listing(result._judged):
        grid.add_row(*row)
    open_console().print(grid)
