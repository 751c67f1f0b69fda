"""The `labkit compare` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    baseline: Annotated[
        str, typer.Option(metavar="NAME", help="The column or variant to compare against.")
    ],
    candidate: Annotated[
        str, typer.Option(metavar="NAME", help="The column or variant that should be faster.")
    ],
    file: Annotated[
        Path | None,
        typer.Argument(help="Times or rates as CSV, xlsx, Parquet or JSON, or a store."),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PARAMETER",
            help="Also summarize each value of this parameter. May be repeated.",
        ),
    ] = None,
    suite: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Use this suite's results. With no file, read the default store."
        ),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The column of times or rates, if each variant has its own rows."
        ),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The decimal mark: a point or a comma.")
    ] = None,
    better: Annotated[
        str | None, typer.Option(metavar="WHICH", help="`lower` for times, or `higher` for rates.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Treat this column as part of a case. May be repeated."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Leave this column out. May be repeated."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet to read in a workbook.")
    ] = None,
    elements: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The column of each case's size, as a count or a shape."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write a .md or a .csv file."),
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the summary as Markdown.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Summarize a table of timings, and warn where it may mislead.

    The table may come from labkit or from another tool.

    \b
    Examples:
      labkit compare times.csv --baseline old --candidate new
      labkit compare --suite decode --baseline diffusers --candidate labkit
    """
    from labkit.cli.handlers.compare import compare_file

    compare_file(
        file, baseline, candidate, suite=suite, by=by or [], output=output,
        as_json=json, as_markdown=markdown, time=time, decimal=decimal, elements=elements,
        better=better, parameters=parameter or [], ignore=ignore or [], sheet=sheet,
    )  # fmt: skip
