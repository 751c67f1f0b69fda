"""The `labkit report` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.console import say
from labkit.errors import Failure


def command(
    notebook: Annotated[
        str, typer.Argument(help="A shipped notebook's name, an .ipynb, or a suite's .py file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", metavar="NAME VALUE", help="A notebook parameter. May be repeated."),
    ] = None,
) -> None:
    """Run a notebook headless, and write one page that works offline."""
    from labkit.reports.report import report

    pairs = (pair.partition("=") for pair in parameter or [])
    parameters = {name: value for name, _, value in pairs}
    failure = report(notebook, parameters, output)
    if failure is not None:
        raise Failure(f"a cell failed: {failure} (see {output})")
    say(f"Wrote {output}")
