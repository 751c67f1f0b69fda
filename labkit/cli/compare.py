"""The `labkit compare` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    baseline: Annotated[str, typer.Option(metavar="NAME", help="A column, or a variant's name.")],
    candidate: Annotated[str, typer.Option(metavar="NAME", help="Likewise.")],
    file: Annotated[
        Path | None, typer.Argument(help="Times or rates as CSV, xlsx or JSON, or a store.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="PARAMETER", help="Split by this too. May be repeated."),
    ] = None,
    suite: Annotated[
        str | None, typer.Option(help="Only this suite of the store, or of the default one.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A long table's times or rates.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help=". or ,")] = None,
    better: Annotated[
        str | None, typer.Option(metavar="WHICH", help="lower for times, or higher for rates.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="It tells cases apart. May be repeated."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="It does not tell cases apart. May be repeated."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
    elements: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Each case's size: a count or a shape.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .md or a .csv file to write.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as Markdown.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Judge a table of timings: a fair summary, and what to doubt in it."""
    from labkit.cli.handlers.compare import compare_file

    compare_file(
        file, baseline, candidate, suite=suite, by=by or [], output=output,
        as_json=json, as_markdown=markdown, time=time, decimal=decimal, elements=elements,
        better=better, parameters=parameter or [], ignore=ignore or [], sheet=sheet,
    )  # fmt: skip
